"""Builds the extension with CMake and ninja. The metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


def has_compiler() -> bool:
    named = shlex.split(os.environ.get("CXX", ""))[:1]
    return any(shutil.which(name) for name in named or ("c++", "g++", "clang++"))


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        # The environment may hold cmake and ninja without being activated.
        path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
        # A cache from another environment would name tools that are gone.
        Path(self.build_temp, "CMakeCache.txt").unlink(missing_ok=True)
        configure = [
            *("-S", str(ROOT), "-B", self.build_temp, "-G", "Ninja"),
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        for arguments in (configure, ["--build", self.build_temp]):
            subprocess.run(["cmake", *arguments], check=True, env={**os.environ, "PATH": path})


# Without a compiler the package installs and runs on `reference`, and says so at first use. With
# one, a failed build is an error. The kernels use GCC's vector types, which MSVC lacks.
compiles = has_compiler() and sys.platform != "win32"
setup(
    license="MIT",
    packages=[*find_packages(include=["svi_ext", "svi_ext.*"]), "svi_ext.kernels"],
    # `kernels` is another project's import name.
    package_dir={"svi_ext": "svi_ext", "svi_ext.kernels": "kernels"},
    package_data={"svi_ext": ["py.typed", "*.pyi"]},
    ext_modules=[Extension("svi_ext._C", sources=[])] if compiles else [],
    cmdclass={"build_ext": CMakeBuild},
)
