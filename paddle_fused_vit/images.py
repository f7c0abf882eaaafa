"""From pictures as people have them to the tensor that a model takes."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from .processing import Preprocessing
from .resample import resize_as_opencv
from .spec import Array

# A file's content decides its format. The suffix only says which files of a folder are pictures;
# HEIC is among them so that an iPhone's photographs are reported, not passed over.
_SUFFIXES = frozenset(
    [
        ".jpg",
        ".jpeg",
        ".jpe",
        ".jfif",
        ".png",
        ".bmp",
        ".webp",
        ".tif",
        ".tiff",
        ".gif",
        ".ppm",
        ".pgm",
        ".avif",
        ".heic",
        ".heif",
        ".jp2",
    ]
)
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF", "HEIF")
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_ORIENTATION = 0x0112
# A JPEG can be decoded at 1/2, 1/4 or 1/8 of its size. With this many pixels left for each one
# of the result, an antialiased resize comes out the same to a fraction of a grey level.
_DRAFT_MARGIN = 3
# Pillow orders its two passes by the sizes, so resizing only the crop's box can round in another way.
# That is done only where the whole resized picture would be over this many crops large.
_MOST_CROPS = 8


class UnreadableImageError(ValueError):
    pass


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


def find_images(images: Any) -> Iterator[Any]:
    """The single pictures in the order that results come in. Folders are searched through, sorted by name."""
    if isinstance(images, str | os.PathLike):
        path = Path(images).expanduser()
        found = list(_walk(path, set())) if path.is_dir() else [str(path)]
        if not found:
            raise FileNotFoundError(f"There are no pictures in {path}.")
        yield from found
    elif isinstance(images, bytes | bytearray | Image.Image) or (
        isinstance(images, np.ndarray) and images.ndim < 4 and images.dtype.kind not in "OU"
    ):
        yield images
    elif isinstance(images, Iterable) and not hasattr(images, "place"):
        for item in images:
            yield from find_images(item)
    else:
        raise TypeError(f"A picture is a path, bytes, a PIL image or an RGB array, but got {type(images).__name__}.")


def name_of(image: Any) -> str | None:
    return image if isinstance(image, str) else None


def snapshot(image: Any) -> Any:
    """What another thread can decode later, though the caller reuses a buffer, closes a file or seeks on."""
    if isinstance(image, Image.Image):
        try:
            return ImageOps.exif_transpose(image)  # a copy, even of an upright one
        except Exception:  # prepare meets the same fault, and reports it in this picture's turn
            return image
    return image.copy() if isinstance(image, np.ndarray | bytearray) else image


def _from_array(array: Array) -> Image.Image:
    if array.dtype not in (np.uint8, np.uint16) or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise ValueError(f"an array must be uint8 of [height, width, 3], but is {array.dtype} of {list(array.shape)}")
    array = array if array.dtype == np.uint8 else np.rint(array / 257).astype(np.uint8)
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _to_mode(image: Image.Image, mode: str) -> Image.Image:
    """As a viewer shows it: 16 bits scaled to 8, and on white where it is transparent."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM")):
        image = _from_array(np.asarray(image).clip(0, 65535).astype(np.uint16))
    elif image.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits, whose range is unknown")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _resized_size(height: int, width: int, settings: Preprocessing) -> tuple[int, int]:
    if not isinstance(settings.resize, int):
        if not settings.keep_ratio:
            return settings.resize
        shrink = min(height / settings.resize[0], width / settings.resize[1])
        return round(height / shrink), round(width / shrink)
    factor = settings.resize / min(height, width)
    if settings.rounding == "paddleclas":
        return round(height * factor), round(width * factor)
    return height * settings.resize // min(height, width), width * settings.resize // min(height, width)


def _resize_and_crop(
    image: Image.Image, size: tuple[int, int], extent: tuple[float, float, float, float], settings: Preprocessing
) -> Array:
    """`extent` is the picture's (left, top, right, bottom) in `image`."""
    (height, width), (rows, columns) = size, settings.crop
    top, left = (
        round(spare / 2) if settings.rounding == "timm" else spare // 2 for spare in (height - rows, width - columns)
    )
    if not settings.antialias:
        pixels = np.asarray(image).reshape(image.height, image.width, -1)
        return resize_as_opencv(
            pixels, size, settings.interpolation, slice(top, top + rows), slice(left, left + columns)
        )
    pillow_filter = _FILTERS[settings.interpolation]
    if extent == (0, 0, *image.size) and height * width <= _MOST_CROPS * rows * columns:
        image = image.resize((width, height), pillow_filter).crop((left, top, left + columns, top + rows))
    else:
        across, down = (extent[2] - extent[0]) / width, (extent[3] - extent[1]) / height
        x, y = extent[0] + left * across, extent[1] + top * down
        box = (x, y, min(x + columns * across, image.width), min(y + rows * down, image.height))
        image = image.resize((columns, rows), pillow_filter, box)
    return np.asarray(image).reshape(rows, columns, -1)


def _decode(image: Image.Image, settings: Preprocessing, own: bool) -> Array:
    orientation = image.getexif().get(_ORIENTATION, 1)
    # Pillow turns a TIFF upright by itself, and reports that size.
    sideways = orientation in (5, 6, 7, 8) and image.format != "TIFF"
    size = _resized_size(*(image.size if sideways else image.size[::-1]), settings)
    extent = None
    if own and settings.antialias:
        wanted = (_DRAFT_MARGIN * size[1], _DRAFT_MARGIN * size[0])
        if drafted := image.draft(None, wanted[::-1] if sideways else wanted):
            extent = drafted[1][2:][::-1] if sideways else drafted[1][2:]
    if orientation != 1:
        image = ImageOps.exif_transpose(image)
    image = _to_mode(image, "RGB" if len(settings.mean) == 3 else "L")
    width, height = extent or image.size
    # A draft's last row and column are partly padding, and turning can bring them to the front.
    left = image.width - width if orientation in (2, 3, 6, 7) else 0
    top = image.height - height if orientation in (3, 4, 7, 8) else 0
    return _resize_and_crop(image, size, (left, top, left + width, top + height), settings)


def prepare(image: Any, settings: Preprocessing) -> Array:
    """float32 [channels, height, width], from one of the things that find_images gives."""
    try:
        if isinstance(image, np.ndarray | Image.Image):
            pixels = _decode(_from_array(image) if isinstance(image, np.ndarray) else image, settings, own=False)
        else:
            Image.init()
            formats = [name for name in _FORMATS if name in Image.OPEN]
            with Image.open(image if isinstance(image, str) else io.BytesIO(image), formats=formats) as opened:
                pixels = _decode(opened, settings, own=True)
    except Exception as error:  # a decoder can raise nearly anything on a damaged file
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = (
            "it is no picture in a format that Pillow reads" if unknown else getattr(error, "strerror", None) or error
        )
        raise UnreadableImageError(
            f"Can't read {name_of(image) or 'a picture'}: {str(reason).rstrip('.') or type(error).__name__}."
        ) from error
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (settings.mean, settings.std))
    planes = np.ascontiguousarray(
        pixels.transpose(2, 0, 1)[:: -1 if settings.channel_order == "bgr" else 1], np.float32
    )
    planes -= 255 * mean
    planes /= 255 * std
    return planes
