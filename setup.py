"""Builds the native core with CMake and Ninja. The metadata is in pyproject.toml."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self) -> None:
        package = Path(self.get_ext_fullpath(self.extensions[0].name)).resolve().parent
        configure = [
            "-GNinja",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        source = str(Path(__file__).resolve().parent)
        # --fresh: a cache from an earlier build names tools in a build environment that is gone.
        subprocess.run(["cmake", "--fresh", "-S", source, "-B", self.build_temp, *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)
        subprocess.run(["cmake", "--install", self.build_temp, "--prefix", package], check=True)


setup(
    ext_modules=[Extension("paddle_fused_vit.native._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
