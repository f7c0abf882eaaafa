"""Recognises Paddle's and PaddleClas's own layers, by name: a clone and the wheel have distinct classes."""

from dataclasses import replace
from typing import Any, NoReturn

from ...model.head import HeadLayer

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


def is_traced(layer: Any) -> bool:
    return type(vars(layer).get("forward")).__name__.endswith("StaticFunction")


def expect(layer: Any, name: str, *kinds: str) -> str:
    if layer is None:
        refuse(name, "it is missing")
    if has_hooks(layer):
        refuse(name, "it has a forward hook, which would never run")
    found = kind(layer)
    if found not in kinds:
        if is_traced(layer):
            refuse(name, "it has been through to_static. Fuse it first, and trace the result")
        if found is None and any(base.__name__ in kinds for base in type(layer).__mro__):
            refuse(name, f"its forward is not that of the stock {kinds[0]}")
        refuse(name, f"it is a {type(layer).__name__}, not the stock {kinds[0]}")
    return found


def head_layers_of(layer: Any, name: str) -> tuple[HeadLayer, ...]:
    """What a head or neck computes in eval mode. Each part that we don't know is a custom one."""
    if has_hooks(layer):
        return (HeadLayer("custom", name),)
    if isinstance(getattr(layer, "head_layer", None), HeadLayer):
        inputs, outputs = layer.weight.shape if layer.head_layer.op == "linear" else (0, layer.head_layer.outputs)
        return (replace(layer.head_layer, name=name, inputs=inputs, outputs=outputs, bias=layer.bias is not None),)
    match kind(layer):
        case "Identity":
            return ()
        case "Dropout" if layer.mode == "upscale_in_train":
            return ()
        case "Linear":
            inputs, outputs = layer.weight.shape
            return (HeadLayer("linear", name, inputs, outputs, layer.bias is not None),)
        case "LayerNorm" if layer.weight is not None:
            return (HeadLayer("layer_norm", name, 0, layer.weight.shape[0], layer.bias is not None, layer._epsilon),)
        case "_BatchNormBase" if layer.weight is not None and layer.bias is not None:
            return (HeadLayer("batch_norm", name, outputs=layer.weight.shape[0], epsilon=layer._epsilon),)
        case "Tanh":
            return (HeadLayer("tanh", name),)
        case "FC":
            return head_layers_of(layer.fc, f"{name}.fc")
        case "BNNeck":
            return (HeadLayer("flatten", f"{name}.flatten"), *head_layers_of(layer.feat_bn, f"{name}.feat_bn"))
        case "MLP":
            return head_layers_of(layer.layers, f"{name}.layers")
        case "Sequential":
            return tuple(
                head_layer
                for key, part in layer._sub_layers.items()
                for head_layer in head_layers_of(part, f"{name}.{key}")
            )
    return (HeadLayer("custom", name),)
