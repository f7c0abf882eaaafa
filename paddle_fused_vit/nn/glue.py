"""Compiles the custom ops against the installed Paddle, once, and registers them.

Paddle's C++ ABI changes between minor versions, and a mismatch kills the process, so the ops can't
be built when the package is installed.
"""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import threading
from pathlib import Path

import paddle
from filelock import FileLock
from platformdirs import user_cache_path

from .. import native

_PADDLE = Path(paddle.__file__).parent
_SOURCES = native.FOLDER / "glue"
_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-shared", "-w", "-DPADDLE_NO_PYTHON"]

_lock = threading.Lock()
_library: ctypes.CDLL | None = None


def cache_folder() -> Path:
    return Path(os.environ.get("FUSED_VIT_CACHE") or user_cache_path("paddle_fused_vit"))


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def library_path() -> Path:
    build = (paddle.__version__, paddle.version.commit, paddle.is_compiled_with_cuda(), platform.machine(), _FLAGS)
    key = hashlib.sha256(repr(build).encode())
    for source in sorted(_SOURCES.rglob("*.*")):  # includes the core's interface
        key.update(source.read_bytes())
    return cache_folder() / f"ops-paddle{paddle.__version__}-{key.hexdigest()[:16]}.so"


def compile_command(output: Path) -> list[str]:
    includes = [_SOURCES, _PADDLE / "include", _PADDLE / "include/third_party"]
    return [
        *compiler(),
        *_FLAGS,
        *(f"-I{folder}" for folder in includes),
        str(_SOURCES / "ops.cc"),
        f"-o{output}",
        f"-L{_PADDLE / 'base'}",
        f"-L{native.FOLDER}",
        "-Wl,--no-as-needed,-z,now",
        "-l:libpaddle.so",
        "-lfused_vit_core",
    ]


def _build(path: Path) -> None:
    if shutil.which(compiler()[0]) is None:
        raise RuntimeError(
            f"The fused ops are compiled on first use, but there is no {compiler()[0]}. "
            "Install g++, or point CXX at a C++17 compiler."
        )
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if path.exists():
                return
            unfinished = path.with_suffix(f".{os.getpid()}.tmp")
            result = subprocess.run(compile_command(unfinished), capture_output=True, text=True, errors="replace")
            if result.returncode:
                raise RuntimeError(
                    f"The fused ops did not compile against Paddle {paddle.__version__}:\n{result.stderr[-4000:]}"
                )
            unfinished.replace(path)
    except OSError as error:
        raise RuntimeError(
            f"Can't build the fused ops in {path.parent}: {error.strerror}. "
            "Point FUSED_VIT_CACHE at a folder that you can write to."
        ) from error


def load() -> None:
    global _library
    with _lock:
        if _library is not None:
            return
        if paddle.version.major in ("1", "2"):
            raise RuntimeError(f"The fused ops need Paddle 3.0 or newer, but this is {paddle.__version__}.")
        path = library_path()
        if not path.exists():
            _build(path)
        # Through ctypes first, where a missing symbol is an OSError. Paddle's loader would exit.
        library = ctypes.CDLL(str(path))
        library.fused_vit_forget.argtypes = [ctypes.c_size_t]
        library.fused_vit_forget.restype = None
        paddle.base.core.load_op_meta_info_and_register_op(str(path))
        _library = library


def forget(address: int) -> None:
    """Drops whatever was packed from the weight at this address."""
    if _library is not None:
        _library.fused_vit_forget(address)
