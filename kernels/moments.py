"""Each column's mean and variance in one read, without the cancellation of `E[u^2] - E[u]^2`.

A chunk of rows sums its distances from the mean of its first tile, which are small however large
the mean is. The chunks then merge in float64.
"""

import torch
import triton
import triton.language as tl
from svi_ext.kernels import _tiles
from svi_ext.kernels._matrix import (
    Matrix,
    inside,
    load,
    locate,
    matrix,
    new_sums,
    store_vector,
    widen,
    zero_sums,
)
from svi_ext.kernels.launch import launch
from torch import Tensor


@triton.jit
def _chunk_moments_kernel(
    u: Matrix,
    means: tl.tensor,  # [chunks, F]
    spreads: tl.tensor,  # [chunks, F]: sums of squared distances from `means`
    chunk_rows: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    chunk, columns = locate(u.columns, COLUMNS)
    start = chunk * chunk_rows
    count = tl.minimum(u.rows - start, chunk_rows)
    first_tile = widen(load(u, start + tl.arange(0, ROWS), columns))
    pivot = tl.sum(first_tile, 0) / tl.minimum(count, ROWS).to(first_tile.dtype)

    plain, squared = zero_sums(u, ROWS, COLUMNS), zero_sums(u, ROWS, COLUMNS)
    stop = start + count
    while start < stop:
        rows = start + tl.arange(0, ROWS)
        tile = widen(load(u, rows, columns))
        distances = tl.where(inside(u, rows, columns), tile - pivot[None, :], 0)
        plain += distances
        squared += distances * distances
        start += ROWS
    total = tl.sum(plain, 0)
    shift = total / count.to(total.dtype)
    spread = tl.sum(squared, 0) - total * shift
    store_vector(means, chunk, columns, u.columns, pivot.to(tl.float64) + shift)
    store_vector(spreads, chunk, columns, u.columns, tl.where(spread < 0, 0, spread))


@triton.jit
def _rows_in(chunks: tl.tensor, chunk_rows: tl.tensor, height: tl.tensor) -> tl.tensor:
    """[chunks, 1]; zero beyond the last chunk."""
    left = height - chunks.to(tl.int64) * chunk_rows
    return tl.minimum(tl.maximum(left, 0), chunk_rows).to(tl.float64)[:, None]


@triton.jit
def _merge_moments_kernel(
    means: Matrix,
    spreads: Matrix,
    out: tl.tensor,
    chunk_rows: tl.tensor,
    height: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = locate(means.columns, COLUMNS)[1]
    total = zero_sums(means, ROWS, COLUMNS)
    start = 0
    while start < means.rows:
        chunks = start + tl.arange(0, ROWS)
        total += _rows_in(chunks, chunk_rows, height) * load(means, chunks, columns)
        start += ROWS
    mean = tl.sum(total, 0) / height

    total = zero_sums(means, ROWS, COLUMNS)
    start = 0
    while start < means.rows:
        chunks = start + tl.arange(0, ROWS)
        distances = load(means, chunks, columns) - mean[None, :]
        between = _rows_in(chunks, chunk_rows, height) * distances * distances
        total += load(spreads, chunks, columns) + between
        start += ROWS
    store_vector(out, 0, columns, means.columns, mean)
    store_vector(out, 1, columns, means.columns, tl.sum(total, 0) / height)


def moments(u: Tensor) -> Tensor:
    """[2, F]: each column's mean and biased variance. `u` has at least one row."""
    rows, width = u.shape
    tile = _tiles.for_pass(width)
    chunk_rows = _tiles.pass_chunk_rows(rows, width, tile)
    chunks = _tiles.ceil_div(rows, chunk_rows)
    means, spreads = (u.new_empty(chunks, width, dtype=torch.float64) for _ in range(2))
    programs = chunks * tile.cover(1, width)
    launch(_chunk_moments_kernel, programs, means, matrix(u), means, spreads, chunk_rows, *tile)

    out, tile = new_sums(u, 2, width), _tiles.FOR_PARTIALS
    operands = matrix(means), matrix(spreads), out, chunk_rows, rows
    launch(_merge_moments_kernel, tile.cover(1, width), out, *operands, *tile)
    return out
