"""`Y = dropout(phi(norm(U)))` and its pull-back, on one tile.

Softmax gets its sums over each row from a kernel that runs first. Every tail is then elementwise,
so any kernel can apply it to any tile, whatever the width.
"""

import struct
from typing import Any, NamedTuple

import triton
import triton.language as tl
from svi_ext.kernels import _tiles
from svi_ext.kernels._activations import phi, times_slope
from svi_ext.kernels._matrix import (
    Matrix,
    inside,
    load,
    load_vector,
    matrix,
    new_sums,
    optional_matrix,
    packed,
    store_vector,
    widen,
    zero_sums,
)
from svi_ext.kernels.launch import launch
from torch import Tensor


class Tail(NamedTuple):
    """A kernel argument, made by `describe`. What is None is compiled out."""

    activation: Any
    norm: Any  # [4, F]: mean, inverse_std, gamma, beta
    means: Any  # [4, F]: the column means of G, G Uh, M and M Uh
    softmax: Any  # [3, R]: max(Z), sum(exp(Z - max)) and, in a backward, sum(G Y)
    seed: Any  # [2] int64
    row_ids: Any  # [R] int64
    threshold: Any
    scale_bits: Any  # of dropout's float64 factor; Triton would round a float to float32


def describe(
    grad: Tensor | None,
    u: Tensor | None,
    *,
    activation: str | None = None,
    norm: Tensor | None = None,
    means: Tensor | None = None,
    seed: Tensor | None = None,
    row_ids: Tensor | None = None,
    threshold: int = 0,
    scale: float = 0.0,
) -> Tail:
    """The tail of `u`, ready to pull `grad` back if that is given."""
    (scale_bits,) = struct.unpack("q", struct.pack("d", scale))
    pointers = map(packed, (norm, means, None, seed, row_ids))
    tail = Tail._make((tl.constexpr(activation), *pointers, threshold, scale_bits))
    if activation != "softmax" or u is None:
        return tail
    sums, tile = new_sums(u, 3, len(u)), _tiles.for_pass(u.shape[1])
    operands = optional_matrix(grad), matrix(u), tail, sums
    launch(_softmax_sums_kernel, tile.cover(len(u), 1), sums, *operands, *tile)
    return tail._replace(softmax=sums)


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """The 32-bit hash that every back end uses, so that their masks agree."""
    bits = bits.to(tl.uint32)
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def _drop(
    tile: tl.tensor, tail: Tail, rows: tl.tensor, columns: tl.tensor, height: tl.tensor
) -> tl.tensor:
    if tail.seed is not None:
        if tail.row_ids is not None:
            rows = load_vector(tail.row_ids, 0, rows, height)
        row_keys = _mix(rows ^ tl.load(tail.seed))
        column_keys = _mix(columns ^ tl.load(tail.seed + 1))
        draws = (_mix(row_keys[:, None] + column_keys[None, :]) >> 8).to(tl.int32)
        scale = tl.cast(tail.scale_bits, tl.int64).to(tl.float64, bitcast=True).to(tile.dtype)
        tile *= tl.where(draws >= tail.threshold, scale, 0)  # a dropped NaN stays, as in torch
    return tile


@triton.jit
def _normalise(u: Matrix, tail: Tail, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`Z` and `Uh`, which means nothing without a norm."""
    z = widen(load(u, rows, columns))
    standard = z
    if tail.norm is not None:
        mean = load_vector(tail.norm, 0, columns, u.columns)[None, :]
        inverse_std = load_vector(tail.norm, 1, columns, u.columns)[None, :]
        gamma = load_vector(tail.norm, 2, columns, u.columns)[None, :]
        beta = load_vector(tail.norm, 3, columns, u.columns)[None, :]
        standard = (z - mean) * inverse_std
        # Spelled out, so that every kernel finds the same Z, and so the same side of a kink.
        z = tl.fma(standard, gamma, beta)
    return z, standard


@triton.jit
def _softmax_sums_kernel(
    grad: Matrix, u: Matrix, tail: Tail, out: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    largest = zero_sums(u, ROWS, COLUMNS) - float("inf")
    start = 0
    while start < u.columns:
        columns = start + tl.arange(0, COLUMNS)
        z = _normalise(u, tail, rows, columns)[0]
        largest = tl.where(inside(u, rows, columns) & (z > largest), z, largest)
        start += COLUMNS
    top = tl.max(largest, 1)

    total, weighted = zero_sums(u, ROWS, COLUMNS), zero_sums(u, ROWS, COLUMNS)
    start = 0
    while start < u.columns:
        columns = start + tl.arange(0, COLUMNS)
        z = _normalise(u, tail, rows, columns)[0]
        shares = tl.where(inside(u, rows, columns), tl.exp(z - top[:, None]), 0)
        total += shares
        if grad is not None:
            weighted += shares * _drop(
                widen(load(grad, rows, columns)), tail, rows, columns, u.rows
            )
        start += COLUMNS
    row_totals = tl.sum(total, 1)
    store_vector(out, 0, rows, u.rows, top)
    store_vector(out, 1, rows, u.rows, row_totals)
    store_vector(out, 2, rows, u.rows, tl.sum(weighted, 1) / row_totals)


@triton.jit
def _softmax(z: tl.tensor, tail: Tail, rows: tl.tensor, height: tl.tensor) -> tl.tensor:
    top = load_vector(tail.softmax, 0, rows, height)[:, None]
    return tl.exp(z - top) / load_vector(tail.softmax, 1, rows, height)[:, None]


@triton.jit
def forward(u: Matrix, tail: Tail, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`Y`."""
    z = _normalise(u, tail, rows, columns)[0]
    y = phi(z, tail.activation) if tail.softmax is None else _softmax(z, tail, rows, u.rows)
    return _drop(y, tail, rows, columns, u.rows)


@triton.jit
def pull_back(
    grad: Matrix, u: Matrix, tail: Tail, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """`G`, `M` and `Uh`. `u` may be None. Beyond the matrix they may be anything, even NaN."""
    g = _drop(widen(load(grad, rows, columns)), tail, rows, columns, grad.rows)
    m, standard = g, g
    if u is not None:
        z, standard = _normalise(u, tail, rows, columns)
        if tail.softmax is None:
            m = times_slope(g, z, tail.activation)
        else:
            expected = load_vector(tail.softmax, 2, rows, u.rows)[:, None]
            m = _softmax(z, tail, rows, u.rows) * (g - expected)
    return g, m, standard


@triton.jit
def through_norm(
    cotangent: tl.tensor,
    standard: tl.tensor,
    tail: Tail,
    columns: tl.tensor,
    width: tl.tensor,
    TRUE: tl.constexpr,
) -> tl.tensor:
    """`B(M)` from `M` if `TRUE`, else `B(G)` from `G`."""
    if tail.norm is not None:
        if tail.means is not None:
            first: tl.constexpr = 2 if TRUE else 0
            cotangent -= load_vector(tail.means, first, columns, width)[None, :]
            cotangent -= standard * load_vector(tail.means, first + 1, columns, width)[None, :]
        inverse_std = load_vector(tail.norm, 1, columns, width)
        cotangent *= (inverse_std * load_vector(tail.norm, 2, columns, width))[None, :]
    return cotangent
