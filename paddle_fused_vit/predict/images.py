"""From one picture to the tensor that a model takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from ..model.arrays import Array
from ..model.processing import Preprocessing
from .decoding import as_shown, opened
from .finding import name_of
from .resize import resize_as_opencv

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
# Pillow orders its two passes by the sizes, so resizing only the crop's box can round in another way.
# That is done only where the whole resized picture would be over this many crops large.
_MOST_CROPS = 8


class UnreadableImageError(ValueError):
    pass


@contextmanager
def reading(image: Any) -> Iterator[None]:
    """Whatever goes wrong in the block becomes an UnreadableImageError that names the picture."""
    try:
        yield
    except Exception as error:  # a decoder can raise nearly anything on a damaged file
        unknown = isinstance(error, Image.UnidentifiedImageError)
        reason = (
            "it is no picture in a format that Pillow reads" if unknown else getattr(error, "strerror", None) or error
        )
        raise UnreadableImageError(
            f"Can't read {name_of(image) or 'a picture'}: {str(reason).rstrip('.') or type(error).__name__}."
        ) from error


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


def _resize_and_crop(image: Image.Image, settings: Preprocessing) -> Array:
    (height, width), (rows, columns) = _resized_size(image.height, image.width, settings), settings.crop
    top, left = (
        round(spare / 2) if settings.rounding == "timm" else spare // 2 for spare in (height - rows, width - columns)
    )
    if not settings.antialias:
        kept = slice(top, top + rows), slice(left, left + columns)
        return resize_as_opencv(image, (height, width), settings.interpolation, *kept)
    pillow_filter = _FILTERS[settings.interpolation]
    if height * width <= _MOST_CROPS * rows * columns:
        image = image.resize((width, height), pillow_filter).crop((left, top, left + columns, top + rows))
    else:
        across, down = image.width / width, image.height / height
        right, bottom = min((left + columns) * across, image.width), min((top + rows) * down, image.height)
        image = image.resize((columns, rows), pillow_filter, (left * across, top * down, right, bottom))
    return np.asarray(image).reshape(rows, columns, -1)


def mode_of(settings: Preprocessing) -> str:
    return "RGB" if len(settings.mean) == 3 else "L"


def to_tensor(image: Image.Image, settings: Preprocessing) -> Array:
    """float32 [channels, height, width], from what as_shown gives.

    JPEGs are decoded in full, as the models' own libraries do: a reduced size moves features by up to 5%.
    """
    pixels = _resize_and_crop(image, settings)
    mean, std = (np.array(values, np.float32)[:, None, None] for values in (settings.mean, settings.std))
    planes = np.ascontiguousarray(
        pixels.transpose(2, 0, 1)[:: -1 if settings.channel_order == "bgr" else 1], np.float32
    )
    planes -= 255 * mean
    planes /= 255 * std
    return planes


def prepare(image: Any, settings: Preprocessing) -> Array:
    """The tensor for one of the things that find_images gives."""
    with reading(image), opened(image) as picture:
        return to_tensor(as_shown(picture, mode_of(settings)), settings)
