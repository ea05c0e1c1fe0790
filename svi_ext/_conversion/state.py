"""The Python state that a trace takes as constant: noticing changes, and undoing a trace's own."""

import random
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from svi_ext._conversion.kinds import is_hooked
from svi_ext._conversion.reach import Reach
from svi_ext.nn._rule import CONVERTED_RULE

_PLAIN = (bool, int, float, complex, str, type(None), Enum, np.generic, torch.dtype, torch.device)
_IGNORED = {*vars(nn.Module()), "forward", "_compiled_call_impl", CONVERTED_RULE}
_IGNORED |= {"_flat_weights", "_flat_weight_refs"}  # an RNN inside a layer renews them at each call
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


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


class Assumptions:
    """What a trace of `root` read. The `called` modules ran their own Python instead."""

    def __init__(
        self, root: nn.Module, called: Collection[nn.Module], reaches: Collection[Reach]
    ) -> None:
        reached = [module for reach in reaches for module in reach.of_type(nn.Module)]
        traced = {m: None for m in (*root.modules(), *reached) if m not in called}
        self._traced, self._called = [*traced], [*called]
        covered = set(map(id, traced))
        variables = {(id(v.holder), v.name): v for reach in reaches for v in reach.variables}
        self._variables = [v for v in variables.values() if id(v.holder) not in covered]
        self._containers = [*{id(c): c for reach in reaches for c in reach.containers()}.values()]
        self._state = self._read()

    def hold(self) -> bool:
        return bool(self._state == self._read())

    def _read(self) -> Any:
        return (
            [*map(_module_state, self._traced)],
            [*map(_outline, self._called)],
            _sharing(self._traced + self._called),
            [_frozen(variable.read(), 0) for variable in self._variables],
            [_frozen(container, 1) for container in self._containers],
        )


def _sharing(modules: list[nn.Module]) -> list[int]:
    """Which attributes hold the same tensor: a trace can't tell through which it was read."""
    first: dict[int, int] = {}
    return [
        first.setdefault(id(value), len(first))
        for module in modules
        for value in (vars(module) | module._buffers | module._parameters).values()
        if isinstance(value, Tensor)
    ]


def _module_state(module: nn.Module) -> Any:
    return (
        _outline(module),
        [(name, id(child)) for name, child in module._modules.items()],
        [name for name, t in (module._parameters | module._buffers).items() if t is not None],
        [
            (name, Tensor if isinstance(value, Tensor) else _frozen(value, 3))
            for name, value in vars(module).items()
            if name not in _IGNORED
        ],
    )


def _outline(module: nn.Module) -> Any:
    """What matters of a module that runs its own Python."""
    return type(module), module.training, is_hooked(module), id(vars(module).get("forward"))


class _Same:
    """Compares by identity. It holds its object, whose `id` another could otherwise take."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value


def _frozen(value: Any, depth: int) -> Any:
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if depth and not isinstance(value, Tensor) and not callable(value):
        if isinstance(value, list | tuple | set | deque):
            return [_frozen(item, depth - 1) for item in value]
        fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        if fields is not None:  # a configuration, say
            return [(name, _frozen(item, depth - 1)) for name, item in fields.items()]
    return _Same(value)


class Snapshot:
    """What the code of `modules` may change: their attributes, and all that it reaches."""

    def __init__(self, modules: list[nn.Module], reaches: Mapping[nn.Module, Reach]) -> None:
        self._reaches = reaches
        self._attributes = [
            (module, container, container.copy())
            for module in modules
            for container in (vars(module), *vars(module).values())
            if isinstance(container, list | dict)
        ]
        pairs = reaches.items()
        self._containers = [(m, c, _copy(c)) for m, reach in pairs for c in reach.containers()]
        self._variables = [(m, v, v.read()) for m, reach in pairs for v in reach.variables]
        sources = [(m, s) for m, reach in pairs for s in reach.of_type(*_GENERATORS)]
        sources = [pair for pair in sources if not isinstance(pair[1], random.SystemRandom)]
        sources += [(modules[0], random), (modules[0], np.random)]
        self._generators = [(module, Draws(source)) for module, source in sources]

    def restore(self) -> list[tuple[nn.Module, str]]:
        """Undoes all changes. Returns each one's likely cause, and why a trace would lose it."""
        faults = [
            (module, "it changes the module's attributes")
            for module, container, kept in self._attributes
            if _refill(container, kept)
        ]
        changed = [module for module, *pair in self._containers if _refill(*pair)]
        for module, variable, kept in self._variables:
            if _frozen(variable.read(), 0) != _frozen(kept, 0):
                variable.write(kept)
                changed.append(module)
        changed += [
            module
            for module, reach in self._reaches.items()
            if "next" in reach.names and reach.of_type(Iterator)
        ]
        drawing = [module for module, draws in self._generators if draws.undo()]
        drawing += [m for m, reach in self._reaches.items() if _is_unseeded(reach)]
        faults += [(m, "it changes a value that is kept outside the call") for m in changed]
        return faults + [(m, "it draws from Python's or NumPy's random generator") for m in drawing]


class Draws:
    """Notes where a generator that torch does not see stands, or `random` or `np.random`."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._state = self._read()

    def undo(self) -> bool:
        """Returns whether anything was drawn."""
        if _frozen(self._read(), 3) == _frozen(self._state, 3):
            return False
        if isinstance(self._source, np.random.Generator):
            self._source.bit_generator.state = self._state
        else:
            (getattr(self._source, "setstate", None) or self._source.set_state)(self._state)
        return True

    def _read(self) -> Any:
        if isinstance(self._source, np.random.Generator):
            return self._source.bit_generator.state
        return (getattr(self._source, "getstate", None) or self._source.get_state)()


def _is_unseeded(reach: Reach) -> bool:
    return "default_rng" in reach.names or bool(reach.of_type(random.SystemRandom))


def _copy(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.copy()
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Any, kept: Any) -> bool:
    """Gives `container` the contents of its copy again. Returns whether they differed."""
    if _contents(container) == _contents(kept):
        return False
    if isinstance(container, np.ndarray):
        container[...] = kept
    else:
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(kept)
    return True


def _contents(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.tobytes()
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(value)) for key, value in items]
