"""The precisions that can be asked for. docs/precision.md says what each computes."""

from typing import Any

from ..choices import check_choice

PRECISIONS = ("auto", "fp32", "bf16x3", "bf16", "fp16", "int8", "weight_only_int8", "weight_only_int4")


def check_precision(precision: str) -> str:
    return check_choice("precision", precision, PRECISIONS)


def is_quantized(precision: str) -> bool:
    return "int" in precision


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
