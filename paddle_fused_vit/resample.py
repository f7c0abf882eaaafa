"""Resizing without antialiasing, as OpenCV resizes pictures and Paddle resizes position tables."""

from dataclasses import replace

import numpy as np
from PIL import Image

from .spec import MAX_PATCHES, Array, ViT, pair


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
    prefix, table = np.split(vit.weights["pos_embed"][0], [len(spec.prefix_tokens)])
    down, across = (resize_matrix(*sides, spec.antialias_positions) for sides in zip(old.grid, spec.grid, strict=True))
    table = across @ np.tensordot(down, table.reshape(*old.grid, -1), 1)
    return ViT(spec, {**vit.weights, "pos_embed": np.concatenate([prefix, table.reshape(-1, spec.embed_dim)])[None]})


def at_picture_size(vit: ViT) -> ViT:
    """At the size that its preprocessing gives. DINOv2, for one, stores positions for a larger one."""
    return resized(vit, vit.spec.preprocessing.crop) if vit.spec.preprocessing else vit
