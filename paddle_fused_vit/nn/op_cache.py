"""Compiles the custom ops against the installed Paddle, once, and keeps the library.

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
from pathlib import Path

import paddle
from filelock import FileLock
from platformdirs import user_cache_path

from .. import native
from ..files import UNFINISHED, replacing
from ..notice import notify

_PADDLE = Path(paddle.__file__).parent
_SOURCES = native.FOLDER / "glue"
# Not -O0: Paddle's GPU headers would then leave references to the CUDA runtime, which is not linked.
_FLAGS = ["-std=c++17", "-O1", "-fPIC", "-shared", "-w", "-DPADDLE_NO_PYTHON"]
_PREFIX, _SHARED_MODE = "ops", 0o755  # a container is built by one user and run by another


def cache_folder() -> Path:
    return Path(os.environ.get("FUSED_VIT_CACHE") or user_cache_path("paddle_fused_vit"))


def compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _toolkit_headers() -> Path:
    nvcc = shutil.which("nvcc")
    toolkits = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda")
    for toolkit in filter(None, toolkits):
        for folder in (Path(toolkit, "include"), *Path(toolkit).glob("targets/*/include")):  # the second is conda's
            if (folder / "cuda_runtime.h").exists():
                return folder
    raise RuntimeError(
        "On a GPU the fused ops need CUDA's headers, but none were found. Point CUDA_HOME at the toolkit."
    )


def cuda_flags(major: str) -> list[str]:
    """With PADDLE_WITH_CUDA, Paddle's headers include those of CUDA, cuDNN and the maths libraries.

    The toolkit lacks some of them, but the wheels that paddlepaddle-gpu depends on have them. Those also have a part
    of the runtime's, so they come last. With -I they would hide a toolkit in /usr/include, whatever the order.
    """
    toolkit = _toolkit_headers()
    wheels = [folder for root in sys.path for folder in sorted(Path(root).glob("nvidia/*/include"))]
    includes = [f"-I{toolkit}", f"-I{toolkit / 'cccl'}", *(f"-idirafter{folder}" for folder in wheels)]
    return ["-DPADDLE_WITH_CUDA", f"-DFUSED_VIT_PADDLE_CUDA_MAJOR={major}", *includes]


def library_path(for_gpu: bool = False) -> Path:
    build = (
        paddle.__version__,
        paddle.version.commit,
        paddle.version.cuda(),
        native.core.cuda_version(),
        platform.machine(),
        _FLAGS,
        for_gpu,
    )
    key = hashlib.sha256(repr(build).encode())
    for source in sorted(_SOURCES.rglob("*.*")):  # includes the core's interface
        key.update(source.read_bytes())
    return cache_folder() / f"{_PREFIX}-paddle{paddle.__version__}-{key.hexdigest()[:16]}.so"


def compile_command(output: Path, for_gpu: bool) -> list[str]:
    includes = [_SOURCES, _PADDLE / "include", _PADDLE / "include/third_party"]
    return [
        *compiler(),
        *_FLAGS,
        *(cuda_flags(paddle.version.cuda().partition(".")[0]) if for_gpu else []),
        *(f"-I{folder}" for folder in includes),
        str(_SOURCES / "api/paddle/ops.cc"),
        f"-o{output}",
        f"-L{_PADDLE / 'base'}",
        f"-L{native.FOLDER}",
        "-Wl,--no-as-needed,-z,now",
        "-l:libpaddle.so",
        "-lfused_vit_core",
    ]


def _check_trusted(path: Path) -> None:
    status = path.stat()
    if status.st_uid not in (0, os.getuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise RuntimeError(
            f"Other users can write to {path}, so no code is loaded from it. "
            "Point FUSED_VIT_CACHE at a folder that only you or root can write to."
        )


def _make_folder(folder: Path) -> None:
    """Whatever the umask. A folder that holds other things keeps its mode."""
    for missing in reversed([part for part in (folder, *folder.parents) if not part.exists()]):
        missing.mkdir(exist_ok=True)
        missing.chmod(_SHARED_MODE)
    only_ours = all(entry.name.startswith((f"{_PREFIX}-", UNFINISHED)) for entry in folder.iterdir())
    if only_ours and folder.stat().st_uid == os.getuid():
        folder.chmod(_SHARED_MODE)
    _check_trusted(folder)


def _open_cached(path: Path) -> ctypes.CDLL | None:
    """Through ctypes, where a missing symbol is an OSError. Paddle's loader would end the process."""
    if not path.exists():
        return None
    _check_trusted(path.parent)
    _check_trusted(path)
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        return None


def _compile(output: Path, for_gpu: bool) -> None:
    if shutil.which(compiler()[0]) is None:
        raise RuntimeError(
            f"The fused ops are compiled on first use, but there is no {compiler()[0]}. "
            "Install g++, or point CXX at a C++17 compiler."
        )
    result = subprocess.run(compile_command(output, for_gpu), capture_output=True, text=True, errors="replace")
    if result.returncode:
        raise RuntimeError(
            f"The fused ops did not compile against Paddle {paddle.__version__}:\n{result.stderr[-4000:]}"
        )


def _build(path: Path, for_gpu: bool) -> ctypes.CDLL:
    """Only a library that loads gets into the cache."""
    path.unlink(missing_ok=True)  # one that does not load, and whose mode the new one would get
    with replacing(path) as unfinished:
        _compile(unfinished, for_gpu)
        unfinished.chmod(_SHARED_MODE)
        try:
            return ctypes.CDLL(str(unfinished))
        except OSError as error:
            raise RuntimeError(
                f"What {shlex.join(compiler())} built does not load into Paddle {paddle.__version__} "
                f"({str(error).rpartition(f'{unfinished}: ')[2]}). Paddle needs libstdc++ with its C++11 ABI: "
                "point CXX at a plain g++, without -stdlib or _GLIBCXX_USE_CXX11_ABI, and try again."
            ) from error


def open_build(for_gpu: bool) -> tuple[Path, ctypes.CDLL]:
    path = library_path(for_gpu)
    try:
        if library := _open_cached(path):
            return path, library
        _make_folder(path.parent)
        with FileLock(path.with_name(f"{_PREFIX}-build.lock"), mode=0o644):
            for left_by_a_killed_build in path.parent.glob(f"{UNFINISHED}*/{_PREFIX}-*"):
                shutil.rmtree(left_by_a_killed_build.parent, ignore_errors=True)
            return path, _open_cached(path) or _build(path, for_gpu)
    except OSError as error:
        raise RuntimeError(
            f"Can't read or build the fused ops in {path.parent}: {error.strerror}. "
            "Point FUSED_VIT_CACHE at a folder that you can write to."
        ) from error


def open_library() -> tuple[Path, ctypes.CDLL]:
    """Models on the CPU still run if the build for a GPU fails. The next process tries that again."""
    if not (paddle.is_compiled_with_cuda() and native.core.cuda_version()):
        return open_build(for_gpu=False)
    try:
        return open_build(for_gpu=True)
    except RuntimeError as error:
        opened = open_build(for_gpu=False)
        notify(f"The fused ops run only on the CPU for now. {error}")
        return opened
