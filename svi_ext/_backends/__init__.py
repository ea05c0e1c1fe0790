"""Which back end runs: the one place that decides."""

import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from svi_ext._backends.primitives import Backend
from svi_ext._checks import check_choice, check_dense


class _Entry(NamedTuple):
    class_name: str  # in the module that has the back end's name
    device_type: str | None  # None serves every device


# In order of preference.
_ENTRIES = {
    "cpp": _Entry("CppBackend", "cpu"),
    "reference": _Entry("ReferenceBackend", None),
}
NAMES = tuple(_ENTRIES)


class _Request(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_request = _Request()


@functools.cache
def _load(name: str) -> Backend | str:
    """The back end, or why it can't run."""
    try:
        module = importlib.import_module(f"{__name__}.{name}")
        backend: Backend = getattr(module, _ENTRIES[name].class_name)()
    except Exception as error:  # a broken binary can fail in any way
        return f"{type(error).__name__}: {error}"
    return backend


def get(name: str) -> Backend:
    backend = _load(name)
    if isinstance(backend, str):
        raise RuntimeError(f"the {name!r} back end is not available ({backend})")
    return backend


@functools.cache
def _automatic(device: torch.device) -> str:
    candidates = [name for name in NAMES if _ENTRIES[name].device_type in (device.type, None)]
    chosen = next(name for name in candidates if isinstance(_load(name), Backend))
    if chosen != candidates[0]:
        warnings.warn(
            f"svi_ext: the {candidates[0]!r} back end is not available "
            f"({_load(candidates[0])}); {chosen!r} runs instead, which is slower",
            RuntimeWarning,
            stacklevel=2,
        )
    return chosen


def _select(requested: str | None, device: torch.device) -> str:
    if requested is None:
        return _automatic(device)
    served = _ENTRIES[requested].device_type
    if served not in (device.type, None):
        raise RuntimeError(
            f"the {requested!r} back end runs on {served}; the tensor is on {device}"
        )
    return requested


def backend_for(x: Tensor) -> str:
    """The name of the back end that would run on `x`."""
    check_dense("x", x)
    if torch.compiler.is_compiling():
        from svi_ext._backends.traced import select

        name: str = select(_request.name, x.device)
        return name
    return _select(_request.name, x.device)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's forward passes on the named back end, or raises if it can't serve.

    A backward pass uses the back end of its forward pass, wherever it is called.
    """
    check_choice("the back end", name, NAMES)
    get(name)
    previous, _request.name = _request.name, name
    try:
        yield
    finally:
        _request.name = previous


def status() -> dict[str, dict[str, Any]]:
    """For each back end, whether it is available, and what it runs on or why it can't run."""
    loaded = {name: _load(name) for name in NAMES}
    return {
        name: {"available": isinstance(backend, Backend), "detail": str(backend)}
        for name, backend in loaded.items()
    }


def instruction_set() -> str | None:
    """The instruction set that `cpp` runs on; None where it is not available."""
    name: str | None = getattr(_load("cpp"), "instruction_set", None)
    return name
