"""Plain ViTs as timm saves them. Its config names the architecture and leaves the sizes to code."""

import re
from dataclasses import replace
from typing import Any

from .. import zoo
from ..spec import Preprocessing, ViT, Weights, pair
from .options import option
from .published import with_imagenet_labels

_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_PLAIN = re.compile(rf"(?:vit|deit)_({'|'.join(_SIZES)})_patch(\d+)_(\d+)")


def _preprocessing(config: dict[str, Any], size: tuple[int, int]) -> Preprocessing:
    squashes = option(config, "crop_mode", "center", "squash") == "squash"
    height, width = (int(side / config.get("crop_pct", 0.875)) for side in size)
    return Preprocessing(
        (height, width) if squashes or height != width else height,
        size,
        tuple(config["mean"]),
        tuple(config["std"]),
        option(config, "interpolation", "bicubic", "bilinear"),
        rounding="timm",
    )


def convert(config: dict[str, Any], tensors: Weights) -> ViT:
    if not (plain := _PLAIN.fullmatch(config["architecture"])):
        raise ValueError(
            f"architecture={config['architecture']!r} is not implemented. "
            "It must be a plain ViT or DeiT, such as vit_base_patch16_224."
        )
    option(config, "global_pool", "token")
    if arguments := config.get("model_args"):
        raise ValueError(f"model_args={arguments!r} is not implemented.")
    pretrained = config["pretrained_cfg"]
    dim, depth, heads = _SIZES[plain[1]]
    size = pair(pretrained["input_size"][1:])
    spec = zoo.vit_spec(
        img_size=size,
        patch_size=int(plain[2]),
        in_chans=pretrained["input_size"][0],
        class_num=config["num_classes"],
        embed_dim=dim,
        depth=depth,
        num_heads=heads,
        qkv_bias=True,
        epsilon=1e-6,
    )
    labels = tuple(config.get("label_names") or ())
    spec = replace(spec, antialias_positions=True, preprocessing=_preprocessing(pretrained, size), labels=labels)
    if not labels and "in1k" in pretrained.get("tag", ""):
        spec = with_imagenet_labels(spec)
    return ViT(spec, {name: array.T if array.ndim == 2 else array for name, array in tensors.items()})
