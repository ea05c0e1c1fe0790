"""Records tensor operations as an fx graph, with what `torch.fx.symbolic_trace` would lose.

Node metadata: `scope`, the module whose code last held the value; `region`, its checkpoint, if any;
`changes`, the node that it overwrites; `sized`, set where it is a size or the like, not a tensor.
"""

import dis
import operator
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

UNKNOWN = object()  # in place of an argument that no call has given yet
_SIZES = {"size", "shape", "dim", "ndim", "numel", "len", "dtype", "device", "item", "check_type"}
_OPERATORS = ("_operator", "math")


@dataclass(eq=False)
class Region:
    """One call of `checkpoint`."""

    options: dict[str, Any]


def name_of(node: fx.Node) -> str:
    if node.target is getattr:
        return str(node.args[1])
    name = str(getattr(node.target, "__name__", node.target))
    return node.target.__self__.__name__ if name == "__get__" else name  # type: ignore[union-attr]


def identity(value: Any) -> Any:
    return value


def _set_item(container: Any, index: Any, value: Any) -> Any:
    container[index] = value
    return container


def check_type(value: Any, kinds: Any, assumed: bool) -> None:
    if isinstance(value, kinds) != assumed:
        raise RuntimeError(
            f"the converted forward asks isinstance(value, {kinds}), and was traced for a tensor, "
            f"but the value is a {type(value).__name__}; revert the model and use SVILayer"
        )


def _check_assert(value: Any, passing: bool, place: str) -> None:
    if bool(value) != passing:
        raise AssertionError(f"the model's assert failed ({place})")


class Value(fx.Proxy):
    """Stands for a value. After an operation in place, it stands for that operation's result."""

    tracer: "Recorder"
    example: Any = UNKNOWN
    method: "tuple[Value, str] | None" = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"it reads the private attribute {name} of a traced value")
        if self.example is not UNKNOWN and not isinstance(self.example, Tensor):
            if getattr(self.example, name) is None:
                return None
        elif self.example is not UNKNOWN and not hasattr(type(self.example), name):
            getattr(self.example, name)  # so that `hasattr` tells the truth
        attribute = self.tracer.create_proxy("call_function", getattr, (self, name), {})
        attribute.method = self, name
        return attribute

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer", "example", "method"):
            raise TypeError(f"it assigns to .{name} of a tensor or an argument")
        object.__setattr__(self, name, value)

    def __call__(self, *args: Any, **kwargs: Any) -> "Value":
        if self.method is None:
            raise TypeError("it calls one of its arguments")
        owner, name = self.method
        return self.tracer.create_proxy("call_method", name, (owner, *args), kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", _set_item, (self, index, value), {})


def _augmented(name: str) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        target = getattr(operator, name if self.node.meta["sized"] else f"i{name}")
        return self.tracer.create_proxy("call_function", target, (self, other), {})

    return method


_AUGMENTED = ("add", "sub", "mul", "truediv")
_IN_PLACE = {_set_item, *(getattr(operator, f"i{name}") for name in _AUGMENTED)}
for _name in _AUGMENTED:
    setattr(Value, f"__i{_name}__", _augmented(_name))


def ambient_modes() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        [(torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in ("cpu", "cuda")],
    )


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


class Recorder(fx.proxy.GraphAppendingTracer, TorchFunctionMode):
    """As a function mode it also records calls without a `Value`, such as `torch.randn(3)`."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.module = root  # whose code is running
        self.region: Region | None = None
        self.values: list[weakref.ref[Value]] = []
        self._modes = ambient_modes(), _saving_hooks()
        self._slots = {
            id(tensor): (module, name)
            for module in root.modules()
            for name, tensor in (vars(module) | module._buffers | module._parameters).items()
            if isinstance(tensor, Tensor)
        }

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is torch._C._set_grad_enabled or func is torch.device:
            return func(*args, **(kwargs or {}))
        return self.create_proxy("call_function", func, tuple(args), kwargs or {})

    def create_proxy(  # type: ignore[override]
        self, kind: str, target: Any, args: Any, kwargs: Any, in_place: bool = False
    ) -> Value:
        if (ambient_modes(), _saving_hooks()) != self._modes:
            raise TypeError("it holds a no_grad, autocast or saved-tensor block")
        node = self._node(kind, target, self.create_arg(args), self.create_arg(kwargs))
        if kind in ("call_function", "call_method"):
            name, plain = name_of(node), getattr(target, "__module__", None) in _OPERATORS
            node.meta["sized"] = name in _SIZES or (
                plain and all(source.meta["sized"] for source in node.all_input_nodes)
            )
            in_place = target in _IN_PLACE or kwargs.get("inplace") is True
            if not plain and target is not getattr:
                in_place |= name.endswith("_") and not name.endswith("__")
        changed = kwargs.get("out", args[0] if in_place and args else None)
        if isinstance(changed, Value):
            node.meta["changes"], changed.node = changed.node, node
            return changed
        return self.proxy(node)

    def proxy(self, node: fx.Node) -> Value:
        value = Value(node, self)
        self.values.append(weakref.ref(value))
        return value

    def attribute(self, module: nn.Module, name: str, tensor: Tensor) -> Any:
        """Stands for a parameter or buffer, which is looked up again at each call."""
        if id(tensor) not in self._slots:  # of a module outside the model
            return tensor
        self._slots[id(tensor)] = module, name  # tied weights have several holders
        value = self.proxy(self.create_arg(tensor))
        value.example = tensor
        return value

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Value):
            return a.node
        if isinstance(a, Tensor):
            if id(a) not in self._slots:
                return self._node("call_function", lambda: a, (), {})
            node = self._node("get_attr", self._slots[id(a)][1], (), {})
            node.meta["module"] = self._slots[id(a)][0]
            return node
        try:
            return super().create_arg(a)
        except NotImplementedError:
            return a

    def to_bool(self, obj: fx.Proxy) -> bool:
        """Of an `assert` it takes the passing branch, and repeats the check at each call."""
        frame = sys._getframe(2)
        steps = [s for s in dis.get_instructions(frame.f_code) if s.offset >= frame.f_lasti]
        jump, following, *_ = (s for s in steps if s.opname not in ("TO_BOOL", "NOT_TAKEN"))
        if jump.opname.startswith("POP_JUMP"):
            taken = jump.opname.endswith("TRUE")  # the value for which it jumps
            targets = [(s, not taken) for s in steps if s.offset == jump.argval]
            for step, passing in ((following, taken), *targets):
                if step.opname == "LOAD_ASSERTION_ERROR" or step.argval is AssertionError:
                    place = f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
                    self.create_proxy("call_function", _check_assert, (obj, passing, place), {})
                    return passing
        raise TypeError("its control flow depends on a tensor")

    def iter(self, obj: fx.Proxy) -> Any:
        raise TypeError("its control flow loops over a tensor")

    def _node(self, kind: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
        node = self.graph.create_node(kind, target, args, kwargs, name="value")
        node.meta.update(scope=self.module, region=self.region, sized=False)
        return node
