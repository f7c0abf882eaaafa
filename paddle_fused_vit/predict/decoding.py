"""From a picture as people have it to what a viewer shows: upright, in 8 bits, and on white where it is transparent."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from ..model.arrays import Array
from .finding import BYTES, is_open_file

_FORMATS = ("JPEG", "PNG", "BMP", "DIB", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_WHITE_IS_ZERO = 0  # a TIFF's PhotometricInterpretation


def _from_array(array: Array) -> Image.Image:
    if array.dtype not in (np.uint8, np.uint16) or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise ValueError(f"an array must be uint8 of [height, width, 3], but is {array.dtype} of {list(array.shape)}")
    if array.shape[1:] == (1,):  # as cv2.imencode may give
        raise ValueError("an array of one column is no picture. If it holds a file, pass its tobytes()")
    array = array if array.dtype == np.uint8 else _grey_levels(16)[array]
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _grey_levels(bits: int) -> Array:
    """The 8-bit level of each 16-bit value, where white is the largest of so many bits."""
    return np.rint(np.arange(1 << 16) * (255 / (2**bits - 1))).clip(0, 255).astype(np.uint8)


def _open_file(path: str) -> BinaryIO:
    """Given a name, Pillow would map some formats, which ends the process if the file is written meanwhile."""
    if not path:
        raise ValueError("its path is empty")
    # A pipe may never be written to. Those of the shell, such as /dev/stdin, are asked for by name.
    if stat.S_ISFIFO(os.stat(path).st_mode) and not path.startswith("/dev/"):
        raise ValueError("it is a pipe, not a file")
    return open(path, "rb")


def read_whole(file: Any) -> bytes:
    """From its start if it can seek, as Pillow reads an open file."""
    if isinstance(file, io.TextIOBase):
        raise ValueError("its file is open as text. Open it with 'rb'")
    with suppress(AttributeError, OSError):
        file.seek(0)
    return bytes(file.read())


@contextmanager
def opened(image: Any) -> Iterator[Image.Image]:
    """One of the things that find_images gives, with its size known and maybe not yet decoded."""
    if isinstance(image, np.ndarray | Image.Image):
        yield _from_array(image) if isinstance(image, np.ndarray) else image
        return
    if is_open_file(image):
        image = read_whole(image)
    Image.init()
    with io.BytesIO(image) if isinstance(image, BYTES) else _open_file(image) as file:
        yield Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    if image.format == "TIFF":  # Pillow turns these as it loads them
        return None
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # the pixels are fine whatever is wrong with the EXIF block
        return None


def _in_8_bits(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        tags = getattr(image, "tag_v2", {})  # Pillow leaves a TIFF's deep values as they are stored
        levels = _grey_levels(tags.get(ExifTags.Base.BitsPerSample, (16,))[0])
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            levels = 255 - levels
        values = np.asarray(image)
        grey = Image.fromarray(levels[values])
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(values != image.info["transparency"]))
        return grey
    if image.mode in ("I", "F"):
        raise ValueError("its pixels are signed or have 32 bits, whose range is unknown")
    return image


def _on_white(image: Image.Image) -> Image.Image:
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(image, mask=image)
    return canvas


def as_shown(image: Image.Image, mode: str) -> Image.Image:
    """`image` itself if it needs no change."""
    image.load()
    turn = _turn_of(image)
    image = _in_8_bits(image)
    if image.has_transparency_data:
        image = _on_white(image)
    if image.mode != mode:
        image = image.convert(mode)
    return image if turn is None else image.transpose(turn)
