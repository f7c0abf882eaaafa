"""Resizing without antialiasing, as OpenCV resizes pictures and Paddle resizes position tables."""

from dataclasses import replace

import numpy as np
from PIL import Image

from .processing import pair
from .spec import MAX_PATCHES, Array, ViT, checksum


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


def resize_matrix(source: int, target: int, antialias: bool = False) -> Array:
    """[target, source]: bicubic resizing along one axis. The antialiased kind is Pillow's."""
    if antialias:
        identity = Image.fromarray(np.eye(source, dtype=np.float32))
        return np.asarray(identity.resize((source, target), Image.Resampling.BICUBIC))
    matrix = np.zeros((target, source), np.float32)
    pixels, weights = taps(source, target, "bicubic")
    np.add.at(matrix, (np.arange(target)[:, None], pixels), weights)
    return matrix


def resized(vit: ViT, img_size: int | tuple[int, int]) -> ViT:
    """The model for another input size: its position table is resampled, prefix tokens apart."""
    old, size = vit.spec, pair(img_size)
    if (size[0] // old.patch_size) * (size[1] // old.patch_size) > MAX_PATCHES:
        raise ValueError(f"A model can take up to {MAX_PATCHES} patches, but {size[0]}x{size[1]} has more.")
    spec = replace(old, img_size=size, preprocessing=old.preprocessing and old.preprocessing.at(size))
    if size != old.img_size and spec.any_size == "pad" and any(side % spec.patch_size for side in size):
        raise ValueError(f"img_size must be a multiple of the patch size {spec.patch_size}, but is {size}.")
    if spec.grid == old.grid:
        return ViT(spec, vit.weights)
    if spec.relative_bias or spec.shared_relative_bias:
        raise ValueError(
            f"This model's relative position bias is for {old.img_size[0]}x{old.img_size[1]} images, "
            f"so it can't take {size[0]}x{size[1]}."
        )
    if not spec.pos_embed:
        return ViT(spec, vit.weights)
    table = resized_positions(vit.weights["pos_embed"], old.grid, spec.grid, spec.antialias_positions)
    if spec.untrained and ("pos_embed", checksum(vit.weights["pos_embed"])) in spec.untrained:
        spec = replace(spec, untrained=(*spec.untrained, ("pos_embed", checksum(table))))
    return ViT(spec, {**vit.weights, "pos_embed": table})


def resized_positions(table: Array, old: tuple[int, int], new: tuple[int, int], antialias: bool = False) -> Array:
    """A [1, tokens, dim] table for another grid. The rows of the prefix tokens stay as they are."""
    prefix, patches = np.split(table[0], [-old[0] * old[1]])
    down, across = (resize_matrix(*sides, antialias) for sides in zip(old, new, strict=True))
    patches = across @ np.tensordot(down, patches.reshape(*old, -1), 1)
    return np.concatenate([prefix, patches.reshape(-1, table.shape[-1])])[None]


def at_picture_size(vit: ViT) -> ViT:
    """A model that takes any size, at the one that its preprocessing gives. DINOv2's table is for a larger one."""
    return resized(vit, vit.spec.preprocessing.crop) if vit.spec.preprocessing and vit.spec.any_size else vit
