"""The one place where a kernel is started."""

from typing import Any

import torch
import triton
from torch import Tensor

# Triton reads TRITON_INTERPRET as it decorates a kernel, so the value at import is the true one.
INTERPRETED = bool(triton.knobs.runtime.interpret)


def launch(kernel: Any, programs: int, out: Tensor, *arguments: Any, **options: Any) -> None:
    """Runs `kernel` on the current stream of `out`'s device, which need not be the current one.

    Grids have one axis, since only the first may exceed 65,535 programs.
    """
    if programs > 0:
        with torch.cuda.device_of(out):
            # Triton 3.9 warns if this is left to its default, which differs between releases.
            kernel[(programs,)](*arguments, enable_fp_fusion=True, **options)
