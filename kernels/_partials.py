"""Adds the partial sums of row chunks in a fixed order, where atomics would add them in any."""

import triton
import triton.language as tl
from svi_ext.kernels import _tiles
from svi_ext.kernels._matrix import Matrix, load, locate, matrix, store_vector, zero_sums
from svi_ext.kernels.launch import launch
from torch import Tensor


@triton.jit
def sum_rows(
    m: Matrix,
    start: tl.tensor,
    stop: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[columns]: the sums of rows `start` to `stop`."""
    total = zero_sums(m, ROWS, COLUMNS)
    while start < stop:
        rows = start + tl.arange(0, ROWS)
        total += load(m, tl.where(rows < stop, rows, m.rows), columns)
        start += ROWS
    return tl.sum(total, 0)


@triton.jit
def _add_chunks_kernel(
    partials: Matrix, out: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    start, columns = locate(partials.columns, COLUMNS)
    total = sum_rows(partials, start, partials.rows, columns, ROWS, COLUMNS)
    store_vector(out, 0, columns, partials.columns, total)


def add_chunks(partials: Tensor, chunks: int) -> Tensor:
    """[chunks * N, ...] -> [N, ...]"""
    if chunks == 1:
        return partials
    out = partials.new_empty(len(partials) // chunks, *partials.shape[1:])
    by_chunk, tile = matrix(partials.view(chunks, out.numel())), _tiles.FOR_PARTIALS
    programs = tile.cover(1, out.numel())
    launch(_add_chunks_kernel, programs, out, by_chunk, out, *tile, maxnreg=_tiles.REGISTERS)
    return out
