"""The Python state that a trace takes as constant: noticing changes, and undoing a trace's own."""

import random
from collections.abc import Iterable
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from svi_ext._conversion.kinds import is_hooked
from svi_ext.nn._rule import CONVERTED_RULE

_PLAIN = (bool, int, float, complex, str, type(None), Enum, np.generic, torch.dtype, torch.device)
_IGNORED = {*vars(nn.Module()), "forward", "_compiled_call_impl", CONVERTED_RULE}


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


def argument_state(value: Any) -> Any:
    """Plain arguments are constants of a trace. Of others, it knows which fields are None."""
    if is_plain(value):
        return type(value), value
    if isinstance(value, Tensor):
        return type(value)
    if hasattr(value, "to_dict") and hasattr(value, "stores"):  # PyG's Data
        return type(value), sorted(value.keys())
    return type(value), [name for name, v in getattr(value, "__dict__", {}).items() if v is None]


def module_state(module: nn.Module) -> Any:
    """Compares equal for as long as a trace through `module` stays valid."""
    return (
        outline(module),
        [(name, id(child)) for name, child in module._modules.items()],
        [name for name, t in (module._parameters | module._buffers).items() if t is not None],
        [
            (name, Tensor if isinstance(value, Tensor) else _frozen(value, 3))
            for name, value in vars(module).items()
            if name not in _IGNORED
        ],
    )


def outline(module: nn.Module) -> Any:
    """What matters of a module that runs its own Python."""
    return type(module), module.training, is_hooked(module), id(vars(module).get("forward"))


def _frozen(value: Any, depth: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if depth and not isinstance(value, Tensor) and not callable(value):
        if isinstance(value, list | tuple | set):
            return [_frozen(item, depth - 1) for item in value]
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if fields is not None:  # a configuration, say
            return [(name, _frozen(item, depth - 1)) for name, item in fields.items()]
    return id(value)


class Snapshot:
    """The modules' attributes, and the generators that torch does not see."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._random, self._numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
        self._containers = [
            (module, container, container.copy())
            for module in modules
            for container in (vars(module), *vars(module).values())
            if isinstance(container, list | dict)
        ]

    def restore_generators(self) -> bool:
        """Returns whether anything was drawn."""
        now: Any = np.random.get_state()  # noqa: NPY002
        then: Any = self._numpy
        drawn = random.getstate() != self._random or not all(map(np.array_equal, now, then))
        if drawn:
            random.setstate(self._random)
            np.random.set_state(then)  # noqa: NPY002
        return drawn

    def restore_modules(self) -> list[nn.Module]:
        """Returns the modules that had changed."""
        changed = []
        for module, container, kept in self._containers:
            if _contents(container) != _contents(kept):
                changed.append(module)
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(kept)
        return changed


def _contents(container: Any) -> list[Any]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(value)) for key, value in items]
