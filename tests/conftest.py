import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_root():
    """The folder of real data sets."""
    root = os.environ.get("SVI_EXT_DATA")
    if not root or not Path(root).is_dir():
        pytest.skip("needs real data: set SVI_EXT_DATA to its folder")
    return Path(root).resolve()
