"""A short cut to the same kernels for a small linear layer with no norm or dropout.

At such sizes the general layer's bookkeeping and operator dispatch cost more than all of stock
PyTorch's step. Whatever is unusual, or wrong, is left to the general layer and its errors.
"""

from typing import Any

import torch
from torch import Tensor, nn

from svi_ext._activations import ACTIVATIONS, Activation
from svi_ext._backends import cpp_small, variant_for
from svi_ext.functional._common import refuse_double_backward


class _SmallLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: tuple[Activation, bool]
    ) -> Tensor:
        activation = call[0]
        if activation.slope_from_output:
            y = u = cpp_small.linear(x, weight, bias, activation.code)
        else:
            u = cpp_small.linear(x, weight, bias, 0)
            y = cpp_small.activate(u, activation.code)
        ctx.call = call
        ctx.save_for_backward(x, weight, u if activation.code else None)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        activation, skip = ctx.call
        x, weight, u = ctx.saved_tensors  # hooks may hand them back with other strides
        need_x, _, need_bias, _ = ctx.needs_input_grad
        d_x, d_weight, d_bias = cpp_small.dense_backward(
            grad.contiguous().resolve_neg(),
            None if u is None else u.contiguous(),
            x.contiguous(),
            weight.contiguous(),
            activation.code,
            skip,
            need_x,
        )
        return d_x, d_weight, d_bias if need_bias else None, None


def small_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, rule: str
) -> Tensor | None:
    """The layer's output, or None where the short cut doesn't apply."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or type(weight) is not nn.Parameter:
        return None
    if not (x.is_cpu and x.layout is torch.strided and not x.is_nested and x.dim() == 2):
        return None
    dtype, (rows, inputs), shape = x.dtype, x.shape, weight.shape
    applies = (
        (dtype is torch.float32 or dtype is torch.float64)
        and len(shape) == 2
        and shape[1] == inputs
        and 0 not in shape
        and _is_plain(weight, dtype)
        and (bias is None or (type(bias) is nn.Parameter and _is_plain(bias, dtype)))
        and (bias is None or bias.shape == (shape[0],))
        and x.is_contiguous()
        and not x.is_neg()
        and activation in ACTIVATIONS
        and not torch.is_autocast_enabled("cpu")
        and not torch._C._len_torch_dispatch_stack()  # a tracer must see an operator
        and variant_for(x) == "cpp"
        and cpp_small.serves(rows, shape[0], inputs)
    )
    if not applies:
        return None
    call = ACTIVATIONS[activation], rule == "svi"
    y: Tensor = _SmallLinear.apply(x, weight, bias, call)  # type: ignore[no-untyped-call]
    return y


def _is_plain(parameter: Tensor, dtype: torch.dtype) -> bool:
    return parameter.is_cpu and parameter.dtype is dtype and parameter.is_contiguous()
