"""Resizes pictures without antialiasing, to the same pixels as OpenCV."""

import numpy as np
from PIL import Image

from ..model.arrays import Array
from ..model.interpolation import taps


def _read_rows(image: Image.Image, rows: Array) -> Array:
    """uint8 [*rows.shape, width, channels]. Few of a large picture's rows are needed, and its array is two copies."""
    if image.height > 4 * rows.size:
        strips = b"".join(image.crop((0, y, image.width, y + 1)).tobytes() for y in rows.ravel().tolist())
        return np.frombuffer(strips, np.uint8).reshape(*rows.shape, image.width, -1)
    return np.asarray(image).reshape(image.height, image.width, -1)[rows]


def resize_as_opencv(
    image: Image.Image, size: tuple[int, int], interpolation: str, rows: slice, columns: slice
) -> Array:
    """Those rows and columns of cv2.resize's result, as [height, width, channels]."""
    ys, y_weights = taps(image.height, size[0], interpolation, rows)
    xs, x_weights = taps(image.width, size[1], interpolation, columns)
    used, places = np.unique(xs, return_inverse=True)  # few of a large picture's columns
    pixels, places = _read_rows(image, ys).take(used, axis=2), places.reshape(xs.shape)
    if interpolation == "bicubic":
        pixels = np.einsum("it,itjc->ijc", y_weights, pixels.astype(np.float32))
        by_column = np.ascontiguousarray(pixels.transpose(1, 2, 0))[places]
        return np.rint(np.einsum("jt,jtci->jci", x_weights, by_column).transpose(2, 0, 1)).clip(0, 255)
    # Bilinear has 11-bit weights and drops low bits twice. Exact sums differ in one pixel of nine, always
    # to the same side, which moves a model's scores by up to 0.01.
    y_weights, x_weights = (np.rint(weights * 2048).astype(np.int32) for weights in (y_weights, x_weights))
    by_column = np.ascontiguousarray(pixels.transpose(2, 3, 1, 0))[places]  # [column, tap, channel, tap, row]
    across = (by_column * x_weights[:, :, None, None, None]).sum(1, np.int32) >> 4
    return (((across * y_weights.T >> 16).sum(2, np.int32) + 2) >> 2).transpose(2, 0, 1)
