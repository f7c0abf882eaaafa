"""A Paddle model as plain arrays: a ViT, stock or fused, alone or inside one of PaddleClas's wrappers."""

from dataclasses import replace
from typing import Any

from .. import zoo
from ..spec import Step, ViT, ViTSpec
from . import layer, probe
from .checkpoint import choose_prefix
from .parts import has_hooks, refuse, steps_of
from .tensors import take


def _child(model: Any, name: str) -> Any:
    for key in filter(None, name.split(".")):
        model = model._sub_layers[key]
    return model


def _known_steps(owner: Any, at: str, names: list[str]) -> tuple[Step, ...]:
    steps = tuple(step for name in names for step in steps_of(_child(owner, name), name))
    for step in steps:
        if step.op == "custom":
            refuse(at + step.name, f"only Paddle can run this {type(_child(owner, step.name)).__name__}")
    return steps


def _vit_spec(vit: Any, at: str) -> ViTSpec:
    """With each head as it is now, in steps that need no Paddle."""
    if layer.is_fused(vit):
        if has_hooks(vit):
            refuse(at, "it has a forward hook, which would never run")
        for method in ("forward", "forward_features"):
            if (
                getattr(function := getattr(vit, method), "dygraph_function", function).__qualname__
                != f"FusedVisionTransformer.{method}"
            ):
                refuse(at, f"only Paddle can run its own {method}")

        def as_they_are(*names: str) -> tuple[Step, ...]:
            return tuple(Step("custom", name) for name in names)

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

    def expand(steps: tuple[Step, ...]) -> tuple[Step, ...]:
        groups = (_known_steps(vit, at, [step.name]) if step.op == "custom" else (step,) for step in steps)
        return tuple(step for group in groups for step in group)

    spec = replace(
        spec, pool=expand(spec.pool), head=expand(spec.head), head_dist=expand(spec.head_dist), neck=expand(spec.neck)
    )
    return spec if len(spec.labels) == spec.class_num else replace(spec, labels=())


def read(model: Any, prefix: str | None) -> ViT:
    layers = model.named_sublayers(include_self=True)
    found = [name and f"{name}." for name, part in layers if layer.is_stock(part) or layer.is_fused(part)]
    at = choose_prefix(found, prefix, f"This {type(model).__name__}")
    vit = _child(model, at)
    spec, tensors = _vit_spec(vit, at), dict(vit.state_dict())
    outside = at.rstrip(".").rpartition(".")[0]
    owner, owner_at = _child(model, outside), outside and f"{outside}."
    wrapper = type(owner).__name__ if at else ""
    after: list[str] = []
    if wrapper == "RecModel":
        after = ["neck"] if owner.neck is not None else []
        neck = spec.neck + _known_steps(owner, owner_at, after)
        spec = replace(spec, neck=neck, preprocessing=zoo.retrieval_preprocessing(spec.img_size))
    elif wrapper in ("Aesthetic_Score_Predictor", "FusedAestheticPredictor"):
        after = ["fc_head", "mlp"]
        projection, scorer = (_known_steps(owner, owner_at, [name]) for name in after)
        settings = zoo.spec_of(zoo.AESTHETIC).preprocessing
        spec = replace(spec, head=(), neck=(*projection, zoo.NORMALIZE, *scorer), preprocessing=settings)
    unknown = (
        type(part).__name__
        for name, part in model.named_sublayers(include_self=True)
        if at.startswith(name and f"{name}.") and part is not vit and not (after and part is owner)
    )
    for name in unknown:
        if name not in ("RecModel", "DistillationModel") and prefix is None:
            refuse("", f"only Paddle can run the forward of {name}. For its ViT alone, pass prefix={at!r}")
    for name in after:
        tensors |= {f"{name}.{key}": tensor for key, tensor in _child(owner, name).state_dict().items()}
    arrays = {name: probe.to_array(tensors[name]) for name in spec.weight_shapes()}
    return ViT(spec, take(spec, arrays, "the model"))
