import importlib.util
import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

SOURCES = Path(__file__).resolve().parents[2] / "csrc"


@pytest.fixture(scope="session")
def nvcc():
    """Runs the nvcc that `setup.py` would find, in csrc/, and returns what it prints."""
    command = shlex.split(os.environ.get("CUDACXX", "")) or ["nvcc"]
    wanted = os.environ.get("SVI_EXT_CUDA")
    if wanted == "0":
        pytest.skip("SVI_EXT_CUDA=0 turns the CUDA kernels off")
    if not shutil.which(command[0]):
        # A CI machine that lost its nvcc would otherwise stay green without compiling anything.
        if wanted == "1" or os.environ.get("CI"):
            pytest.fail("needs nvcc on PATH or in CUDACXX; SVI_EXT_CUDA=0 skips these tests")
        pytest.skip("needs nvcc")

    def nvcc(*arguments):
        done = subprocess.run(
            [*command, "-std=c++17", "-I.", *arguments], cwd=SOURCES, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return nvcc


@pytest.fixture
def cuda_backend(nvcc):
    """A new instance. Where there is an nvcc, a module that was not built is a failure."""
    from svi_ext._backends.cuda import CudaBackend

    return CudaBackend()


@pytest.fixture(scope="session")
def build_simulator(nvcc, tmp_path_factory):
    """Builds simulator.cpp with the given sanitizers. nvcc hands C++ files to the host compiler."""
    import pybind11

    folder = tmp_path_factory.mktemp("simulator")
    includes = (f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include")))
    nvcc("-c", "-Xcompiler=-fPIC", *includes, "cuda/bindings.cpp", "-o", folder / "bindings.o")

    def build(*sanitizers):
        module = folder / f"{'-'.join(('simulator', *sanitizers))}.so"
        flags = [f"-fsanitize={name}" for name in sanitizers]
        flags += ["-fno-sanitize-recover=all", "-fno-strict-aliasing", "-fPIC", "-O1"]
        inputs = Path(__file__).with_name("simulator.cpp"), folder / "bindings.o"
        nvcc("-shared", "--cudart=none", f"-Xcompiler={','.join(flags)}", *inputs, "-o", module)
        return module

    return build


@pytest.fixture(scope="session")
def simulator(request):
    """`svi_ext._cuda` for host memory. test_sanitizers.py names a build of its own."""
    path = os.environ.get("SVI_EXT_TEST_SIMULATOR")
    spec = importlib.util.spec_from_file_location(
        "simulated._cuda", path or request.getfixturevalue("build_simulator")()
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
