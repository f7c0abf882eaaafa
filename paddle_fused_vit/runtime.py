"""Settings and facts of this process."""

import ctypes
import platform
from importlib.metadata import distributions
from typing import Any


def set_num_threads(threads: int) -> None:
    """Threads for the CPU kernels. The default is the cores that this process may use."""
    from .native import core

    core.set_num_threads(threads)


def release_free_memory() -> None:
    """glibc keeps what was freed between blocks that still live, which after loading a model is much."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def installed_version(*names: str) -> str | None:
    """The version of whichever of these rival distributions is installed, without importing it."""
    return next((found.version for name in names for found in distributions(name=name)), None)


def info() -> dict[str, Any]:
    """In an install without the kernels, `isa` and what follows from it are None."""
    facts: dict[str, Any] = {
        "version": installed_version("paddle_fused_vit"),
        "python": platform.python_version(),
        "paddle": installed_version("paddlepaddle", "paddlepaddle-gpu"),
    }
    try:
        from .native import core
    except ModuleNotFoundError as error:
        return (
            facts | dict.fromkeys(("isa", "auto", "kernel", "threads")) | {"cuda": False, "no_cuda_because": str(error)}
        )
    (precision, kernel), cuda = core.choose("auto"), core.cuda_version()
    return facts | {
        "isa": core.isa(),
        "auto": precision,
        "kernel": kernel,
        "threads": core.num_threads(),
        "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else False,
        "no_cuda_because": core.cuda_absence() or None,
    }
