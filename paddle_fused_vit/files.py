"""Paths as users type them, files that are read whole, and outputs that replace older ones."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .signals import stoppable, uninterrupted

UNFINISHED = ".unfinished-"  # starts the name of a temporary folder


def user_path(path: str | os.PathLike[str]) -> Path:
    """A leading ~ is a home folder, unless the file's own name has it."""
    if not os.fspath(path):
        raise ValueError("A path is empty. For the current folder, write '.'.")
    return Path(path if os.path.lexists(path) else os.path.expanduser(path))


@contextmanager
def unchanged(path: Path) -> Iterator[None]:
    """Raises if the file is written while the block reads it, which may then have a mix of two versions."""

    def version() -> tuple[int, int, int]:
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    before = version()
    try:
        yield
    finally:
        if version() != before:
            raise ValueError(f"{path} was written while it was being read. Try again once it is saved.")


def is_stream(path: Path) -> bool:
    """A pipe or a device, which can't be replaced."""
    return path.exists() and not path.is_file()


def check_output(path: Path, inputs: Iterable[object]) -> None:
    """Before the work, so that none of it is lost. `inputs` that are no paths are passed over."""
    if path.is_dir():
        raise ValueError(f"The output must be a file, but {path} is a folder.")
    folder = path.resolve().parent
    if not is_stream(path) and folder.is_dir() and not os.access(folder, os.W_OK):
        raise PermissionError(f"The output can't be written, since {folder} is read-only.")
    if not path.is_file():
        return
    for other in inputs:
        if isinstance(other, str | os.PathLike) and os.path.exists(other) and path.samefile(other):
            raise ValueError(f"{path} is one of the inputs, so it can't be the output.")
    if not os.access(path, os.W_OK):
        raise PermissionError(f"{path} is read-only, so it is not replaced.")


def _copy_access(older: Path, new: Path) -> None:
    shutil.copymode(older, new)
    if hasattr(os, "chown"):
        with suppress(OSError):  # only root can give a file away
            os.chown(new, older.stat().st_uid, older.stat().st_gid)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary name to write to. If the block ends well, that file takes the place of `path`.

    So do any others that are written beside it, under their own names. A pipe or device is written as it is.
    """
    if is_stream(path):
        yield path
        return
    path = path.resolve()  # a link stays one
    with stoppable(), tempfile.TemporaryDirectory(prefix=UNFINISHED, dir=path.parent) as folder:
        yield Path(folder, path.name)
        files = sorted(Path(folder).iterdir(), key=lambda file: file.name == path.name)  # it may refer to the others
        for file in files:
            with file.open("r+b") as written:  # or a crash could leave the name to an empty file
                os.fsync(written.fileno())
            if path.exists():
                _copy_access(path, file)
        with uninterrupted():
            for file in files:
                file.replace(path.with_name(file.name))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as unfinished:
        unfinished.write_text(text, "utf-8")
