"""Full-batch node classification with a GCN."""

import torch
from torch import Tensor

from svi_ext._training._losses import LOSSES
from svi_ext._training._seeding import seeded
from svi_ext._training._settings import Settings
from svi_ext.data._checks import check_finite
from svi_ext.data._graph_data import GraphData
from svi_ext.data._random import draw_split
from svi_ext.functional import preaggregate
from svi_ext.models import GCN
from svi_ext.nn._rule import set_rule


class NodeClassification:
    """A task whose one batch is the ids of the training nodes. The model sees the whole graph."""

    def __init__(self, data: GraphData, settings: Settings) -> None:
        if data.x is None:
            raise ValueError(
                "the data has no node features; load_graph(path, random_features=N) gives stand-ins"
            )
        check_finite("x", data.x)
        device = torch.device(settings.device)
        x = data.x.detach().to(device)
        self._y = data.y.to(device)
        self._train, self._val, self._test = (ids.to(device) for ids in _split(data, settings.seed))
        self._graph = data.graph(directed=settings.directed).to(device)
        self._loss = LOSSES[settings.loss]

        with seeded(settings.seed, epoch=0, device=device):
            self.model = GCN(
                x.shape[1],
                settings.hidden,
                data.num_classes,
                num_layers=settings.layers,
                activation=settings.activation,
                norm=settings.norm,
                dropout=settings.dropout,
                output_activation=self._loss.output_activation,
            ).to(device, x.dtype)
        set_rule(self.model, settings.rule)

        # A first layer that narrows by more than a third multiplies first, and plain x is faster.
        first_width = settings.hidden if settings.layers > 1 else data.num_classes
        self._inputs = preaggregate(x, self._graph) if 3 * first_width >= 2 * x.shape[1] else x

    def batches(self) -> list[Tensor]:
        return [self._train]

    def loss(self, batch: Tensor) -> Tensor:
        outputs = self.model(self._inputs, self._graph)  # [N, C]
        return self._loss.function(outputs.index_select(0, batch), self._y[batch])

    def metrics(self) -> dict[str, float]:
        correct = self.model(self._inputs, self._graph).argmax(dim=1) == self._y
        return {
            "val_accuracy": int(correct[self._val].sum()) / len(self._val),
            "test_accuracy": int(correct[self._test].sum()) / len(self._test),
        }


def _split(data: GraphData, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    if data.train_index is None or data.val_index is None or data.test_index is None:
        return draw_split(data.y, seed=seed)
    return data.train_index, data.val_index, data.test_index
