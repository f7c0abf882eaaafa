"""Plain ViTs as timm saves them. Its config names the architecture, and lists only what differs from that."""

import re
from dataclasses import replace
from typing import Any

from ...model import families
from ...model.arrays import Weights
from ...model.processing import Preprocessing, pair, per_channel
from ...model.spec import ViT, ViTSpec
from ..imagenet import with_imagenet_labels
from ..labels import if_they_fit, to_names
from ..options import option
from . import transformers_models

_SIZES = {
    "tiny": (192, 12, 3),
    "small": (384, 12, 6),
    "base": (768, 12, 12),
    "large": (1024, 24, 16),
    "huge": (1280, 32, 16),
}
_PLAIN = re.compile(rf"(?:vit|deit)_({'|'.join(_SIZES)})_patch(\d+)_(\d+)")
# Of model_args: those that PaddleClas's ViT has too, and those that we implement only at timm's default.
_SHARED = ("img_size", "patch_size", "in_chans", "embed_dim", "depth", "num_heads", "mlp_ratio", "qkv_bias")
_ONLY_DEFAULT: dict[str, tuple[Any, ...]] = {
    "global_pool": ("token",),
    "class_token": (True,),
    "pos_embed": ("learn",),
    "proj_bias": (True,),
    "final_norm": (True,),
    "reg_tokens": (0,),
    **dict.fromkeys(("fc_norm", "qk_norm", "pre_norm", "no_embed_class", "dynamic_img_pad"), (None, False)),
}
_CHANGES_NO_ANSWER = re.compile(r".*drop.*_rate|weight_init|fix_init|attn_backend")


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    """Before 0.8, timm wrote pretrained_cfg's keys at the top."""
    return {key: value for key, value in (config.get("pretrained_cfg", {}) | config).items() if value is not None}


def picture_size(config: dict[str, Any], spec: ViTSpec) -> tuple[int, int]:
    """With dynamic_img_size, pictures may have another size than the position table is for."""
    settings = _settings(config)
    dynamic = settings.get("model_args", {}).get("dynamic_img_size") and "input_size" in settings
    return pair(settings["input_size"][1:]) if dynamic else spec.img_size


def preprocessing(config: dict[str, Any], channels: int, size: tuple[int, int]) -> Preprocessing:
    settings = _settings(config)
    squashes = option(settings, "crop_mode", "center", "squash") == "squash"
    height, width = (int(side / (settings.get("crop_pct") or 0.875)) for side in size)
    mean, std = (per_channel(settings.get(key, families.IMAGENET[key]), channels) for key in ("mean", "std"))
    return Preprocessing(
        (height, width) if squashes or height != width else height,
        size,
        mean,
        std,
        option(settings, "interpolation", "bicubic", "bilinear"),
        rounding="timm",
        keep_ratio=height != width and not squashes,
    )


def convert(config: dict[str, Any], tensors: Weights) -> ViT:
    if not (plain := _PLAIN.fullmatch(config["architecture"])):
        raise ValueError(
            f"architecture={config['architecture']!r} is not implemented. "
            "It must be a plain ViT or DeiT, such as vit_base_patch16_224."
        )
    settings = _settings(config)
    option(settings, "global_pool", "token")
    given = dict(settings.get("model_args", {}))
    for key, supported in _ONLY_DEFAULT.items():
        option(given, key, *supported)
    known = {*_SHARED, *_ONLY_DEFAULT, "num_classes", "init_values", "dynamic_img_size"}
    if unknown := [key for key in given if key not in known and not _CHANGES_NO_ANSWER.fullmatch(key)]:
        raise ValueError(f"{unknown[0]}={given[unknown[0]]!r} in model_args is not implemented.")

    channels, *size = settings.get("input_size", (3, int(plain[3])))
    arguments: dict[str, Any] = dict(zip(("embed_dim", "depth", "num_heads"), _SIZES[plain[1]], strict=True))
    arguments |= {"img_size": size, "patch_size": int(plain[2]), "in_chans": channels, "qkv_bias": True}
    arguments |= {key: given[key] for key in _SHARED if key in given}
    arguments["patch_size"] = pair(arguments["patch_size"])[0]  # one that is not square shows in the weights' shape
    classes = given.get("num_classes", settings.get("num_classes", 1000))
    spec = families.vit_spec(**arguments, class_num=classes, epsilon=1e-6)
    names = settings.get("label_names") or settings.get("labels")
    labels = if_they_fit(to_names(names, "label_names"), classes, "label_names") if names and classes else ()
    spec = replace(spec, antialias_positions=True, layer_scale=bool(given.get("init_values")), labels=labels)
    if "in1k" in settings.get("tag", ""):
        spec = with_imagenet_labels(spec)
    if settings.get("model_type") == "timm_wrapper":  # saved by transformers, whose pipeline then scores it
        spec = replace(spec, postprocessing=transformers_models.postprocessing(config, classes) if classes else None)
        if all(name.startswith("timm_model.") for name in tensors):
            tensors = {name.removeprefix("timm_model."): array for name, array in tensors.items()}
    renamed = {re.sub(r"ls(\d)\.gamma", r"gamma_\1", name): array for name, array in tensors.items()}
    return ViT(spec, {name: array.T if array.ndim == 2 else array for name, array in renamed.items()})
