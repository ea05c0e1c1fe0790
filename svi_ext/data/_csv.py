"""Headerless, comma-separated numbers, gzipped or not."""

import codecs
import gzip
import io
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

_GZIP_MAGIC = b"\x1f\x8b"
_BLANK = ", \t\n"  # Spreadsheets save an empty row as commas.


def read_numbers(path: Path, dtype: DTypeLike, *, columns: int | None = None) -> Tensor:
    """Read a table ``[rows, columns]``. Without ``columns``, the first row sets the width."""
    try:
        try:
            with _open_text(path) as lines:
                table = _parse(lines, dtype)
        except ValueError as error:
            raise ValueError(f"{path}: {_find_fault(path, dtype) or error}") from None
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path}: the gzip file is truncated or corrupt ({error})") from None
    if columns is None:
        return table
    if len(table) and table.shape[1] != columns:
        raise ValueError(f"{path}: rows have {table.shape[1]} values, expected {columns}")
    return table.reshape(-1, columns)


def _open_text(path: Path) -> io.TextIOWrapper:
    # The content decides, not the suffix: browsers unpack a download and keep its name.
    with path.open("rb") as file:
        gzipped = file.read(2) == _GZIP_MAGIC
    stream = gzip.open(path) if gzipped else path.open("rb")  # noqa: SIM115 (closed by the wrapper)
    is_utf16 = stream.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(stream, "utf-16" if is_utf16 else "utf-8-sig", errors="replace")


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
    with _open_text(path) as lines:
        for number, line in enumerate(lines, start=1):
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
