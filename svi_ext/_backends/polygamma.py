"""Digamma and its first two derivatives, in a form whose differences don't cancel."""

import torch
from torch import Tensor

_SERIES_FROM = 10
# psi(x) = log x - 1 / (2 x) + sum over k of _SERIES[k] / x^k
_SERIES = {2: -1 / 12, 4: 1 / 120, 6: -1 / 252, 8: 1 / 240, 10: -1 / 132}
_BY_DERIVATIVE = torch.tensor(
    [[term, -power * term, power * (power + 1) * term] for power, term in _SERIES.items()],
    dtype=torch.float64,
    device="cpu",
)


def remainders(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`psi(x) - log x` and its two derivatives, for positive float64 `x`."""
    small = (x < _SERIES_FROM).to(x.dtype)
    shifted = x + _SERIES_FROM * small
    u, v = shifted.reciprocal(), x.reciprocal()
    uu = u * u
    powers = uu[..., None].expand(*x.shape, len(_SERIES)).cumprod(-1)
    s0, s1, s2 = (powers @ _BY_DERIVATIVE.to(x.device)).unbind(-1)
    # psi(x) = psi(x + 1) - 1 / x brings a small argument up to where the series holds.
    steps = small[..., None] / (x[..., None] + torch.arange(_SERIES_FROM, device=x.device))
    squares = steps * steps
    return (
        s0 - u / 2 + ((shifted / x).log() - steps.sum(-1)),
        u * (s1 + u / 2) + (u - v + squares.sum(-1)),
        uu * (s2 - u) + (v * v - uu - 2 * (squares * steps).sum(-1)),
    )


def polygammas(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """psi, psi' and psi''. Torch's own psi' has only nine digits."""
    r0, r1, r2 = remainders(x)
    return r0 + x.log(), r1 + 1 / x, r2 - 1 / (x * x)
