"""`Y = dropout(phi(norm(conv(X))))`: torch's convolution, followed by the fused tail.

The primitives take matrices with a column for each feature. A channels-last image is one as it
stands, [N H W, C]. A contiguous image is read as [N, C H W], in which each channel is spread over
H W columns, so that neither layout is ever transposed.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from svi_ext._activations import ACTIVATIONS
from svi_ext._backends import ops, variant_for
from svi_ext._backends.primitives import Tail, sum_dtype
from svi_ext.functional import _norm
from svi_ext.functional._common import as_operand, check_per_feature, refuse_double_backward
from svi_ext.functional._norm import BatchNorm


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def arguments(self) -> tuple[Any, ...]:
        """As `aten.convolution` and its backward take them."""
        return self.stride, self.padding, self.dilation, False, (0, 0), self.groups


@dataclass(frozen=True)
class _Call:
    backend: str
    geometry: Geometry
    channels_last: bool
    skip: bool
    tail: Tail  # without its norm, which the forward finds
    eps: float | None  # None without a norm
    fixed_moments: Tensor | None

    def matrix(self, image: Tensor) -> Tensor:
        if self.channels_last:
            return image.permute(0, 2, 3, 1).flatten(0, 2)
        return image.flatten(1)

    def image(self, matrix: Tensor, shape: torch.Size) -> Tensor:
        n, c, h, w = shape
        if self.channels_last:
            return matrix.view(n, h, w, c).permute(0, 3, 1, 2)
        return matrix.view(shape)

    def spread(self, per_channel: Tensor | None, shape: torch.Size) -> Tensor | None:
        """[K, C] -> [K, columns]."""
        if per_channel is None or self.channels_last:
            return per_channel
        return per_channel[:, :, None].expand(-1, -1, shape[2] * shape[3]).flatten(1).contiguous()


def _by_channel(per_column: Tensor, channels: int) -> Tensor:
    """[K, columns] -> [K, C, the columns of one channel]."""
    return torch.unflatten(per_column, 1, (channels, -1))


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        call: _Call,
    ) -> tuple[Tensor, Tensor | None]:
        weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
        u = torch.convolution(x, weight, bias, *call.geometry.arguments())
        shape, rows = u.shape, call.matrix(u)

        norm = batch_moments = None
        if call.eps is not None:
            moments = call.fixed_moments
            if moments is None:
                means, variances = _by_channel(_norm.batch_moments(call.backend, rows), shape[1])
                between, mean = torch.var_mean(means, 1, correction=0)
                moments = batch_moments = torch.stack([mean, variances.mean(1) + between])
                ctx.mark_non_differentiable(batch_moments)
            norm = _norm.coefficients(moments, call.eps, gamma, beta)
        tail = call.tail._replace(norm=call.spread(norm, shape))
        y = rows if tail.is_identity else ops.activate(call.backend, rows, *tail)
        y = call.image(y, shape).detach()  # autograd forbids changing a Function's view in place

        kept: Tensor | None = u
        if norm is None and tail.activation is None:
            kept = None
        elif norm is None and tail.seed is None and ACTIVATIONS[tail.activation].slope_from_output:
            kept = y
        ctx.call = call
        ctx.save_for_backward(x, weight, kept, norm)
        return y, batch_moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        call: _Call = ctx.call
        needs = need_x, need_weight, need_bias, _, _ = ctx.needs_input_grad[:5]
        x, weight, u, norm = ctx.saved_tensors
        shape, skip = grad.shape, call.skip and call.tail.activation is not None
        tail = call.tail._replace(norm=call.spread(norm, shape))
        rows, u = call.matrix(grad), None if u is None else call.matrix(u)

        d_x = d_weight = d_bias = d_gamma = d_beta = means = None
        if norm is not None or need_bias:
            sums = _by_channel(ops.cotangent_sums(call.backend, rows, u, *tail), shape[1]).sum(2)
            count, fixed = shape[0] * shape[2] * shape[3], call.fixed_moments is not None
            d_bias, d_gamma, d_beta, means = _norm.parameter_directions(
                sums, norm, count, skip=skip, fixed=fixed
            )
            means = call.spread(means, shape)

        def pull_back(skipped: bool, to_x: bool, to_weight: bool) -> tuple[Tensor, ...]:
            cotangent = grad
            if not (tail._replace(activation=None) if skipped else tail).is_identity:
                found = ops.cotangents(call.backend, rows, u, means, skipped, not skipped, *tail)
                cotangent = call.image(found, shape)
            wanted = to_x, to_weight, False
            results: tuple[Tensor, ...] = torch.ops.aten.convolution_backward(
                cotangent, x, weight, None, *call.geometry.arguments(), wanted
            )
            return results

        # One cotangent at a time: the convolution wants each contiguous, and only one is held.
        if skip and need_weight:
            d_weight = pull_back(True, False, True)[1]
            d_x = pull_back(False, True, False)[0] if need_x else None
        elif need_x or need_weight:
            d_x, d_weight = pull_back(False, need_x, need_weight)[:2]
        found = d_x, d_weight, d_bias, d_gamma, d_beta
        return *(d if need else None for d, need in zip(found, needs, strict=True)), None


def _is_channels_last(image: Tensor) -> bool:
    """As torch's convolutions decide it; with one channel or pixel only the strides tell."""
    if image.is_contiguous():
        return image.stride(1) == 1 and image.stride(3) == image.shape[1] == 1 < image.shape[3]
    return image.stride(1) < image.stride(3)


def fused_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    geometry: Geometry,
    norm: BatchNorm | None,
    activation: str | None,
    dropout: float,
    rule: str,
) -> tuple[Tensor, Tensor | None]:
    """The layer's output for `x` [N, C, H, W], and the batch's moments where the norm took them."""
    check_per_feature(x, weight, {"bias": bias, **({} if norm is None else norm.tensors())})
    x = as_operand(x, weight)
    channels_last = _is_channels_last(x) or _is_channels_last(weight)
    seed = torch.randint(2**32, (2,), device=x.device) if dropout > 0 else None
    call = _Call(
        backend=variant_for(x),
        geometry=geometry,
        channels_last=channels_last or not ACTIVATIONS[activation].elementwise,
        skip=rule == "svi",
        tail=Tail(activation, None, dropout, seed),
        eps=None if norm is None else norm.eps,
        fixed_moments=None if norm is None else norm.fixed_moments(sum_dtype(x.dtype)),
    )
    gamma, beta = (None, None) if norm is None else (norm.weight, norm.bias)
    y, moments = _Conv.apply(x, weight, bias, gamma, beta, call)  # type: ignore[no-untyped-call]
    return y if channels_last else y.contiguous(), moments
