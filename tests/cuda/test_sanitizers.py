import os
import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_simulated_tests_pass_under_the_sanitizers(build_simulator):
    """They catch what only a GPU would mind: a misaligned pack, or a read that no sum uses."""
    module = build_simulator("address", "undefined")
    # AddressSanitizer must load first, and sees torch's allocations too. It needs libstdc++ there.
    linked = subprocess.run(["ldd", module], capture_output=True, text=True, check=True).stdout
    preloaded = [re.search(rf"=> (\S*/{name}\S*)", linked)[1] for name in ("libasan", "libstdc")]
    tests = Path(__file__).with_name("test_aggregate.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qs", "-pno:cacheprovider", tests, "-k", "simulated"],
        env={
            **os.environ,
            "SVI_EXT_TEST_SIMULATOR": str(module),
            "LD_PRELOAD": " ".join(preloaded),
            "ASAN_OPTIONS": "detect_leaks=0",
            "CUDA_VISIBLE_DEVICES": "",
        },
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout
