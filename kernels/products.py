"""The dense products. Given a tail, the left operand is pulled back through it as its tiles load.

Both loops have constant trip counts: Triton pipelines only `for` loops, and the interpreter of
Triton 3.6 can't run one whose bound is a variable.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from svi_ext.kernels import _tiles
from svi_ext.kernels._activations import store_activated
from svi_ext.kernels._matrix import (
    Matrix,
    inside,
    load,
    locate,
    matrix,
    new_sums,
    optional_matrix,
    packed,
    store,
    store_vector,
    widen,
    zero_sums,
)
from svi_ext.kernels._partials import add_chunks
from svi_ext.kernels.launch import INTERPRETED, launch
from svi_ext.kernels.tails import Tail, describe, pull_back, through_norm
from torch import Tensor

# The interpreter would multiply bfloat16's bit patterns as integers.
_WIDEN_OPERANDS = tl.constexpr(INTERPRETED)
# Not None: Triton 3.6 can't compile `tail is None` for a tuple that holds a string.
_NO_TAIL = describe(None, None)


def _configure(first: int, second: int, dtype: torch.dtype) -> tuple[_tiles.Tile, dict[str, Any]]:
    """The result's tile for a layer between these widths, and both kernels' options."""
    # This setting also reflects the older `allow_tf32`, which raises once the two have been mixed.
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tile = _tiles.for_product(first, second, dtype, tf32)
    return tile.out, {
        "ROWS": tile.out.rows,
        "COLUMNS": tile.out.columns,
        "DEPTH": tile.depth,
        "PRECISION": "tf32" if tf32 else "ieee",
        "num_warps": _tiles.PRODUCT_WARPS,
        "num_stages": tile.stages,
    }


@triton.jit
def _load_left(
    left: Matrix, u: Matrix, tail: Tail, rows: tl.tensor, columns: tl.tensor, TRUE: tl.constexpr
) -> tl.tensor:
    """A tile of `left`'s true or skipped cotangent. Zero beyond the matrix."""
    g, m, standard = pull_back(left, u, tail, rows, columns)
    tile = through_norm(m if TRUE else g, standard, tail, columns, left.columns, TRUE)
    return tl.where(inside(left, rows, columns), tile, 0)


@triton.jit
def _add_product(
    total: tl.tensor, left: tl.tensor, right: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if _WIDEN_OPERANDS:
        left, right = widen(left), widen(right)
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit
def _product_kernel(
    left: Matrix,
    u: Matrix,
    tail: Tail,
    right: Matrix,
    bias: tl.tensor,
    out: Matrix,
    ACTIVATION: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, columns = locate(out.columns, COLUMNS)
    rows = block * ROWS + tl.arange(0, ROWS)
    total = zero_sums(out, ROWS, COLUMNS)
    for step in range(STEPS):
        inner = step * DEPTH + tl.arange(0, DEPTH)
        if u is None and tail.seed is None:  # straight from shared memory to the tensor cores
            tile = load(left, rows, inner)
        else:
            tile = _load_left(left, u, tail, rows, inner, True).to(right.data.dtype.element_ty)
        total = _add_product(total, tile, load(right, inner, columns), PRECISION)
    store_activated(out, rows, columns, total, bias, ACTIVATION)


def product(
    left: Tensor,
    right: Tensor,
    *,
    u: Tensor | None = None,
    tail: Tail = _NO_TAIL,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    """`phi(left right + bias)`. Given a tail, `left`'s true cotangent takes its place."""
    out = left.new_empty(left.shape[0], right.shape[1])
    tile, options = _configure(left.shape[1], right.shape[1], left.dtype)
    operands = matrix(left), optional_matrix(u), tail, matrix(right), packed(bias), matrix(out)
    steps = _tiles.ceil_div(left.shape[1], options["DEPTH"])
    launch(_product_kernel, tile.cover(*out.shape), out, *operands, activation, steps, **options)
    return out


@triton.jit
def _weight_grad_kernel(
    left: Matrix,
    u: Matrix,
    tail: Tail,
    x: Matrix,
    products: Matrix,  # [chunks * outputs, inputs]
    column_sums: tl.tensor,  # [chunks, outputs]
    TRUE: tl.constexpr,
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    # Chunks vary slowest, so that the programs that read the same rows run together.
    block, inputs = locate(x.columns, COLUMNS)
    blocks = (left.columns + ROWS - 1) // ROWS
    chunk, outputs = block // blocks, (block % blocks).to(tl.int32) * ROWS + tl.arange(0, ROWS)
    total, sums = zero_sums(x, ROWS, COLUMNS), zero_sums(x, DEPTH, ROWS)
    for step in range(STEPS):
        rows = (chunk * STEPS + step) * DEPTH + tl.arange(0, DEPTH)
        # Even without a tail, the operand must be computed and not merely loaded. Triton gives a
        # load that feeds both a sum and Hopper's asynchronous product one buffer too few, and
        # overwrites it while the product still reads it. The compile tests watch for that.
        tile = _load_left(left, u, tail, rows, outputs, TRUE)
        sums += tile
        transposed = tl.trans(tile.to(x.data.dtype.element_ty))
        total = _add_product(total, transposed, load(x, rows, inputs), PRECISION)
    targets = tl.where(outputs < left.columns, chunk * left.columns + outputs, products.rows)
    store(products, targets, inputs, total)
    if tl.min(inputs) == 0:
        store_vector(column_sums, chunk, outputs, left.columns, tl.sum(sums, 0))


def weight_grad(
    left: Tensor, x: Tensor, *, u: Tensor | None = None, tail: Tail = _NO_TAIL, true: bool = True
) -> tuple[Tensor, Tensor]:
    """`left^T x` and `left`'s column sums. Given a tail, a cotangent of `left` takes its place."""
    (rows, outputs), inputs = left.shape, x.shape[1]
    tile, options = _configure(outputs, inputs, left.dtype)
    out_tiles = tile.cover(outputs, inputs)
    steps = _tiles.product_chunk_steps(rows, out_tiles, options["DEPTH"])
    chunks = max(_tiles.ceil_div(rows, steps * options["DEPTH"]), 1)  # with no rows, zeros
    products, column_sums = new_sums(x, chunks * outputs, inputs), new_sums(x, chunks * outputs)
    operands = matrix(left), optional_matrix(u), tail, matrix(x), matrix(products), column_sums
    launch(_weight_grad_kernel, chunks * out_tiles, products, *operands, true, steps, **options)
    return add_chunks(products, chunks), add_chunks(column_sums, chunks)
