"""Large CPU results, on huge pages that are used again once their tensor is gone.

The C allocator returns big blocks to the system, so each new [N, F] tensor would fault its pages
in afresh, which costs several times the pass that fills it.
"""

import math
import mmap
import sys
import threading
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SMALLEST = 1 << 20  # the C allocator itself recycles smaller blocks well
_SLACK = 1.1  # lets a few small blocks stay while a step is at its peak


def _advise(block: mmap.mmap, advice: str) -> None:
    with suppress(OSError, AttributeError):  # only advice, which some systems lack
        block.madvise(getattr(mmap, advice))


class _Pool:
    """Holds at most `_SLACK` times the most that was ever in use at once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Appended to without the lock, since a finaliser can interrupt the lock's holder.
        self._returned: deque[mmap.mmap] = deque()
        self._idle: list[mmap.mmap] = []  # the longest idle first
        self._used = self._peak = 0

    def lease(self, size: int) -> memoryview:
        """At least `size` bytes, which come back when the view is dropped."""
        size = -(-size // _HUGE_PAGE) * _HUGE_PAGE
        with self._lock:
            block = self._take(size)
        view = memoryview(block)
        weakref.finalize(view, self._give_back, block).atexit = False
        return view

    def _take(self, size: int) -> mmap.mmap:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._used -= len(self._idle[-1])
        block = next((block for block in reversed(self._idle) if len(block) == size), None)
        if block is not None:
            self._idle.remove(block)
        else:
            room = _SLACK * max(self._peak, self._used + size) - self._used - size
            while sum(map(len, self._idle)) > room:
                del self._idle[0]
            try:
                block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            except OSError as error:
                raise torch.OutOfMemoryError(f"can't allocate {size:,} bytes: {error}") from None
            _advise(block, "MADV_HUGEPAGE")
        self._used += size
        self._peak = max(self._peak, self._used)
        return block

    def _give_back(self, block: mmap.mmap) -> None:
        _advise(block, "MADV_FREE")  # the system may take idle pages whenever memory is short
        self._returned.append(block)


_pool = _Pool()


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """Like `torch.empty`, but a large result's storage can't be resized."""
    count = math.prod(shape)
    if count * dtype.itemsize < _SMALLEST or sys.platform != "linux":
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(_pool.lease(count * dtype.itemsize), dtype=dtype, count=count)
    return flat.view(shape).detach()  # autograd forbids changing a Function's view in place
