"""The options of a run, with their defaults, checked before any work starts."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Real

import torch

from svi_ext._activations import ACTIVATIONS
from svi_ext._backends import NAMES, backend_for, use_backend
from svi_ext._checks import check_choice, check_count
from svi_ext._training._losses import LOSSES
from svi_ext.nn._rule import RULES

CHOICES: dict[str, tuple[str | None, ...]] = {
    "rule": RULES,
    "activation": tuple(ACTIVATIONS),
    "norm": (None, "batch"),
    "loss": tuple(LOSSES),
    "backend": (None, *NAMES),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See ``train`` for the meaning of each field."""

    rule: str = "svi"
    layers: int = 2
    hidden: int = 64
    activation: str | None = "relu"
    norm: str | None = None
    dropout: float = 0.5
    loss: str = "cross_entropy"
    epochs: int = 100
    lr: float = 0.03
    momentum: float = 0.95
    weight_decay: float = 5e-4
    directed: bool = False
    seed: int = 0
    device: str | torch.device = "cpu"
    backend: str | None = None
    cuda_graph: bool = False

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name, minimum in {"layers": 1, "hidden": 1, "epochs": 1, "seed": 0}.items():
            check_count(name, getattr(self, name), minimum)
        limits = {"dropout": 1, "momentum": 1, "lr": math.inf, "weight_decay": math.inf}
        for name, limit in limits.items():
            value = getattr(self, name)
            if not (isinstance(value, Real) and 0 <= float(value) < limit):
                raise ValueError(f"{name} must be a number in [0, {limit}); got {value!r}")
        probe = _probe(self.device)
        if self.cuda_graph and not probe.is_cuda:
            raise ValueError(f"cuda_graph needs a CUDA device; the device is '{self.device}'")
        with self.backend_scope():
            backend_for(probe)  # Raises if the back end can't serve the device.

    def backend_scope(self) -> AbstractContextManager[object]:
        return nullcontext() if self.backend is None else use_backend(self.backend)


def _probe(device: str | torch.device) -> torch.Tensor:
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:  # By torch build and device type.
        cause = str(error).splitlines()[0].split(". ")[0]
        raise ValueError(f"device '{device}' can't be used: {cause}") from None
    return probe
