"""The primitives on the compiled CPU kernels, with torch's BLAS for the dense products."""

import os
from typing import Any

import torch
from torch import Tensor

import svi_ext._C as _C
from svi_ext._activations import ACTIVATIONS
from svi_ext._backends.primitives import Backend, Csr, Tail, dropout_constants, sum_dtype
from svi_ext._checks import FLOAT_DTYPES, check_choice

_HUGE_BYTES = 4 << 20  # a smaller buffer may hold no whole huge page
_WIDENED_ELEMENTS = 1 << 20  # half-precision operands reach BLAS in float32 blocks of this size


def _new(dtype: torch.dtype, *shape: int) -> Tensor:
    out = torch.empty(shape, dtype=dtype, device="cpu")
    if out.nbytes >= _HUGE_BYTES:
        _C.advise_huge_pages(out.data_ptr(), out.nbytes)
    return out


class _Pointers:
    """Lowers tensors for one kernel call, and keeps any copies alive until it is dropped."""

    def __init__(self) -> None:
        self._alive: list[Tensor] = []

    def array(self, tensor: Tensor | None) -> int:
        if tensor is None:
            return 0
        self._alive.append(tensor.contiguous())
        return self._alive[-1].data_ptr()

    def matrix(self, tensor: Tensor | None) -> tuple[int, int, int, int]:
        if tensor is None:
            return 0, 0, 0, 0
        rows, columns = tensor.shape
        if tensor.stride(1) != 1 and columns > 1:
            # A gradient of stride 0, as from sum(), needs one row copied.
            distinct = tensor[:1] if tensor.stride(0) == 0 else tensor
            tensor = _new(tensor.dtype, *distinct.shape).copy_(distinct).expand(rows, columns)
            self._alive.append(tensor)
        return tensor.data_ptr(), rows, columns, tensor.stride(0)

    def csr(self, matrix: Csr) -> tuple[int, int, int, int]:
        offsets, columns, values = map(self.array, matrix[:3])
        return matrix.offsets.shape[0] - 1, offsets, columns, values

    def tail(self, tail: Tail) -> tuple[int, int, int, int, int, float]:
        norm, seed, row_ids = map(self.array, (tail.norm, tail.seed, tail.row_ids))
        code = ACTIVATIONS[tail.activation].code
        return code, norm, seed, row_ids, *dropout_constants(tail.dropout)


def _row_blocks(*tensors: Tensor) -> Any:
    rows = max(_WIDENED_ELEMENTS // max(tensor.shape[1] for tensor in tensors), 256)
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class CppBackend(Backend):
    """Every kernel gets `torch.get_num_threads()`, which OpenMP ignores in a new Python thread."""

    def __init__(self, instruction_set: str | None = None) -> None:
        available = _C.cpu_kernels()
        chosen = instruction_set or os.environ.get("SVI_EXT_ISA") or next(iter(available))
        check_choice("on this processor SVI_EXT_ISA", chosen, available)
        self.instruction_set = chosen
        self._kernels = dict(zip(FLOAT_DTYPES, available[chosen], strict=True))

    def __str__(self) -> str:
        return f"{self.instruction_set}, {'OpenMP' if _C.threaded else 'one thread (no OpenMP)'}"

    def aggregate(
        self,
        x: Tensor,
        batches: int,
        bias: Tensor | None,
        activation: str | None,
        matrix: Csr,
        into: Tensor | None = None,
    ) -> Tensor:
        rows = batches * (matrix.offsets.shape[0] - 1)
        out, to = _new(x.dtype, rows, x.shape[1]) if into is None else into, _Pointers()
        self._kernels[x.dtype].aggregate(
            to.csr(matrix),
            to.matrix(x),
            batches,
            to.array(bias),
            ACTIVATIONS[activation].code,
            into is not None,
            to.matrix(out),
            torch.get_num_threads(),
        )
        return out

    def entry_dots(self, left: Tensor, right: Tensor, batches: int, matrix: Csr) -> Tensor:
        out, to = _new(sum_dtype(left.dtype), matrix.columns.shape[0]), _Pointers()
        operands = to.csr(matrix), to.matrix(left), to.matrix(right)
        self._kernels[left.dtype].entry_dots(
            *operands, batches, out.data_ptr(), torch.get_num_threads()
        )
        return out

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
    ) -> Tensor:
        out, wide = _new(x.dtype, x.shape[0], weight.shape[0]), sum_dtype(x.dtype)
        right = weight.T.to(wide)
        for block, target in [(x, out)] if wide == x.dtype else _row_blocks(x, out):
            z = target if wide == x.dtype else _new(wide, *target.shape)
            # With `out`, autocast leaves these products alone.
            if bias is None:
                torch.mm(block.to(wide), right, out=z)
            else:
                torch.addmm(bias, block.to(wide), right, out=z)
            if activation is not None:
                self._activate_into(z, Tail(activation), z)
            if z is not target:
                target.copy_(z)
        return out

    def weight_grad(self, cotangent: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        wide = sum_dtype(x.dtype)
        out = _new(wide, cotangent.shape[1], x.shape[1]).zero_()
        for left, right in [(cotangent, x)] if wide == x.dtype else _row_blocks(cotangent, x):
            out.addmm_(left.to(wide).T, right.to(wide))
        return out, self.cotangent_sums(cotangent, None, Tail())[0].clone()

    def moments(self, u: Tensor) -> Tensor:
        out, to = _new(sum_dtype(u.dtype), 2, u.shape[1]), _Pointers()
        self._kernels[u.dtype].moments(to.matrix(u), out.data_ptr(), torch.get_num_threads())
        return out

    def activate(self, u: Tensor, tail: Tail) -> Tensor:
        return self._activate_into(u, tail, _new(u.dtype, *u.shape))

    def _activate_into(self, u: Tensor, tail: Tail, out: Tensor) -> Tensor:
        to = _Pointers()
        self._kernels[u.dtype].activate(
            to.matrix(u), to.tail(tail), to.matrix(out), torch.get_num_threads()
        )
        return out

    def cotangent_sums(self, grad: Tensor, u: Tensor | None, tail: Tail) -> Tensor:
        out, to = _new(sum_dtype(grad.dtype), 4, grad.shape[1]), _Pointers()
        self._kernels[grad.dtype].cotangent_sums(
            to.matrix(grad), to.matrix(u), to.tail(tail), out.data_ptr(), torch.get_num_threads()
        )
        return out

    def cotangents(
        self,
        grad: Tensor,
        u: Tensor | None,
        means: Tensor | None,
        skipped: bool,
        true: bool,
        tail: Tail,
    ) -> Tensor:
        rows, width = grad.shape
        out, to = _new(grad.dtype, rows, (skipped + true) * width), _Pointers()
        self._kernels[grad.dtype].cotangents(
            to.matrix(grad),
            to.matrix(u),
            to.tail(tail),
            to.array(means),
            to.matrix(out[:, :width] if skipped else None),
            to.matrix(out[:, -width:] if true else None),
            torch.get_num_threads(),
        )
        return out
