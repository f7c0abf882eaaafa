import copy
from typing import Any

from paddle import nn

from ..description import check_precision
from ..sources.paddleclas import layer, probe
from .layer import FusedVisionTransformer


def fuse(model: nn.Layer, precision: str = "auto") -> nn.Layer:
    """A copy of `model` in which each PaddleClas ViT runs on the fused kernels. `model` is untouched.

    Raises ValueError, naming the part, for a ViT that computes anything but what the stock one does.
    """
    check_precision(precision)
    if not isinstance(model, nn.Layer):
        raise TypeError(f"fuse takes a paddle.nn.Layer, but got {type(model).__name__}. For a file, use load.")
    # deepcopy puts each fused layer wherever the model refers to the stock one, and keeps sharing.
    copies: dict[int, Any] = {}
    for name, part in reversed(list(model.named_sublayers(include_self=True))):
        if layer.is_stock(part):
            copies[id(part)] = _fuse_vit(part, name and f"{name}.", precision, copies)
    if not copies and not any(map(layer.is_fused, model.sublayers(include_self=True))):
        raise ValueError(f"This {type(model).__name__} holds no plain ViT of PaddleClas, so there is nothing to fuse.")
    fused = copy.deepcopy(model, copies)
    for part in filter(layer.is_fused, fused.sublayers(include_self=True)):
        part._use_precision(precision)
    return fused


def _fuse_vit(vit: nn.Layer, at: str, precision: str, copies: dict[int, Any]) -> FusedVisionTransformer:
    spec = layer.read_spec(vit, at)
    probe.check(vit, spec, at)
    custom = {step.name for step in spec.steps if step.op == "custom"}
    state, sublayers = vit.state_dict(), dict(vit.named_sublayers())
    parts = {name: state[name] for name in spec.weight_shapes()} | {name: sublayers[name] for name in custom}
    copied = {name: copy.deepcopy(part, copies) for name, part in parts.items()}
    fused = FusedVisionTransformer.from_spec(spec, copied, precision)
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
