"""When `setup.py` builds the CUDA module. tests/test_install.py does the real installs."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")

# A CPU build that takes no time.
CPU_PROJECT = f"""
cmake_minimum_required(VERSION 3.18)
project(stub NONE)
file(WRITE ${{CMAKE_LIBRARY_OUTPUT_DIRECTORY}}/_C{SUFFIX} "")
"""


@pytest.fixture
def build(tmp_path):
    """Builds in place, over an old CUDA module, with an nvcc that always fails by default."""
    shutil.copy(ROOT / "setup.py", tmp_path)
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    (tmp_path / "CMakeLists.txt").write_text(CPU_PROJECT)
    for package in ("svi_ext", "kernels"):
        (tmp_path / package).mkdir()
    (tmp_path / f"svi_ext/_cuda{SUFFIX}").touch()

    def build(**environment):
        done = subprocess.run(
            [sys.executable, "setup.py", "build_ext", "--inplace"],
            cwd=tmp_path,
            env={**os.environ, "CUDACXX": "false", "SVI_EXT_CUDA": "", **environment},
            capture_output=True,
            text=True,
        )
        modules = [path.name.removesuffix(SUFFIX) for path in (tmp_path / "svi_ext").iterdir()]
        return done.returncode, modules, done.stdout + done.stderr

    return build


def test_an_nvcc_that_fails_is_reported_and_the_rest_is_built(build):
    status, modules, output = build()
    assert (status, modules) == (0, ["_C"]), output
    assert "the CUDA kernels did not build" in output


@pytest.mark.parametrize("environment", [{"SVI_EXT_CUDA": "0"}, {"CUDACXX": "absent"}], ids=str)
def test_it_is_not_tried_if_turned_off_or_without_nvcc(build, environment):
    status, modules, output = build(**environment)
    assert (status, modules) == (0, ["_C"]), output
    assert "CUDA" not in output


@pytest.mark.parametrize(("value", "cause"), [("1", "CMake Error"), ("yes", "must be 0")])
def test_a_required_build_that_fails_and_an_unknown_setting_are_errors(build, value, cause):
    status, _, output = build(SVI_EXT_CUDA=value)
    assert status != 0
    assert cause in output
