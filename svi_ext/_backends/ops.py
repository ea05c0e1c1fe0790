"""The primitives as torch operators, so that `torch.compile`, tracing and profilers see them.

Each takes the back end's name, then the primitive's arguments with a final `Csr` or `Tail`
unpacked. They are not differentiable: the Functions in `svi_ext.functional` call them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from svi_ext import _backends
from svi_ext._backends.primitives import Backend, Csr, Tail, sum_dtype

_library = torch.library.Library("svi_ext", "DEF")

_GROUP_SCHEMAS: dict[type, str] = {
    Csr: ", ".join(f"Tensor {field}" for field in Csr._fields),
    Tail: "str? activation, Tensor? norm, float dropout, Tensor? seed, Tensor? row_ids",
}


def _operator(
    arguments: str,
    group: type[Csr] | type[Tail] | None = None,
    returns: str = "Tensor",
    run: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Defines the operator that is named like the decorated function, which gives its shapes."""

    def define(shapes: Callable[..., Any]) -> Callable[..., Any]:
        name = shapes.__name__
        count = arguments.count(",") + 1

        def regroup(flat: tuple[Any, ...]) -> tuple[Any, ...]:
            return flat if group is None else (*flat[:count], group(*flat[count:]))

        def real(backend: str, *flat: Any) -> Any:
            if run is not None:
                return run(_backends.get(backend), *regroup(flat))
            return getattr(_backends.get(backend), name)(*regroup(flat))

        def fake(backend: str, *flat: Any) -> Any:
            return shapes(*regroup(flat))

        schema = arguments if group is None else f"{arguments}, {_GROUP_SCHEMAS[group]}"
        _library.define(f"{name}(str backend, {schema}) -> {returns}")
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"svi_ext::{name}", fake, lib=_library)
        overload: Callable[..., Any] = getattr(torch.ops.svi_ext, name).default
        return overload

    return define


def _new_sums(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=sum_dtype(like.dtype))


_AGGREGATE = "Tensor x, SymInt batches, Tensor? bias, str? activation"
_PULL_BACK = "Tensor grad, Tensor? u"


@_operator(_AGGREGATE, Csr)
def aggregate(
    x: Tensor, batches: int, bias: Tensor | None, activation: str | None, matrix: Csr
) -> Tensor:
    return x.new_empty(batches * (matrix.offsets.shape[0] - 1), x.shape[1])


def _aggregate_into(backend: Backend, into: Tensor, *arguments: Any) -> None:
    x, batches, bias, activation, matrix = arguments
    backend.aggregate(x, batches, bias, activation, matrix, into)


@_operator(f"Tensor(a!) into, {_AGGREGATE}", Csr, "()", run=_aggregate_into)
def aggregate_into(*arguments: Any) -> None:
    return None


@_operator("Tensor left, Tensor right, SymInt batches", Csr)
def entry_dots(left: Tensor, right: Tensor, batches: int, matrix: Csr) -> Tensor:
    return _new_sums(left, matrix.columns.shape[0])


@_operator("Tensor x, Tensor weight, Tensor? bias, str? activation")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@_operator("Tensor cotangent, Tensor x", returns="(Tensor, Tensor)")
def weight_grad(cotangent: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return _new_sums(x, cotangent.shape[1], x.shape[1]), _new_sums(x, cotangent.shape[1])


@_operator("Tensor u")
def moments(u: Tensor) -> Tensor:
    return _new_sums(u, 2, u.shape[1])


@_operator("Tensor u", Tail)
def activate(u: Tensor, tail: Tail) -> Tensor:
    return u.new_empty(u.shape)


@_operator(_PULL_BACK, Tail)
def cotangent_sums(grad: Tensor, u: Tensor | None, tail: Tail) -> Tensor:
    return _new_sums(grad, 4, grad.shape[1])


@_operator(f"{_PULL_BACK}, Tensor? means, bool skipped, bool true_", Tail)
def cotangents(
    grad: Tensor, u: Tensor | None, means: Tensor | None, skipped: bool, true: bool, tail: Tail
) -> Tensor:
    return grad.new_empty(grad.shape[0], (skipped + true) * grad.shape[1])


@_operator(
    f"{_PULL_BACK}, Tensor? means, Tensor? x, Tensor? weight, bool skip",
    Tail,
    "(Tensor, Tensor, Tensor)",
)
def dense_backward(
    grad: Tensor,
    u: Tensor | None,
    means: Tensor | None,
    x: Tensor | None,
    weight: Tensor | None,
    skip: bool,
    tail: Tail,
) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = grad.shape
    d_x = grad.new_empty(0) if weight is None else grad.new_empty(rows, weight.shape[1])
    if x is None:
        return _new_sums(grad, 0), _new_sums(grad, 0), d_x
    return _new_sums(grad, width, x.shape[1]), _new_sums(grad, width), d_x
