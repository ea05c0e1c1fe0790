"""The training loop. Whatever differs between problems lives in a task."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

from svi_ext._training._capture import CapturedStep
from svi_ext._training._seeding import seeded

Batch = TypeVar("Batch")


class Task(Protocol[Batch]):
    @property
    def model(self) -> nn.Module: ...

    def batches(self) -> Iterable[Batch]:
        """One epoch's batches. Shuffling with torch's global generator is repeatable."""

    def loss(self, batch: Batch) -> Tensor:
        """The scalar to descend. Called in training mode."""

    def metrics(self) -> dict[str, float]:
        """Figures for the current weights. Called in evaluation mode, without gradients."""


def run_epochs(
    task: Task[Batch],
    optimizer: torch.optim.Optimizer,
    *,
    epochs: Iterable[int],
    seed: int,
    cuda_graph: bool = False,
) -> Iterator[dict[str, float]]:
    """Train, and yield ``epoch``, ``loss`` (the mean over batches) and the metrics after each.

    Epochs are numbered from 1. Between two of them the caller may report, save or stop.
    ``cuda_graph`` needs batches that are tensors of one shape; see ``CapturedStep``.
    """
    device = next(task.model.parameters()).device
    step: Callable[[Any], Tensor] = partial(_step, task, optimizer)
    if cuda_graph:
        step = CapturedStep(step, device)
    for epoch in epochs:
        with seeded(seed, epoch=epoch, device=device):
            task.model.train()
            losses = [step(batch) for batch in task.batches()]
            # Read once an epoch, so that a step never waits for the device.
            loss = float(torch.stack(losses).mean())
            if not math.isfinite(loss):
                raise FloatingPointError(
                    f"training diverged: the loss is {loss} in epoch {epoch}; lower the learning "
                    "rate, add batch norm, or scale the features down"
                )
            task.model.eval()
            with torch.no_grad():
                metrics = task.metrics()
        yield {"epoch": epoch, "loss": loss, **metrics}


def _step(task: Task[Batch], optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    optimizer.zero_grad()
    with torch.enable_grad():
        loss = task.loss(batch)
    torch.autograd.backward(loss)
    optimizer.step()
    return loss.detach()
