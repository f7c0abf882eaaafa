"""fuse: the whole of each ViT that we know, and of anything else the standard blocks."""

import copy
from typing import Any

from paddle import nn

from ..model.precision import check_precision
from ..model.spec import ViTSpec
from ..notice import notify
from ..sources.paddleclas import layer, probe
from ..sources.paddleclas.parts import is_traced
from .block_reading import looks_like_a_block
from .blockwise import FusedBlock, fuse_blocks
from .holders import Holder
from .layer import FusedVisionTransformer
from .parts import Part


def fuse(model: nn.Layer, precision: str = "auto", *, dynamic_img_size: bool = False) -> nn.Layer:
    """A copy of `model` that runs on the fused kernels. `model` is untouched.

    Each PaddleClas ViT in it becomes one op. Of any other transformer, each standard pre-norm block does, and a
    warning says how many. Raises ValueError if nothing can be fused.
    """
    check_precision(precision)
    if not isinstance(model, nn.Layer):
        raise TypeError(f"fuse takes a paddle.nn.Layer, but got {type(model).__name__}. For a file, use load.")
    # deepcopy puts each fused layer wherever the model refers to the stock one, and keeps sharing.
    copies: dict[int, Any] = {}
    refusals: list[ValueError] = []
    for name, part in reversed(list(model.named_sublayers(include_self=True))):
        if layer.is_stock(part):
            try:
                spec = _read_vit(part, name and f"{name}.")
            except ValueError as error:
                if any(map(is_traced, part.sublayers(include_self=True))):
                    raise
                refusals.append(error)
            else:
                copies[id(part)] = _fuse_vit(part, spec, precision, copies)
    fused = copy.deepcopy(model, copies)

    parts = fused.sublayers(include_self=True)
    whole = list(filter(layer.is_fused, parts))
    blocks = [part for part in parts if looks_like_a_block(part) and not isinstance(part, Holder)]
    for vit in whole:
        vit._packing.precision = precision
        if dynamic_img_size:
            vit._take_any_size()
    only_fused_before = blocks and all(isinstance(block, FusedBlock) for block in blocks)
    count = fuse_blocks(blocks, precision)
    if not (whole or count):
        raise (
            refusals[0]
            if refusals
            else ValueError(
                f"This {type(model).__name__} holds no plain ViT of PaddleClas and no standard pre-norm block, "
                "so there is nothing to fuse."
            )
        )
    if dynamic_img_size and (refusals or not whole):
        raise ValueError(
            "A ViT in this model can't be fused whole, so its own code decides the image size. "
            "Leave out dynamic_img_size."
        )
    if (blocks or refusals) and not only_fused_before:
        notify(_report(type(model).__name__, count, len(blocks), refusals))
    return fused


def _report(model: str, count: int, blocks: int, refusals: list[ValueError]) -> str:
    reasons = "".join(f" {error}" for error in refusals)
    return f"Fused {count} of the {blocks} blocks of this {model} one by one, and left the rest as it is.{reasons}"


def _read_vit(vit: nn.Layer, at: str) -> ViTSpec:
    spec = layer.read_spec(vit, at)
    probe.check(vit, spec, at)
    return spec


def _fuse_vit(vit: nn.Layer, spec: ViTSpec, precision: str, copies: dict[int, Any]) -> FusedVisionTransformer:
    custom = {head_layer.name for head_layer in spec.head_layers if head_layer.op == "custom"}
    state, sublayers = vit.state_dict(), dict(vit.named_sublayers())
    parts = {name: state[name] for name in spec.weight_shapes()} | {name: sublayers[name] for name in custom}
    copied = {name: copy.deepcopy(part, copies) for name, part in parts.items()}
    fused = FusedVisionTransformer.from_spec(spec, copied, precision)
    for name, part in fused.named_sublayers():
        if isinstance(part, Part) and name in sublayers:  # for a wrapper that also refers to it directly
            copies[id(sublayers[name])] = part
    # Whatever else the user has hung on the ViT comes along, so that no weight is lost.
    for key in dict.fromkeys(name.partition(".")[0] for name in state):
        if not hasattr(fused, key):
            member = copy.deepcopy(getattr(vit, key), copies)
            fused.register_buffer(key, member) if key in vit._buffers else setattr(fused, key, member)
    fused.train() if vit.training else fused.eval()
    for name in custom:
        for ours, theirs in zip(copied[name].sublayers(True), sublayers[name].sublayers(True), strict=True):
            ours.training = theirs.training
    return fused
