"""Planetoid's pickles, read without running code from them.

Every NumPy or SciPy name that a file may mention resolves to an inert record of its state.
Arrays are then rebuilt from the recorded bytes, so SciPy is not needed either.
"""

import collections
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from svi_ext.data._sparse import csr_to_dense

T = TypeVar("T")


class _Record:
    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _CsrRecord(_Record):
    pass


# Each name as Python 2 wrote it, then as it is in a file that was saved again since.
_ALLOWED = {
    "numpy.dtype": _Record,
    "numpy.ndarray": _Record,
    "numpy.core.multiarray._reconstruct": _Record,
    "numpy._core.multiarray._reconstruct": _Record,
    "scipy.sparse.csr.csr_matrix": _CsrRecord,
    "scipy.sparse._csr.csr_matrix": _CsrRecord,
    "collections.defaultdict": collections.defaultdict,
    "__builtin__.list": list,
    "builtins.list": list,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _ALLOWED:
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not allowed")
        return _ALLOWED[f"{module}.{name}"]


def read_matrix(path: Path) -> Tensor:
    """A pickled NumPy or CSR matrix, as dense float32."""
    return _read(path, _to_matrix, "matrix")


def read_adjacency(path: Path) -> tuple[Tensor, int]:
    """A pickled ``{node: neighbours}``, as edges ``[2, E]`` and the number of nodes listed."""
    return _read(path, _to_edges, "adjacency list")


def _read(path: Path, convert: Callable[[Any], T], what: str) -> T:
    with path.open("rb") as file:
        try:
            return convert(_Unpickler(file, encoding="latin1").load())
        except MemoryError as error:
            raise MemoryError(f"{path}: {error}") from None
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise ValueError(f"{path}: not a whole Planetoid {what} ({error})") from None


def _to_matrix(record: Any) -> Tensor:
    matrix = _to_dense(record.state) if isinstance(record, _CsrRecord) else _to_array(record)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"its shape is {list(matrix.shape)}")
    return torch.from_numpy(matrix.astype(np.float32, order="C"))


def _to_array(record: Any) -> NDArray[Any]:
    if not isinstance(record, _Record):
        raise ValueError(f"it holds a {type(record).__name__}")
    _, shape, dtype_record, fortran_order, payload = record.state
    dtype = np.dtype(dtype_record.args[0]).newbyteorder(dtype_record.state[1])
    if dtype.kind not in "biuf":
        raise ValueError(f"its values are of type {dtype}")
    # Python 2's byte strings arrive as text.
    raw = payload.encode("latin1") if isinstance(payload, str) else payload
    return np.frombuffer(raw, dtype).reshape(shape, order="F" if fortran_order else "C")


def _to_dense(csr: dict[str, Any]) -> NDArray[np.float32]:
    values, columns, row_starts = (_to_array(csr[key]) for key in ("data", "indices", "indptr"))
    return csr_to_dense(values, columns, row_starts, csr["_shape"])


def _to_edges(neighbours: Any) -> tuple[Tensor, int]:
    pairs = [(node, other) for node, others in neighbours.items() for other in others]
    if not all(type(node) is int for pair in pairs for node in pair):
        raise ValueError("its node ids are not all integers")
    return torch.tensor(pairs, dtype=torch.int64).reshape(-1, 2).T, len(neighbours)
