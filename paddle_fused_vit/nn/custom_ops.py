"""Calls of the two custom ops, the same in eager and static graphs."""

from collections.abc import Callable
from typing import Any, TypeVar

import paddle

from . import glue
from .watch import watch

FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def untraced(function: _Function) -> _Function:
    """Has to_static call the function as it is, not translate it or split the graph there."""
    marker = getattr(paddle.jit, "marker", None)  # from Paddle 3.1
    return marker.unified(function) if marker else paddle.jit.not_to_static(function)


def dtype_name(tensor: paddle.Tensor) -> str:
    return str(tensor.dtype).rpartition(".")[2].lower()


def is_float_tensor(x: Any) -> bool:
    return isinstance(x, paddle.Tensor | paddle.pir.Value) and x.dtype in FLOATS


def check_input(x: Any) -> None:
    if not isinstance(x, paddle.Tensor | paddle.pir.Value):
        raise TypeError(
            f"The input must be a paddle.Tensor, but got {type(x).__name__}. Convert it with paddle.to_tensor."
        )
    if x.dtype not in FLOATS:
        raise ValueError(f"The input must be float32, float16 or bfloat16, but got {dtype_name(x)}.")


def cast(x: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


@untraced
def encoder(
    images: paddle.Tensor,
    weights: list[paddle.Tensor],
    positions: paddle.Tensor | None,
    description: str,
    readout: list[int],
    out_shape: list[int],
) -> paddle.Tensor:
    glue.load()
    watch(weights, cast=True)
    return paddle._C_ops._run_custom_op(
        "fused_vit_encoder", images, weights, positions, description, readout, out_shape
    )[0]


@untraced
def stage(x: paddle.Tensor, weights: list[paddle.Tensor], description: str) -> paddle.Tensor:
    glue.load()
    watch(weights)
    return paddle._C_ops._run_custom_op("fused_vit_stage", x, weights, description)[0]
