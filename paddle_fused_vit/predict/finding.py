"""From what a user passes as pictures to the single ones."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..files import user_path

# A file's content decides its format. The suffix only says which files of a folder are pictures;
# HEIC is among them so that an iPhone's photographs are reported, not passed over.
_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .jif .mpo .png .apng .bmp .dib .webp .tif .tiff .gif .pbm .pgm .ppm .pnm "
    ".avif .heic .heif .hif .jp2 .j2k .jpf .jpx".split()
)
BYTES = bytes | bytearray | memoryview


def _walk(folder: Path, seen: set[Path]) -> Iterator[str]:
    seen.add(folder.resolve())
    if not os.access(folder, os.R_OK | os.X_OK):
        yield str(folder)  # reported as unreadable, like a file
        return
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith((".", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")):
            continue
        if entry.is_dir():
            if entry.resolve() not in seen:
                yield from _walk(entry, seen)
        elif entry.suffix.lower() in _SUFFIXES:
            yield str(entry)


def is_open_file(image: Any) -> bool:
    return hasattr(image, "read")


def find_images(images: Any) -> Iterator[Any]:
    """The single pictures in the order that results come in. Folders are searched through, sorted by name."""
    if isinstance(images, str) and not images:
        yield ""  # as from an empty cell: it keeps its row, and is reported as unreadable
    elif isinstance(images, str | os.PathLike):
        path = user_path(images)
        found = list(_walk(path, set())) if os.path.isdir(path) else [str(path)]
        if not found:
            raise FileNotFoundError(f"There are no pictures in {path}.")
        yield from found
    elif (
        isinstance(images, BYTES | Image.Image)
        or is_open_file(images)
        or (isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype.kind not in "OU")
    ):
        yield images
    elif isinstance(images, Iterable) and not hasattr(images, "place"):
        for item in images:
            yield from find_images(item)
    else:
        raise TypeError(
            f"A picture is a path, bytes, an open file, a PIL image or an RGB array, but got {type(images).__name__}."
        )


def name_of(image: Any) -> str | None:
    name = getattr(image, "name", None) if is_open_file(image) else image
    return name if isinstance(name, str) else None
