"""ViT and DINOv2 as the transformers library saves them."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from .. import zoo
from ..spec import Array, Preprocessing, ViT, Weights, pair
from .options import option

_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.cls_token": "cls_token",
    r"^encoder\.layer\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"^classifier\.": "head.",
    r"attention\.attention\.": "attn.",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"gamma_\1",
}


def _rename(tensors: Weights) -> dict[str, Array]:
    renamed = {}
    for name, array in tensors.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        renamed[name] = array.T if array.ndim == 2 else array
    for query in [name for name in renamed if ".query." in name]:
        parts = [renamed.pop(query.replace("query", part)) for part in ("query", "key", "value")]
        renamed[query.replace("query", "qkv")] = np.concatenate([part.T for part in parts]).T
    return renamed


def _size(size: Any) -> tuple[int, int]:
    return (size["height"], size["width"]) if isinstance(size, dict) else pair(size)


def _preprocessing(config: dict[str, Any], img_size: tuple[int, int]) -> Preprocessing:
    option(config, "do_resize", True)
    option(config, "do_rescale", True)
    option(config, "rescale_factor", 1 / 255)
    size = config.get("size", img_size)
    resize = size["shortest_edge"] if isinstance(size, dict) and "shortest_edge" in size else _size(size)
    normalizes = config.get("do_normalize", True)
    return Preprocessing(
        resize,
        _size(config["crop_size"]) if config.get("do_center_crop") else pair(resize),
        mean=tuple(np.broadcast_to(config.get("image_mean", 0.5) if normalizes else 0.0, 3).tolist()),
        std=tuple(np.broadcast_to(config.get("image_std", 0.5) if normalizes else 1.0, 3).tolist()),
        interpolation="bilinear" if option(config, "resample", 2, 3) == 2 else "bicubic",
        rounding="transformers",
    )


def convert(config: dict[str, Any], preprocessor: dict[str, Any] | None, tensors: Weights) -> ViT:
    dino = option({"model_type": None} | config, "model_type", "vit", "dinov2") == "dinov2"
    option(config, "use_swiglu_ffn", False)
    option(config, "pruned_heads", {})
    tensors = _rename(tensors)
    if dino and "head.weight" in tensors:
        raise ValueError("Dinov2ForImageClassification is not implemented. Load its backbone.")
    classes = tensors["head.weight"].shape[-1] if "head.weight" in tensors else 0
    spec = zoo.vit_spec(
        img_size=config.get("image_size", 224),
        patch_size=config["patch_size"],
        in_chans=config.get("num_channels", 3),
        class_num=classes,
        embed_dim=config["hidden_size"],
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=config.get("mlp_ratio", 4),
        qkv_bias=config.get("qkv_bias", True),
        epsilon=config.get("layer_norm_eps", 1e-6 if dino else 1e-12),
    )
    names = config.get("id2label", {})
    spec = replace(
        spec,
        mlp_dim=spec.mlp_dim if dino else config["intermediate_size"],
        activation=option(config, "hidden_act", "gelu", "quick_gelu"),
        layer_scale=dino,
        any_size="crop" if dino else None,
        preprocessing=None if preprocessor is None else _preprocessing(preprocessor, spec.img_size),
        labels=tuple(names[str(index)] for index in range(classes)) if len(names) == classes else (),
    )
    return ViT(spec, tensors)
