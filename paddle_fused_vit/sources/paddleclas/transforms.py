"""A config's list of transforms as a Preprocessing. Defaults are those of PaddleClas's operators."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...model import families
from ...model.processing import Preprocessing, pair, per_channel
from ..options import option

# Each transform's place in the order, and the keys that it may have.
_TRANSFORMS = {
    "DecodeImage": (0, {"to_np", "to_rgb", "channel_first", "backend"}),
    "ResizeImage": (1, {"size", "resize_short", "interpolation", "backend", "return_numpy"}),
    "CropImage": (2, {"size"}),
    "NormalizeImage": (3, {"scale", "mean", "std", "order", "output_fp16", "channel_num"}),
    "ToCHWImage": (3, set()),
}
# PaddleClas's names, PaddleX's, and each library's own numbers.
_NAMES = {None: "bilinear", "bilinear": "bilinear", "linear": "bilinear", "bicubic": "bicubic", "cubic": "bicubic"}
_FILTERS: dict[str, dict[Any, Any]] = {
    "cv2": {**_NAMES, 1: "bilinear", 2: "bicubic"},
    "pil": {**_NAMES, 2: "bilinear", 3: "bicubic"},
}


def _by_name(transforms: Sequence[Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for transform in transforms:
        if not isinstance(transform, Mapping) or len(transform) != 1:
            raise ValueError(f"a transform is one name with its options indented under it, but one is {transform}.")
        ((name, options),) = transform.items()
        if name not in _TRANSFORMS:
            raise ValueError(f"{name} is not implemented. These are: {', '.join(_TRANSFORMS)}.")
        place, keys = _TRANSFORMS[name]
        if earlier := [other for other in found if other == name or _TRANSFORMS[other][0] > place]:
            raise ValueError(f"{name} after {earlier[0]} is not implemented.")
        found[name] = {
            key: value.lower() if isinstance(value, str) else value for key, value in dict(options or {}).items()
        }
        if unknown := sorted(found[name].keys() - keys, key=str):
            raise ValueError(f"{name} has no option {unknown[0]}.")
    if missing := [name for name in ("ResizeImage", "NormalizeImage") if name not in found]:
        raise ValueError(f"it has no {missing[0]}.")
    return found


def _height_and_width(size: Any) -> tuple[int, int]:
    """Both of PaddleClas's operators take a list as width, height."""
    width, height = pair(size)
    return height, width


def _scale(value: Any) -> float:
    """PaddleClas evaluates a text as Python. Its configs hold a number or a fraction."""
    if value is None:
        return 1 / 255
    number = r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*"
    parts = re.fullmatch(rf"{number}(?:/{number})?", str(value))
    if not parts or not float(parts[1]) or not float(parts[2] or 1):
        raise ValueError(f"scale must be a positive number or a fraction such as 1.0/255.0, but is {value!r}.")
    return float(parts[1]) / float(parts[2] or 1)


def _is_bgr(decode: Mapping[str, Any]) -> bool:
    """Without to_np, to_rgb is ignored and each backend keeps its own order."""
    option(decode, "channel_first", False)
    if option(decode, "to_np", True, False):
        return not option(decode, "to_rgb", True, False)
    return bool(option(decode, "backend", "cv2", "pil") == "cv2")


def read_transforms(transforms: Sequence[Any]) -> Preprocessing:
    found = _by_name(transforms)
    resize, normalize = found["ResizeImage"], found["NormalizeImage"]
    backend = option(resize, "backend", "cv2", "pil")
    if resize.get("interpolation") not in _FILTERS[backend]:
        raise ValueError(f"interpolation={resize['interpolation']!r} is not implemented. Bilinear and bicubic are.")
    size = resize.get("resize_short") or _height_and_width(resize.get("size"))
    if "CropImage" not in found and resize.get("resize_short"):
        raise ValueError("resize_short without a CropImage gives pictures of many sizes.")
    option(normalize, "channel_num", 3)
    # (pixel * scale - mean) / std is our (pixel / 255 - mean) / std, with both divided by 255 * scale.
    unit = round(255 * _scale(normalize.get("scale")), 5)
    mean, std = (np.array(normalize.get(key) or families.IMAGENET[key], float) / unit for key in ("mean", "std"))
    return Preprocessing(
        size,
        _height_and_width(found["CropImage"].get("size")) if "CropImage" in found else pair(size),
        per_channel(mean, 3),
        per_channel(std, 3),
        _FILTERS[backend][resize.get("interpolation")],
        antialias=backend == "pil",
        channel_order="bgr" if _is_bgr(found.get("DecodeImage", {})) else "rgb",
    )
