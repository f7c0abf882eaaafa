"""Calls of the op that computes, the same in eager and static graphs."""

from collections.abc import Callable
from typing import Any, TypeVar

import paddle

from ..native import core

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
    if isinstance(x, paddle.base.framework.Variable) and not paddle.framework.use_pir_api():
        raise RuntimeError(
            "The fused ops can't go into a graph of Paddle's old kind, which FLAGS_enable_pir_api=0 asks for. "
            "Unset it, and the model is saved as a .json graph. For ONNX, use export_onnx."
        )
    if not isinstance(x, paddle.Tensor | paddle.pir.Value):
        raise TypeError(
            f"The input must be a paddle.Tensor, but got {type(x).__name__}. Convert it with paddle.to_tensor."
        )
    if x.dtype not in FLOATS:
        raise ValueError(f"The input must be float32, float16 or bfloat16, but got {dtype_name(x)}.")


def cast(x: paddle.Tensor, dtype: Any) -> paddle.Tensor:
    return x if x.dtype == dtype else x.astype(dtype)


def _trainable(*tensors: Any) -> Any:
    return next((tensor for tensor in tensors if tensor is not None and not tensor.stop_gradient), tensors[0])


def run_program(
    text: str,
    x: paddle.Tensor,
    weights: list[paddle.Tensor],
    out_shape: list[int],
    positions: paddle.Tensor | None = None,
    own_weights: bool = False,
) -> paddle.Tensor:
    """A static graph needs `out_shape`, with -1 where that is open. `own_weights` are a model's parameters."""
    arguments = (x, _trainable(x, positions, *weights), weights, positions, text, out_shape, own_weights)
    return paddle._C_ops._run_custom_op("fused_vit_program", *arguments)[0]


def in_parts(
    run: Callable[[paddle.Tensor], paddle.Tensor], images: paddle.Tensor, flops: int, axis: int
) -> paddle.Tensor:
    """Python sees Ctrl-C only between ops, so a long batch goes in parts of a few seconds at most.

    `flops` are those of one image, and `axis` is the batch in the result.
    """
    size = core.num_threads() * max(3, int(1e11 // flops))
    if paddle.in_dynamic_mode() and images.ndim == 4 and images.shape[0] > size and images.place.is_cpu_place():
        return paddle.concat([run(images[start : start + size]) for start in range(0, images.shape[0], size)], axis)
    return run(images)
