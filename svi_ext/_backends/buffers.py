"""Large CPU results, on huge pages that are used again once their tensor is gone.

The C allocator returns big blocks to the system, so each new [N, F] tensor would fault its pages
in afresh, which costs several times the pass that fills it.
"""

import math
import mmap
import os
import sys
import threading
import time
import weakref
from collections import deque
from contextlib import suppress

import torch
from torch import Tensor

_HUGE_PAGE = 2 << 20
_SMALLEST = 1 << 20  # the C allocator itself recycles smaller blocks well
_SLACK = 1.1  # lets a few small blocks stay while a step is at its peak
# Idle blocks go back to the system after this long without a lease. MADV_FREE would need no timer,
# but a system that reclaims eagerly then splits the huge pages of a running job for good.
_QUIET_SECONDS = 30.0


class _Pool:
    """Holds at most `_SLACK` times the most that was ever in use at once."""

    def __init__(self) -> None:
        self.forget_threads()
        # Appended to without the lock, since a finaliser can interrupt the lock's holder.
        self._returned: deque[mmap.mmap] = deque()
        self._idle: list[mmap.mmap] = []  # the longest idle first
        self._used = self._peak = self._leases = 0

    def forget_threads(self) -> None:
        """A forked child has neither the watcher nor a thread that held the lock."""
        self._lock = threading.Lock()
        self._is_watched = False

    def lease(self, size: int) -> memoryview:
        """At least `size` bytes, which come back when the view is dropped."""
        size = -(-size // _HUGE_PAGE) * _HUGE_PAGE
        with self._lock:
            block = self._take(size)
            self._leases += 1
            was_watched, self._is_watched = self._is_watched, True
        if not was_watched:
            with suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=self._watch, name="svi_ext buffers", daemon=True).start()
        view = memoryview(block)
        weakref.finalize(view, self._returned.append, block).atexit = False
        return view

    def _watch(self) -> None:
        while True:
            leases = self._leases
            time.sleep(_QUIET_SECONDS)
            with self._lock:
                if self._leases == leases:
                    self._collect()
                    self._idle.clear()
                    self._peak = self._used
                    if self._used == 0:
                        self._is_watched = False
                        return

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._used -= len(self._idle[-1])

    def _take(self, size: int) -> mmap.mmap:
        self._collect()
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
            with suppress(OSError, AttributeError):  # only advice, which some systems lack
                block.madvise(mmap.MADV_HUGEPAGE)
        self._used += size
        self._peak = max(self._peak, self._used)
        return block


_pool = _Pool()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_pool.forget_threads)


def empty(dtype: torch.dtype, *shape: int) -> Tensor:
    """Like `torch.empty`, but a large result's storage can't be resized."""
    count = math.prod(shape)
    if count * dtype.itemsize < _SMALLEST or sys.platform != "linux":
        return torch.empty(shape, dtype=dtype, device="cpu")
    flat = torch.frombuffer(_pool.lease(count * dtype.itemsize), dtype=dtype, count=count)
    return flat.view(shape).detach()  # autograd forbids changing a Function's view in place
