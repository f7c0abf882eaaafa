"""Interpolation along one axis, which both pictures and position tables are resized with."""

import numpy as np
from PIL import Image

from .arrays import Array


def taps(source: int, target: int, interpolation: str, kept: slice = slice(None)) -> tuple[Array, Array]:
    """The source pixels of each kept target pixel and their weights, both [target, taps]. Edges repeat."""
    centres = (np.arange(*kept.indices(target)) + 0.5) * source / target - 0.5
    reach = 2 if interpolation == "bicubic" else 1
    pixels = np.floor(centres).astype(np.intp)[:, None] + np.arange(1 - reach, 1 + reach)
    t = np.abs(pixels - centres[:, None])
    if interpolation == "bicubic":  # Keys's kernel with a = -0.75
        weights = np.where(t <= 1, (1.25 * t - 2.25) * t**2 + 1, -0.75 * (t - 1) * (t - 2) ** 2)
    else:
        weights = 1 - t
    return pixels.clip(0, source - 1), weights.astype(np.float32)


def resize_matrix(source: int, target: int, antialias: bool = False) -> Array:
    """[target, source]: bicubic resizing along one axis. The antialiased kind is Pillow's."""
    if antialias:
        identity = Image.fromarray(np.eye(source, dtype=np.float32))
        return np.asarray(identity.resize((source, target), Image.Resampling.BICUBIC))
    matrix = np.zeros((target, source), np.float32)
    pixels, weights = taps(source, target, "bicubic")
    np.add.at(matrix, (np.arange(target)[:, None], pixels), weights)
    return matrix
