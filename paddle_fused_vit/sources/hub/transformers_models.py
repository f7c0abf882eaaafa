"""ViT and DINOv2 as the transformers library saves them."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from ...model import families
from ...model.arrays import Array, Weights
from ...model.processing import Postprocessing, pair
from ...model.spec import ViT
from ...notice import notify
from ..labels import if_they_fit, to_names
from ..options import option

# Where there are two forms, the second is that of transformers 5.
_RENAMES = {
    r"^(vit|dinov2)\.": "",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.cls_token": "cls_token",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"^classifier\.": "head.",
    r"attention\.(?:attention\.(q|k|v)(?:uery|ey|alue)|(q|k|v)_proj)\.": r"attn.\1\2.",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"gamma_\1",
}


def _rename(tensors: Weights) -> dict[str, Array]:
    renamed, stored_as = {}, dict[str, str]()
    for stored, array in tensors.items():
        name = stored
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        if stored_as.setdefault(name, stored) != stored:
            raise ValueError(f"A plain ViT has no place for both {stored_as[name]} and {stored}.")
        renamed[name] = array.T if array.ndim == 2 else array
    for query in [name for name in renamed if re.search(r"\.attn\.q\.(weight|bias)$", name)]:
        parts = [renamed.pop(query.replace(".q.", f".{part}.")) for part in "qkv"]
        renamed[query.replace(".q.", ".qkv.")] = np.concatenate([part.T for part in parts]).T
    return renamed


def _without_pretraining_parts(tensors: dict[str, Array]) -> dict[str, Array]:
    """The token that stands for a masked patch, and the pooler, which transformers' own classifier drops."""
    if "pooler.dense.weight" in tensors:
        notify("The features are the class token, last_hidden_state[:, 0]. ViTModel's pooler is not applied.")
    unused = ("embeddings.mask_token", "pooler.dense.weight", "pooler.dense.bias")
    return {name: array for name, array in tensors.items() if name not in unused}


def _check_classifier(config: dict[str, Any]) -> None:
    """A class of the user's own may pool in any way, which its tensors don't show."""
    stock = "ViTForImageClassification"
    if (name := (config.get("architectures") or [stock])[0]) != stock:
        raise ValueError(
            f"Only its own code can run a {name}. If it computes what {stock} does, "
            "put that name under architectures in config.json."
        )


def postprocessing(config: dict[str, Any], classes: int) -> Postprocessing:
    """As the image-classification pipeline decides it."""
    problem = option(
        config, "problem_type", None, "single_label_classification", "multi_label_classification", "regression"
    )
    if problem == "regression":
        return Postprocessing("none")
    return Postprocessing("sigmoid" if problem == "multi_label_classification" or classes == 1 else "softmax")


def convert(config: dict[str, Any], tensors: Weights) -> ViT:
    dino = option({"model_type": None} | config, "model_type", "vit", "dinov2") == "dinov2"
    option(config, "use_swiglu_ffn", False)
    option(config, "pruned_heads", {})
    option(config, "auto_map", None, {})
    tensors = _without_pretraining_parts(_rename(tensors))
    if dino and "head.weight" in tensors:
        raise ValueError("Dinov2ForImageClassification is not implemented. Load its backbone.")
    classes = tensors["head.weight"].shape[-1] if "head.weight" in tensors else 0
    if classes:
        _check_classifier(config)
    spec = families.vit_spec(
        img_size=config.get("image_size", 224),
        patch_size=pair(config["patch_size"])[0],  # one that is not square shows in the weights' shape
        in_chans=config.get("num_channels", 3),
        class_num=classes,
        embed_dim=config["hidden_size"],
        depth=config["num_hidden_layers"],
        num_heads=config["num_attention_heads"],
        mlp_ratio=config.get("mlp_ratio", 4),
        qkv_bias=config.get("qkv_bias", True),
        epsilon=config.get("layer_norm_eps", 1e-6 if dino else 1e-12),
    )
    names = config.get("id2label")
    spec = replace(
        spec,
        mlp_dim=spec.mlp_dim if dino else config["intermediate_size"],
        activation=option(config, "hidden_act", "gelu", "quick_gelu"),
        layer_scale=dino,
        any_size="crop" if dino else None,
        postprocessing=postprocessing(config, classes) if classes else None,
        labels=if_they_fit(to_names(names, "id2label"), classes, "id2label") if names and classes else (),
    )
    return ViT(spec, tensors)
