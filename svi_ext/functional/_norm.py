"""Batch norm's per-column arithmetic.

`batch_moments` and `batch_means` are the only places where rows meet, between a primitive that
sums columns and the one that applies the sums. Rows held by other ranks would join here.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from svi_ext._backends import ops
from svi_ext._backends.primitives import sum_dtype


class BatchNorm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    mean: Tensor | None  # with `variance`; None normalises by the batch's own moments
    variance: Tensor | None
    eps: float

    def tensors(self) -> dict[str, Tensor | None]:
        return {
            "norm.weight": self.weight,
            "norm.bias": self.bias,
            "norm.running_mean": self.mean,
            "norm.running_var": self.variance,
        }

    def fixed_moments(self, dtype: torch.dtype) -> Tensor | None:
        if self.mean is None or self.variance is None:
            return None
        return torch.stack([self.mean.to(dtype), self.variance.to(dtype)])


def batch_moments(backend: str, u: Tensor) -> Tensor:
    """[2, F]: the mean and biased variance of each column of the batch."""
    if u.shape[0] == 0:
        return u.new_zeros(2, u.shape[1], dtype=sum_dtype(u.dtype))
    moments: Tensor = ops.moments(backend, u)
    return moments


def batch_means(sums: Tensor, rows: int) -> Tensor:
    """The means over the batch of the cotangents' column sums."""
    return sums / rows


def fit(
    backend: str,
    u: Tensor,
    eps: float | None,
    fixed_moments: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """`Tail.norm`, and the batch's moments where it took them. `eps` is None without a norm."""
    if eps is None:
        return None, None
    if fixed_moments is not None:
        return coefficients(fixed_moments, eps, gamma, beta), None
    moments = batch_moments(backend, u)
    return coefficients(moments, eps, gamma, beta), moments


def parameter_directions(
    sums: Tensor, norm: Tensor | None, rows: int, *, skip: bool, fixed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`db`, `dgamma`, `dbeta`, and the `means` that `cotangents` takes, from `cotangent_sums`."""
    d_beta, d_gamma = (sums[0], sums[1]) if skip else (sums[2], sums[3])
    if norm is None:
        return d_beta, d_gamma, d_beta, None
    if fixed:
        return d_beta * norm[1] * norm[2], d_gamma, d_beta, None
    # The batch's mean removes the bias.
    return torch.zeros_like(d_beta), d_gamma, d_beta, batch_means(sums, rows)


def coefficients(moments: Tensor, eps: float, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    """[4, F], for `Tail.norm`."""
    mean = moments[0]
    gamma = torch.ones_like(mean) if gamma is None else gamma.to(mean.dtype)
    beta = torch.zeros_like(mean) if beta is None else beta.to(mean.dtype)
    return torch.stack([mean, (moments[1] + eps).rsqrt(), gamma, beta])
