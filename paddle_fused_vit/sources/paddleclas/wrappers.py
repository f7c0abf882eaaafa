"""A Paddle model as plain arrays: a ViT, stock or fused, alone or inside one of PaddleClas's wrappers."""

from dataclasses import replace
from typing import Any

from ...model import families
from ...model.head import HeadLayer
from ...model.spec import ViT, ViTSpec
from ..outputs import as_classifier, as_features
from ..overrides import Overrides
from ..tensors import take
from . import layer, probe
from .architecture import MARGIN_HEADS, check_head_reads_neck
from .checkpoint import as_prefix, choose_prefix, is_teacher, parent_prefix
from .config import Config
from .parts import has_hooks, head_layers_of, refuse


def _child(model: Any, name: str) -> Any:
    for key in filter(None, name.split(".")):
        model = model._sub_layers[key]
    return model


def _known_layers(owner: Any, at: str, names: list[str]) -> tuple[HeadLayer, ...]:
    head_layers = tuple(head_layer for name in names for head_layer in head_layers_of(_child(owner, name), name))
    for head_layer in head_layers:
        if head_layer.op == "custom":
            refuse(at + head_layer.name, f"only Paddle can run this {type(_child(owner, head_layer.name)).__name__}")
    return head_layers


def _vit_spec(vit: Any, at: str) -> ViTSpec:
    """With each head as it is now, in layers that need no Paddle."""
    if layer.is_fused(vit):
        if has_hooks(vit):
            refuse(at, "it has a forward hook, which would never run")
        for name, block in vit.blocks.named_children():
            if has_hooks(block):
                refuse(f"{at}blocks.{name}", "it has a forward hook, which would never run")
        for method in ("forward", "forward_features"):
            if (
                getattr(function := getattr(vit, method), "dygraph_function", function).__qualname__
                != f"FusedVisionTransformer.{method}"
            ):
                refuse(at, f"only Paddle can run its own {method}")

        def as_they_are(*names: str) -> tuple[HeadLayer, ...]:
            return tuple(HeadLayer("custom", name) for name in names)

        spec = replace(
            vit.spec,
            pool=as_they_are(*vit._pool),
            head=as_they_are(*vit._before_head, "head"),
            head_dist=as_they_are("head_dist") * vit.spec.distilled,
            neck=as_they_are(*vit._neck),
        )
    else:
        spec = layer.read_spec(vit, at)
        probe.check(vit, spec, at)

    def expand(head_layers: tuple[HeadLayer, ...]) -> tuple[HeadLayer, ...]:
        groups = (
            _known_layers(vit, at, [head_layer.name]) if head_layer.op == "custom" else (head_layer,)
            for head_layer in head_layers
        )
        return tuple(head_layer for group in groups for head_layer in group)

    spec = replace(
        spec, pool=expand(spec.pool), head=expand(spec.head), head_dist=expand(spec.head_dist), neck=expand(spec.neck)
    )
    return spec if len(spec.labels) == spec.class_num else replace(spec, labels=())


def _locate(model: Any, config: Config | None, prefix: str | None) -> str:
    layers = model.named_sublayers(include_self=True)
    found = [as_prefix(name) for name, part in layers if layer.is_stock(part) or layer.is_fused(part)]
    origin = f"This {type(model).__name__}"
    if prefix is not None or type(model).__name__ != "DistillationModel":
        return choose_prefix(found, prefix, origin)
    member = config.architecture(None).member if config and config.section else None
    at = choose_prefix(found, member or None, origin)
    if not member and (rivals := [n for n in model._sub_layers if not at.startswith(f"{n}.") and not is_teacher(n)]):
        raise ValueError(f"{origin} also holds {rivals[0]}. For its ViT, pass prefix={at!r}.")
    return at


def _rec_model_parts(model: Any, config: Config | None) -> tuple[list[str], bool]:
    """The sublayers after the backbone that the answer passes through, and whether it is logits."""
    if config and config.output_key == "backbone":
        return [], False
    neck = ["neck"] * (model.neck is not None)
    if model.head is None or type(model.head).__name__ in MARGIN_HEADS or (config and config.gives_features):
        return neck, False
    check_head_reads_neck(model.head_feature_from, bool(neck))
    return [*neck, "head"], True


def read(model: Any, config: Config | None, prefix: str | None, overrides: Overrides) -> ViT:
    at = _locate(model, config, prefix)
    vit = _child(model, at)
    spec, tensors = _vit_spec(vit, at), dict(vit.state_dict())
    owner_at = parent_prefix(at)
    owner = _child(model, owner_at)
    wrapper = type(owner).__name__ if at and as_prefix(prefix or "") != at else ""
    aesthetic = wrapper in ("Aesthetic_Score_Predictor", "FusedAestheticPredictor")
    for name, part in model.named_sublayers(include_self=True):
        encloses = part is not vit and at.startswith(as_prefix(name)) and as_prefix(name).startswith(prefix or "")
        if (
            encloses
            and type(part).__name__ not in ("RecModel", "DistillationModel")
            and not (aesthetic and part is owner)
        ):
            refuse(
                "", f"only Paddle can run the forward of {type(part).__name__}. For its ViT alone, pass prefix={at!r}"
            )

    def follower(name: str) -> tuple[HeadLayer, ...]:
        """A RecModel's head gets another name, since the ViT may have one too."""
        ours = "classifier" if name == "head" else name
        tensors.update({f"{ours}.{key}": tensor for key, tensor in _child(owner, name).state_dict().items()})
        head_layers = _known_layers(owner, owner_at, [name])
        return tuple(replace(head_layer, name=ours + head_layer.name.removeprefix(name)) for head_layer in head_layers)

    classifies = False
    if wrapper == "RecModel":
        parts, classifies = _rec_model_parts(owner, config)
        spec = replace(
            spec.computation, neck=spec.neck + tuple(head_layer for name in parts for head_layer in follower(name))
        )
    elif aesthetic:
        spec = replace(spec, head=(), neck=(*follower("fc_head"), families.NORMALIZE, *follower("mlp")))
    arrays = {name: probe.to_array(tensors[name]) for name in spec.weight_shapes()}
    result = ViT(spec, take(spec, arrays, "the model"))
    if wrapper == "RecModel":
        result = as_classifier(result) if classifies else as_features(result)
    return config.describe(result, overrides, prefix) if config else result
