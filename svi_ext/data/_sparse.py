"""Compressed sparse rows as SciPy stores them, checked and unpacked without SciPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from svi_ext.data._memory import check_fits


def csr_rows(
    values: NDArray[Any], columns: NDArray[Any], row_starts: NDArray[Any], shape: Any
) -> NDArray[np.int64]:
    """The row of each stored entry."""
    height, width = map(int, shape)
    counts: NDArray[Any] = np.diff(row_starts.astype(np.int64))
    if not (
        columns.dtype.kind in "iu"
        and row_starts.shape == (height + 1,)
        and values.shape == columns.shape == (row_starts[-1],)
        and row_starts[0] == 0
        and (counts >= 0).all()
    ):
        raise ValueError(f"its data, indices and indptr do not form a CSR matrix of {height} rows")
    if ((columns < 0) | (columns >= width)).any():
        raise ValueError(f"it has a column index outside 0..{width - 1}")
    return np.repeat(np.arange(height), counts)


def csr_to_dense(
    values: NDArray[Any], columns: NDArray[Any], row_starts: NDArray[Any], shape: Any
) -> NDArray[np.float32]:
    height, width = map(int, shape)
    check_fits(f"{height:,} x {width:,} dense values", 4 * height * width)
    rows = csr_rows(values, columns, row_starts, shape)
    dense = np.zeros((height, width), np.float32)
    np.add.at(dense, (rows, columns), values)
    return dense
