"""Memory in bytes. On the CPU it comes from Linux, which also sees what kernels allocate."""

import re
from pathlib import Path

import pytest
import torch

needs_linux = pytest.mark.skipif(not Path("/proc/meminfo").exists(), reason="reads Linux's /proc")


def _read(path, field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", Path(path).read_text())[1])


def available(device):
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = _read("/proc/meminfo", "MemAvailable")
    container_limit = Path("/sys/fs/cgroup/memory.max")
    limit = container_limit.read_text().strip() if container_limit.exists() else "max"
    return free if limit == "max" else min(free, int(limit) - _read("/proc/self/status", "VmRSS"))


def peak_growth(run, device):
    """How far the process's peak lies above its use before `run`. Use it in a fresh process."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    before = _read("/proc/self/status", "VmRSS")
    run()
    return _read("/proc/self/status", "VmHWM") - before
