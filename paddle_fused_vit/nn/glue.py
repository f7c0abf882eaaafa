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
import stat
import subprocess
import sys
import threading
import uuid
import weakref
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


def cuda_flags(major: str) -> list[str]:
    """With PADDLE_WITH_CUDA, Paddle's headers include those of CUDA, cuDNN and the maths libraries.

    The toolkit lacks some of them, but the wheels that paddlepaddle-gpu depends on have them.
    """
    nvcc = shutil.which("nvcc")
    toolkits = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda")
    includes = (Path(toolkit, "include") for toolkit in toolkits if toolkit)
    include = next((folder for folder in includes if (folder / "cuda_runtime.h").exists()), None)
    if include is None:
        raise RuntimeError("The fused ops need CUDA's headers, but none were found. Point CUDA_HOME at the toolkit.")
    wheels = [folder for root in sys.path for folder in sorted(Path(root).glob("nvidia/*/include"))]
    folders = [include, include / "cccl", *wheels]
    return ["-DPADDLE_WITH_CUDA", f"-DFUSED_VIT_PADDLE_CUDA_MAJOR={major}", *(f"-I{folder}" for folder in folders)]


def _flags() -> list[str]:
    on_gpu = paddle.is_compiled_with_cuda() and native.core.cuda_version()
    return _FLAGS + (cuda_flags(paddle.version.cuda().partition(".")[0]) if on_gpu else [])


def library_path() -> Path:
    build = (
        paddle.__version__,
        paddle.version.commit,
        paddle.version.cuda(),
        native.core.cuda_version(),
        platform.machine(),
        _FLAGS,
    )
    key = hashlib.sha256(repr(build).encode())
    for source in sorted(_SOURCES.rglob("*.*")):  # includes the core's interface
        key.update(source.read_bytes())
    return cache_folder() / f"ops-paddle{paddle.__version__}-{key.hexdigest()[:16]}.so"


def compile_command(output: Path) -> list[str]:
    includes = [_SOURCES, _PADDLE / "include", _PADDLE / "include/third_party"]
    return [
        *compiler(),
        *_flags(),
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
            for left_by_a_killed_build in path.parent.glob(f"{path.stem}.*.tmp"):
                left_by_a_killed_build.unlink(missing_ok=True)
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


def _check_private(folder: Path) -> None:
    status = folder.stat()
    if status.st_uid not in (0, os.getuid()) or status.st_mode & stat.S_IWOTH:
        raise RuntimeError(
            f"Other users can write to {folder}, so no code is loaded from it. "
            "Point FUSED_VIT_CACHE at a folder of your own."
        )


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
        _check_private(path.parent)
        # Through ctypes first, where a missing symbol is an OSError. Paddle's loader would exit.
        library = ctypes.CDLL(str(path))
        library.fused_vit_forget.argtypes = library.fused_vit_unseal.argtypes = [ctypes.c_void_p]
        library.fused_vit_pin.argtypes = [ctypes.c_void_p, ctypes.c_char_p]
        paddle.base.core.load_op_meta_info_and_register_op(str(path))
        _library = library


def forget(address: int) -> None:
    """Drops whatever was packed from the weight at this address."""
    if _library is not None:
        _library.fused_vit_forget(address)


def unseal(address: int) -> None:
    assert _library is not None
    _library.fused_vit_unseal(address)


def set_in_predictor(inside: bool) -> None:
    assert _library is not None
    _library.fused_vit_set_in_predictor(inside)


def run_on_list(op: str, tensors: list[paddle.Tensor]) -> list[int]:
    """fused_vit_seal or fused_vit_checksums, in eager mode."""
    load()
    with paddle.no_grad():
        return list(paddle._C_ops._run_custom_op(op, tensors)[0].tolist())


class Pin:
    """Keeps what was packed from the weight at this address, as long as this lives. `name` runs it."""

    def __init__(self, address: int) -> None:
        assert _library is not None
        self.name = f"pinned={uuid.uuid4().hex}"
        _library.fused_vit_pin(address, self.name.encode())
        weakref.finalize(self, _library.fused_vit_unpin, self.name.encode()).atexit = False
