"""Recognises Paddle's and PaddleClas's own layers, by name: a clone and the wheel have distinct classes."""

from dataclasses import replace
from typing import Any, NoReturn

from ...spec import Step

_STOCK_FILES = ("vision_transformer", "distilled_vision_transformer", "foundation_vit", "cae")
_GEAR_FILES = ("fc", "bnneck", "foundation_vit_variant")


def refuse(name: str, reason: str) -> NoReturn:
    raise ValueError(f"Can't reproduce {name.rstrip('.') or 'the model'}: {reason}.")


def kind(layer: Any, method: str = "forward") -> str | None:
    """The stock class whose method the layer runs, or None if it is someone else's."""
    function = getattr(type(layer), method, None)
    module = getattr(function, "__module__", None) or ""
    stock = module.startswith("paddle.nn.") or module.rpartition(".")[2] in _STOCK_FILES + _GEAR_FILES
    if not stock or method in vars(layer) or (hasattr(function, "__wrapped__") and not module.startswith("paddle.nn.")):
        return None
    return str(function.__qualname__).partition(".")[0]  # type: ignore[union-attr]


def has_hooks(layer: Any) -> bool:
    return bool(layer._forward_pre_hooks or layer._forward_post_hooks)


def expect(layer: Any, name: str, *kinds: str) -> str:
    if layer is None:
        refuse(name, "it is missing")
    if has_hooks(layer):
        refuse(name, "it has a forward hook, which would never run")
    found = kind(layer)
    if found not in kinds:
        if type(vars(layer).get("forward")).__name__.endswith("StaticFunction"):
            refuse(name, "it has been through to_static. Fuse it first, and trace the result")
        if found is None and any(base.__name__ in kinds for base in type(layer).__mro__):
            refuse(name, f"its forward is not that of the stock {kinds[0]}")
        refuse(name, f"it is a {type(layer).__name__}, not the stock {kinds[0]}")
    return found


def steps_of(layer: Any, name: str) -> tuple[Step, ...]:
    """What a head or neck computes in eval mode. Each part that we don't know is a custom step."""
    if has_hooks(layer):
        return (Step("custom", name),)
    if isinstance(getattr(layer, "step", None), Step):
        inputs, outputs = layer.weight.shape if layer.step.op == "linear" else (0, layer.step.outputs)
        return (replace(layer.step, name=name, inputs=inputs, outputs=outputs, bias=layer.bias is not None),)
    match kind(layer):
        case "Identity":
            return ()
        case "Dropout" if layer.mode == "upscale_in_train":
            return ()
        case "Linear":
            inputs, outputs = layer.weight.shape
            return (Step("linear", name, inputs, outputs, layer.bias is not None),)
        case "LayerNorm" if layer.weight is not None:
            return (Step("layer_norm", name, 0, layer.weight.shape[0], layer.bias is not None, layer._epsilon),)
        case "_BatchNormBase" if layer.weight is not None and layer.bias is not None:
            return (Step("batch_norm", name, outputs=layer.weight.shape[0], epsilon=layer._epsilon),)
        case "Tanh":
            return (Step("tanh", name),)
        case "FC":
            return steps_of(layer.fc, f"{name}.fc")
        case "BNNeck":
            return (Step("flatten", f"{name}.flatten"), *steps_of(layer.feat_bn, f"{name}.feat_bn"))
        case "MLP":
            return steps_of(layer.layers, f"{name}.layers")
        case "Sequential":
            return tuple(step for key, part in layer._sub_layers.items() for step in steps_of(part, f"{name}.{key}"))
    return (Step("custom", name),)
