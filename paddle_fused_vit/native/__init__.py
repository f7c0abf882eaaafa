"""The compiled core. The build puts its libraries and the Paddle glue's source in this folder."""

from importlib.util import find_spec
from pathlib import Path

if find_spec(f"{__name__}._native") is None:
    raise ModuleNotFoundError(
        "paddle_fused_vit was installed without its kernels, which need Linux and a C++ compiler. "
        "Install g++ and then the package again, or export the model to ONNX and run that file.",
        name=__name__,
    )

from . import _native as core

FOLDER = Path(core.__file__).parent

__all__ = ["FOLDER", "core"]
