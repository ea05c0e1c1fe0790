"""Train a GCN on one graph in one call."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

from svi_ext._backends import backend_for
from svi_ext._training._loop import run_epochs
from svi_ext._training._node_classification import NodeClassification
from svi_ext._training._settings import Settings
from svi_ext.data._graph_data import GraphData


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """What ``train`` returns.

    Attributes:
        model: The GCN with the weights of ``best_epoch``, in evaluation mode.
        backend: The back end that ran.
        loss: The last epoch's training loss.
        best_epoch: The first epoch, counted from 1, with the highest validation accuracy.
        val_accuracy, test_accuracy: From 0 to 1, at ``best_epoch``.
        seconds: Wall time of the epochs, evaluation included.
        history: For each epoch, ``epoch``, ``loss``, ``val_accuracy`` and ``test_accuracy``.
    """

    model: nn.Module = field(repr=False)
    backend: str
    loss: float
    best_epoch: int
    val_accuracy: float
    test_accuracy: float
    seconds: float
    history: list[dict[str, float]] = field(repr=False)


def train(
    data: GraphData,
    *,
    rule: str = Settings.rule,
    layers: int = Settings.layers,
    hidden: int = Settings.hidden,
    activation: str | None = Settings.activation,
    norm: str | None = Settings.norm,
    dropout: float = Settings.dropout,
    loss: str = Settings.loss,
    epochs: int = Settings.epochs,
    lr: float = Settings.lr,
    momentum: float = Settings.momentum,
    weight_decay: float = Settings.weight_decay,
    directed: bool = Settings.directed,
    seed: int = Settings.seed,
    device: str | torch.device = Settings.device,
    backend: str | None = Settings.backend,
    cuda_graph: bool = Settings.cuda_graph,
    on_epoch: Callable[[dict[str, float]], object] | None = None,
) -> TrainResult:
    """Train a GCN to classify the nodes of ``data``, full batch, by SGD with Nesterov momentum.

    Args:
        data: The graph. Where it has no split, a 60/20/20 split is drawn from ``seed``.
        rule: ``"svi"`` or ``"backprop"``.
        layers, hidden: The number of graph convolutions, and the width between them.
        activation, norm, dropout: Of every layer but the last. ``norm`` is None or ``"batch"``.
        loss: ``"cross_entropy"`` on logits, or ``"squared_error"`` after softmax as in the paper.
        epochs: The number of steps.
        lr, momentum, weight_decay: As in ``torch.optim.SGD``.
        directed: Keep the edges as they are, instead of symmetrising them.
        seed: Decides the initial weights, dropout and a drawn split. The caller's random
            generators are left as they were.
        device: Where to train.
        backend: The name of a back end, or None to select one as usual.
        cuda_graph: On a GPU, record the third step as a CUDA graph and replay it from then on.
        on_epoch: Called after each epoch with its entry of the history.

    Raises:
        FloatingPointError: The loss is no longer finite.
    """
    if not isinstance(data, GraphData):
        raise TypeError(
            f"data must be a GraphData, as from svi_ext.data.load_graph, got {type(data).__name__}"
        )
    settings = Settings(
        rule=rule,
        layers=layers,
        hidden=hidden,
        activation=activation,
        norm=norm,
        dropout=dropout,
        loss=loss,
        epochs=epochs,
        lr=lr,
        momentum=momentum,
        weight_decay=weight_decay,
        directed=directed,
        seed=seed,
        device=device,
        backend=backend,
        cuda_graph=cuda_graph,
    )
    with settings.backend_scope():
        task = NodeClassification(data, settings)
        model = task.model
        optimizer = torch.optim.SGD(
            model.parameters(), lr, momentum, weight_decay=weight_decay, nesterov=momentum > 0
        )
        history: list[dict[str, float]] = []
        best = {"val_accuracy": -1.0}
        start = time.perf_counter()
        numbers = range(1, epochs + 1)
        for record in run_epochs(task, optimizer, epochs=numbers, seed=seed, cuda_graph=cuda_graph):
            history.append(record)
            if record["val_accuracy"] > best["val_accuracy"]:
                best, best_weights = record, copy.deepcopy(model.state_dict())
            if on_epoch is not None:
                on_epoch(dict(record))
        model.load_state_dict(best_weights)
        model.zero_grad()
        return TrainResult(
            model=model,
            backend=backend_for(next(model.parameters())),
            loss=history[-1]["loss"],
            best_epoch=int(best["epoch"]),
            val_accuracy=best["val_accuracy"],
            test_accuracy=best["test_accuracy"],
            seconds=time.perf_counter() - start,
            history=history,
        )
