"""transformers' image processors. The class decides what `size` means, and the value of each key that is left out."""

import re
from typing import Any

import numpy as np

from ...model import families
from ...model.processing import Preprocessing, pair, per_channel
from ..options import option

_BILINEAR, _BICUBIC = 2, 3
_COMMON = {
    "image_mean": families.HALF["mean"],
    "image_std": families.HALF["std"],
    "resample": _BICUBIC,
    "crop_size": None,
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": _BILINEAR},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "Bit": {
        "size": 224,
        "default_to_square": False,
        "do_center_crop": True,
        "crop_size": 224,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    },
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 224 / 256},
}
_CLASS_OF_MODEL = {"vit": "ViT", "dinov2": "Bit"}
_CONVNEXT_SQUEEZES_FROM = 384


def _size(size: Any, square: bool = True) -> int | tuple[int, int]:
    """The short side, or (height, width)."""
    if not isinstance(size, dict):
        return size if isinstance(size, int) and not square else pair(size)
    stated = {key: value for key, value in size.items() if value is not None}
    if stated.keys() == {"shortest_edge"}:
        return int(stated["shortest_edge"])
    if stated.keys() != {"height", "width"}:
        raise ValueError(f"size={stated} is not implemented.")
    return pair((stated["height"], stated["width"]))


def read(stated: dict[str, Any], model_type: str, channels: int) -> Preprocessing:
    full_name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    name = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", full_name or _CLASS_OF_MODEL[model_type])
    if name not in _DEFAULTS or stated.get("auto_map"):
        raise ValueError(f"{full_name} is not implemented. The processors of {', '.join(_DEFAULTS)} are.")
    config = _COMMON | _DEFAULTS[name] | {key: value for key, value in stated.items() if value is not None}
    config |= {key: bool(value) for key, value in stated.items() if key.startswith("do_")}  # null turns a step off
    option(config, "do_resize", True)
    option(config, "do_pad", False)
    resize = _size(config["size"], config.get("default_to_square", True))
    if name == "ConvNext":
        option(config, "do_center_crop", False)
        crop = pair(resize)
        resize = int(crop[0] / config["crop_pct"]) if crop[0] < _CONVNEXT_SQUEEZES_FROM else crop
    elif config.get("do_center_crop"):
        crop = pair(_size(config["crop_size"]))
    elif isinstance(resize, int):
        raise ValueError("shortest_edge without a crop gives pictures of many sizes.")
    else:
        crop = resize
    statistics = (config["image_mean"], config["image_std"]) if config.get("do_normalize", True) else (0, 1)
    unit = round(255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1), 9)
    mean, std = (per_channel(np.divide(values, unit), channels) for values in statistics)
    interpolation: Any = "bilinear" if option(config, "resample", _BILINEAR, _BICUBIC) == _BILINEAR else "bicubic"
    return Preprocessing(resize, crop, mean, std, interpolation, rounding="transformers")
