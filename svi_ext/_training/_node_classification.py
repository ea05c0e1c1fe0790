"""Full-batch node classification with a GCN."""

import copy
import math

import torch
from torch import Tensor

from svi_ext._training._features import scale_features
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
        self._raw_x, self._settings = data.x.detach(), settings
        x, self.feature_scale = scale_features(self._raw_x.to(device), settings.scale_features)
        self._y = data.y.to(device)
        self._train, self._val, self._test = (ids.to(device) for ids in _split(data, settings.seed))
        self.splits = {"train": self._train, "val": self._val, "test": self._test}
        self._graph = data.graph(directed=settings.directed).to(device)
        self._loss = LOSSES[settings.loss]
        self._inputs = preaggregate(x, self._graph)
        self._num_classes = data.num_classes
        self.model = self._new_model(settings.seed)

    def with_new_model(self, seed: int) -> "NodeClassification":
        """The same prepared graph, features and split, with the initial weights of `seed`."""
        task = copy.copy(self)
        task.model = self._new_model(seed)
        return task

    def batches(self) -> list[Tensor]:
        return [self._train]

    def loss(self, batch: Tensor) -> Tensor:
        outputs = self.model(self._inputs, self._graph)  # [N, C]
        return self._loss.function(outputs.index_select(0, batch), self._y[batch])

    def metrics(self) -> dict[str, float]:
        top, predicted = self.model(self._inputs, self._graph).max(dim=1)
        if not top.isfinite().all():  # Finite weights can overflow, and a NaN still names a class.
            return dict.fromkeys(("val_accuracy", "test_accuracy"), math.nan)
        correct = predicted == self._y
        return {
            "val_accuracy": int(correct[self._val].sum()) / len(self._val),
            "test_accuracy": int(correct[self._test].sum()) / len(self._test),
        }

    def weights_for_raw_features(self) -> dict[str, Tensor]:
        """A copy of the model's state on the CPU, with `feature_scale` in the first weight."""
        weights = {name: t.to("cpu", copy=True) for name, t in self.model.state_dict().items()}
        weights["layers.0.lin.weight"] *= self.feature_scale
        return weights

    @torch.no_grad()
    def probabilities_from_raw_features(self) -> Tensor:
        """[N, C], once the model holds weights from `weights_for_raw_features`."""
        x = self._raw_x.to(self._y.device)
        if self._settings.scale_features == "rows":  # No weight can hold a factor for each row.
            x, _ = scale_features(x, "rows")
        outputs: Tensor = self.model(x, self._graph)
        return outputs if self._loss.output_activation == "softmax" else outputs.softmax(dim=1)

    def _new_model(self, seed: int) -> GCN:
        settings, device = self._settings, self._y.device
        with seeded(seed, epoch=0, device=device):
            model = GCN(
                self._raw_x.shape[1],
                settings.hidden,
                self._num_classes,
                num_layers=settings.layers,
                activation=settings.activation,
                norm=settings.norm,
                dropout=settings.dropout,
                output_activation=self._loss.output_activation,
            )
        return set_rule(model.to(device, self._raw_x.dtype), settings.rule)


def _split(data: GraphData, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    if data.train_index is None or data.val_index is None or data.test_index is None:
        return draw_split(data.y, seed=seed)
    return data.train_index, data.val_index, data.test_index
