"""PaddleClas's own model for a spec."""

import logging
from importlib.util import find_spec
from typing import Any

from .. import zoo
from ..spec import ViT, ViTSpec
from .case import UnavailableError

_CAE = {"enable_linear_eval": False, "model_key": "model", "model_ema": None}


def _arguments(name: str, spec: ViTSpec) -> dict[str, Any]:
    arguments: dict[str, Any] = {} if name.startswith("EVA") else {"class_num": spec.class_num}
    if spec.project:
        arguments |= {"return_embed": True, "return_mean_embed": spec.output_readout.mean}
    if name.startswith("cae"):
        arguments |= _CAE | {"init_values": float(spec.layer_scale), "use_rel_pos_bias": spec.relative_bias}
    return arguments


def _fits(name: str, spec: ViTSpec) -> bool:
    row = zoo.spec_of(name, **_arguments(name, spec))
    same = (row.weight_shapes(), row.scale, row.readout) == (spec.weight_shapes(), spec.scale, spec.readout)
    return same and name != zoo.AESTHETIC  # whose stock forward fails


def build_stock(vit: ViT, model: str | None) -> Any:
    name = next((name for name in ([zoo.find(model)] if model else zoo.ZOO) if _fits(name, vit.spec)), None)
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
