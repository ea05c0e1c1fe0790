"""Headerless, comma-separated numbers, gzipped or not."""

import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from svi_ext.data._text import read_lines

_BLANK = ", \t\n"  # Spreadsheets save an empty row as commas.


def read_numbers(path: Path, dtype: DTypeLike, *, columns: int | None = None) -> Tensor:
    """Read a table ``[rows, columns]``. Without ``columns``, the first row sets the width."""
    try:
        table = _parse(_lines(path), dtype)
    except UnicodeError as error:
        raise ValueError(f"{path}: the text is truncated or corrupt ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {_find_fault(path, dtype) or error}") from None
    if columns is None:
        return table
    if len(table) and table.shape[1] != columns:
        raise ValueError(f"{path}: rows have {table.shape[1]} values, expected {columns}")
    return table.reshape(-1, columns)


def _lines(path: Path) -> Iterator[str]:
    # Latin-1 takes any byte, so that a stray one is reported with its line.
    return read_lines(path, bytes_per_char=1, bytes_per_cell=8, fallback="latin-1")


def _parse(lines: Iterable[str], dtype: DTypeLike) -> Tensor:
    filled = (line for line in lines if line.strip(_BLANK))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # An empty table is the caller's to judge.
        warnings.simplefilter("error", DeprecationWarning)  # Older NumPy reads "1.5" as 1.
        table = np.loadtxt(filled, dtype, comments=None, delimiter=",", quotechar='"', ndmin=2)
    return torch.from_numpy(table)


def _find_fault(path: Path, dtype: DTypeLike) -> str | None:
    """Read again to name the first bad line: NumPy's row numbers are not line numbers."""
    whole = np.issubdtype(dtype, np.integer)
    convert = np.int64 if whole else float
    width = None
    for number, line in enumerate(_lines(path), start=1):
        if not line.strip(_BLANK):
            continue
        cells = line.split(",")
        for cell in cells:
            try:
                convert(cell.strip().strip('"'))
            except (ValueError, OverflowError):
                return (
                    f"line {number} holds {cell.strip()[:40]!r}; expected only "
                    f"{'whole ' if whole else ''}numbers, separated by commas, with no header"
                )
        width = width or len(cells)
        if len(cells) != width:
            return f"line {number} has {len(cells)} values, earlier lines have {width}"
    return None
