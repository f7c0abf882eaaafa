"""The text that tells the core what to compute. Saved static models hold it; see docs/design.md."""

from collections.abc import Iterable
from typing import Any

from .spec import ViTSpec

FORMAT = 1
PRECISIONS = ("auto", "fp32", "bf16x3", "bf16", "fp16", "int8", "weight_only_int8", "weight_only_int4")


def check_precision(precision: str) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {', '.join(PRECISIONS)}, but got {precision!r}.")
    return precision


def pop_precision(arguments: dict[str, Any]) -> str:
    """Takes `precision` out of a model's arguments, or the two that PaddleClas's fused_vit branch has."""
    precision, quant_type = arguments.pop("precision", "auto"), arguments.pop("quant_type", "weight_only_int8")
    if not arguments.pop("use_weight_only", False):
        return check_precision(precision)
    if quant_type not in ("weight_only_int8", "weight_only_int4"):
        raise ValueError(f"quant_type must be weight_only_int8 or weight_only_int4, but got {quant_type!r}.")
    if precision not in ("auto", quant_type):
        raise ValueError(f"use_weight_only asks for {quant_type}, but precision is {precision!r}. Pass one of them.")
    return str(quant_type)


def describe(op: str, precision: str, weights: Iterable[str], **options: object) -> str:
    fields = {"format": FORMAT, "op": op, "precision": check_precision(precision), **options}
    fields["weights"] = ",".join(weights)
    return " ".join(f"{key}={value}" for key, value in fields.items() if value is not None)


def parse_description(description: str, origin: object) -> dict[str, Any]:
    fields = dict(field.partition("=")[::2] for field in description.split())
    if (version := fields.get("format")) != str(FORMAT):
        raise ValueError(
            f"{origin} is in format {version}, but this paddle_fused_vit reads format {FORMAT}. Upgrade it."
        )
    return fields


def packed_names(spec: ViTSpec) -> list[str]:
    """The encoder's weights, in the order that its description gives. pos_embed goes apart."""
    return [name for name in spec.encoder_shapes() if name != "pos_embed"]


def is_quantized(precision: str) -> bool:
    return "int" in precision


def describe_encoder(spec: ViTSpec, precision: str, weights: Iterable[str] | None = None) -> str:
    height, width = (None, None) if spec.any_size else spec.img_size
    return describe(
        "encoder",
        precision,
        packed_names(spec) if weights is None else weights,
        height=height,
        width=width,
        heads=spec.num_heads,
        scale=spec.scale,
        epsilon=spec.epsilon,
        pre_epsilon=spec.pre_norm_epsilon,
        activation=spec.activation,
    )
