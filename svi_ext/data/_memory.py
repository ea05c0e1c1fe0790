"""Refuse a size before allocating it: the system would swap or kill the process instead."""

import contextlib
import math
import os
from pathlib import Path

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_fits(what: str, num_bytes: float) -> None:
    if num_bytes > (limit := memory_limit()):
        raise MemoryError(
            f"{what} would take about {num_bytes / 1e9:,.1f} GB of memory, "
            f"and this machine has {limit / 1e9:,.1f} GB"
        )


def memory_limit() -> float:
    """The machine's memory in bytes, or its container's if less. Infinite where unknown."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):  # The file says "max" for no limit.
            limits.append(int(Path(path).read_text()))
    return min(limits)
