"""Settings and facts of this process."""

import platform
from importlib.metadata import distributions
from typing import Any

from .native import core


def set_num_threads(threads: int) -> None:
    """Threads for the CPU kernels. The default is the cores that this process may use."""
    core.set_num_threads(threads)


def installed_version(*names: str) -> str | None:
    """The version of whichever of these rival distributions is installed, without importing it."""
    return next((found.version for name in names for found in distributions(name=name)), None)


def info() -> dict[str, Any]:
    precision, kernel = core.choices("auto")[0]
    cuda = core.cuda_version()
    return {
        "version": installed_version("paddle_fused_vit"),
        "python": platform.python_version(),
        "paddle": installed_version("paddlepaddle", "paddlepaddle-gpu"),
        "isa": core.isa(),
        "auto": precision,
        "kernel": kernel,
        "threads": core.num_threads(),
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else False,
        "no_cuda_because": core.cuda_absence() or None,
    }
