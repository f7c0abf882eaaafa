"""Reads the spec of a stock PaddleClas ViT from its layers, and names whatever is not stock."""

from dataclasses import replace
from typing import Any

from ...model.head import PATCH_MEAN, HeadLayer, Readout
from ...model.processing import pair
from ...model.spec import ViTSpec
from ..tensors import misfits
from .parts import expect, has_hooks, head_layers_of, kind, refuse

_ROOTS = ("VisionTransformer", "DistilledVisionTransformer")


def is_stock(layer: Any) -> bool:
    return any(base.__name__ in _ROOTS for base in type(layer).__mro__)


def is_fused(layer: Any) -> bool:
    return isinstance(getattr(layer, "spec", None), ViTSpec)


def _part(parent: Any, at: str, key: str, *kinds: str) -> Any:
    layer: Any = getattr(parent, key, None)
    expect(layer, at + key, *kinds)
    if kind(layer) == "Dropout" and layer.p and layer.mode != "upscale_in_train":
        refuse(at + key, f"its mode {layer.mode} scales values in inference")
    return layer


def _block_fields(block: Any, at: str) -> dict[str, Any]:
    expect(block, at, "Block")
    attention, mlp = _part(block, at, "attn", "Attention"), _part(block, at, "mlp", "Mlp")
    _part(block, at, "drop_path", "DropPath", "Identity")
    for parent, name, linears, dropouts in (
        (attention, "attn.", ("qkv", "proj"), ("attn_drop", "proj_drop")),
        (mlp, "mlp.", ("fc1", "fc2"), ("drop",)),
    ):
        for key in linears:
            _part(parent, at + name, key, "Linear")
        for key in dropouts:
            _part(parent, at + name, key, "Dropout", "Identity")
    act = _part(mlp, at + "mlp.", "act", "GELU", "QuickGELU")
    if getattr(act, "_approximate", False) not in (False, "none"):
        refuse(at + "mlp.act", "it is GELU's tanh approximation, not the erf form")
    epsilon, second = (_part(block, at, key, "LayerNorm")._epsilon for key in ("norm1", "norm2"))
    if second != epsilon:
        refuse(at + "norm2", f"its epsilon is {second}, but that of norm1 is {epsilon}")
    head_size = attention.qkv.weight.shape[0] // attention.num_heads
    has_q_bias = getattr(attention, "q_bias", None) is not None
    return {
        "num_heads": attention.num_heads,
        "scale": head_size**-0.5 if getattr(attention, "use_fused_attn", False) else float(attention.scale),
        "mlp_dim": mlp.fc1.weight.shape[1],
        "epsilon": epsilon,
        "activation": "gelu" if kind(act) == "GELU" else "quick_gelu",
        "qkv_bias": "qv" if has_q_bias else "none" if attention.qkv.bias is None else "qkv",
        "layer_scale": getattr(block, "gamma_1", None) is not None,
        "relative_bias": getattr(attention, "relative_position_bias_table", None) is not None,
    }


def _encoder_spec(vit: Any, at: str) -> ViTSpec:
    blocks = [_block_fields(block, f"{at}blocks.{index}.") for index, block in enumerate(vit.blocks)]
    if not blocks:
        refuse(at + "blocks", "there are none")
    for index, fields in enumerate(blocks):
        for key in (key for key in fields if fields[key] != blocks[0][key]):
            refuse(f"{at}blocks.{index}", f"its {key} is {fields[key]}, but that of blocks.0 is {blocks[0][key]}")
    embed = _part(vit, at, "patch_embed", "PatchEmbed")
    convolution = _part(embed, at + "patch_embed.", "proj", "Conv2D")
    _part(vit, at, "pos_drop", "Dropout", "Identity")
    norm = _part(vit, at, "norm", "LayerNorm", "Identity")
    if getattr(norm, "_epsilon", blocks[0]["epsilon"]) != blocks[0]["epsilon"]:
        refuse(at + "norm", f"its epsilon is {norm._epsilon}, but that of the blocks is {blocks[0]['epsilon']}")
    pre_norm = _part(vit, at, "ln_pre", "LayerNorm", "Identity") if hasattr(vit, "ln_pre") else None
    shared_bias = getattr(vit, "rel_pos_bias", None) is not None
    if shared_bias:
        _part(vit, at, "rel_pos_bias", "RelativePositionBias")
    dim, channels, patch, _ = convolution.weight.shape
    return ViTSpec(
        img_size=pair(embed.img_size),
        patch_size=patch,
        in_chans=channels,
        embed_dim=dim,
        depth=len(blocks),
        patch_bias=convolution.bias is not None,
        prefix_tokens=tuple(name for name in ("cls_token", "dist_token") if getattr(vit, name, None) is not None),
        pos_embed=vit.pos_embed is not None,
        pre_norm_epsilon=getattr(pre_norm, "_epsilon", None),
        shared_relative_bias=shared_bias,
        final_norm=kind(norm) == "LayerNorm",
        **blocks[0],
    )


def _simple(layer: Any, name: str) -> tuple[HeadLayer, ...]:
    """Anything but one known layer stays as it is, so that it also trains as it did."""
    return (
        head_layers_of(layer, name)
        if kind(layer) in ("Linear", "LayerNorm", "Identity")
        else (HeadLayer("custom", name),)
    )


def _foundation_head(head: Any, pools: bool) -> tuple[HeadLayer, ...]:
    known = kind(head) == "Head" and not has_hooks(head) and head.fc_norm is None
    if known and kind(head.fc_head) != "Identity":
        return _simple(head.fc_head, "head.fc_head")
    if known and pools and not (head.return_all_tokens or head.return_patch_tokens):
        return (HeadLayer("mean" if head.return_tokens_mean else "first", "head.pool"),)
    return _simple(head, "head")


def _foundation_spec(vit: Any, spec: ViTSpec) -> ViTSpec:
    # Stock's forward reads these globals, which the foundation model that was built last has set.
    module = type(vit).forward.__globals__
    first = int(module["_model_size"] in module["_model_diff"].get("remove_cls_token_in_forward", ()))
    pools = getattr(vit, "hugging_face_framework", False) or not vit.return_embed
    head = _foundation_head(vit.head, pools)
    if getattr(vit, "feature_frame", False):
        head = (HeadLayer("flatten", "flatten"), HeadLayer("custom", "feature"), *head)
    proj = getattr(vit, "proj", None)
    spec = replace(
        spec,
        foundation=True,
        any_size="pad" if not (spec.relative_bias or spec.shared_relative_bias) else None,
        readout=Readout(first, int(pools)),
        head=head,
        proj_dim=0 if proj is None else proj.shape[-1],
        project=proj is not None and isinstance(vit.head, module["Identity"]),
    )
    if not getattr(vit, "return_mean_embed", False):
        return spec
    if head or pools:
        return replace(spec, neck=(HeadLayer("mean", "mean"),))
    return replace(spec, head_readout=Readout(first, 0, mean=True))


def read_spec(vit: Any, at: str) -> ViTSpec:
    """`at` is the ViT's own name in its model, with a dot, for messages."""
    expect(vit, at, *_ROOTS)
    if kind(vit, "forward_features") not in _ROOTS:
        refuse(at, "its forward_features is not the stock one")
    spec = _encoder_spec(vit, at)
    if hasattr(vit, "return_embed"):
        spec = _foundation_spec(vit, spec)
    elif getattr(vit, "fc_norm", None) is not None:
        pool = head_layers_of(_part(vit, at, "fc_norm", "LayerNorm"), "fc_norm")
        spec = replace(spec, readout=PATCH_MEAN, pool=pool, head=_simple(vit.head, "head"))
    else:
        spec = replace(spec, readout=Readout(0, 2 if spec.distilled else 1), head=_simple(vit.head, "head"))
    if spec.distilled:
        spec = replace(spec, head_dist=_simple(vit.head_dist, "head_dist"))
    if problems := misfits(spec, vit.state_dict()):
        refuse(at, problems[0])
    return spec
