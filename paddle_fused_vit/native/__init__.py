"""The compiled core. The build puts its libraries and the Paddle glue's source in this folder."""

from pathlib import Path

from . import _native as core

FOLDER = Path(core.__file__).parent

__all__ = ["FOLDER", "core"]
