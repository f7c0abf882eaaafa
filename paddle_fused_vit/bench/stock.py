"""PaddleClas's own model for a spec."""

import logging
from importlib.util import find_spec
from typing import Any

from ..model import families
from ..model.spec import ViT, ViTSpec
from .unavailable import UnavailableError

_CAE = {"enable_linear_eval": False, "model_key": "model", "model_ema": None}


def _arguments(name: str, spec: ViTSpec) -> dict[str, Any]:
    arguments: dict[str, Any] = {} if name.startswith("EVA") else {"class_num": spec.class_num}
    if spec.project:
        arguments |= {"return_embed": True, "return_mean_embed": spec.output_readout.mean}
    if name.startswith("cae"):
        arguments |= _CAE | {"init_values": float(spec.layer_scale), "use_rel_pos_bias": spec.relative_bias}
    return arguments


def _fits(name: str, spec: ViTSpec) -> bool:
    row = families.spec_of(name, **_arguments(name, spec))
    same = (row.weight_shapes(), row.scale, row.readout) == (spec.weight_shapes(), spec.scale, spec.readout)
    return same and name != families.AESTHETIC  # whose stock forward fails


def build_stock(vit: ViT, model: str | None = None) -> Any:
    """PaddleClas's own layer with these weights, in eval mode. Without a name, the first that fits."""
    name = next((name for name in ([families.find(model)] if model else families.ZOO) if _fits(name, vit.spec)), None)
    if name is None:
        raise UnavailableError(f"{model or 'no PaddleClas model'} {'does not run' if model else 'runs'} these weights")
    if find_spec("paddleclas") is None:
        raise UnavailableError("not installed: see the README's first two commands")
    import paddle
    from paddleclas.ppcls import arch

    logging.disable(logging.WARNING)  # its remarks on how it initialises heads
    stock = getattr(arch, name)(pretrained=False, **_arguments(name, vit.spec))
    stock.set_state_dict(dict(vit.weights))
    for layer in (stock, *stock.blocks.sublayers(), stock.norm):
        if isinstance(layer, paddle.nn.LayerNorm):
            layer._epsilon = vit.spec.epsilon  # hub weights bring their own
    stock.eval()
    return stock
