"""A model at another image size, which needs another position table."""

from dataclasses import replace

import numpy as np

from .arrays import Array, checksum
from .interpolation import resize_matrix
from .processing import pair
from .spec import MAX_PATCHES, ViT, ViTSpec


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


def at_any_size(spec: ViTSpec) -> ViTSpec:
    """The model with dynamic_img_size=True. Like a convolution, it leaves out what is no whole patch."""
    if spec.relative_bias or spec.shared_relative_bias:
        raise ValueError(
            f"This model's relative position bias is for {spec.img_size[0]}x{spec.img_size[1]} images, "
            "so it can't have dynamic_img_size=True."
        )
    return replace(spec, any_size=spec.any_size or "crop")


def at_picture_size(vit: ViT) -> ViT:
    """A model that takes any size, at the one that its preprocessing gives. DINOv2's table is for a larger one."""
    return resized(vit, vit.spec.preprocessing.crop) if vit.spec.preprocessing and vit.spec.any_size else vit
