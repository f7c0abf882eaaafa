"""Builds the native core with CMake and Ninja. The metadata is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self) -> None:
        import pybind11

        package = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
        source = Path(__file__).resolve().parent
        # --fresh: a cache from an earlier build names tools in a build environment that is gone.
        subprocess.run(["cmake", "--fresh", "-GNinja", "-S", source, "-B", self.build_temp, *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)
        subprocess.run(["cmake", "--install", self.build_temp, "--prefix", package], check=True)


# Without the kernels, the package still exports, inspects and runs ONNX files.
can_build = sys.platform == "linux" and shutil.which(shlex.split(os.environ.get("CXX") or "c++")[0]) is not None
if not can_build and os.environ.get("FUSED_VIT_CUDA") == "1":
    sys.exit("FUSED_VIT_CUDA is 1, but the kernels need Linux and a C++ compiler.")

setup(
    ext_modules=[Extension("paddle_fused_vit.native._native", sources=[])] if can_build else [],
    cmdclass={"build_ext": CMakeBuild},
)
