"""Paddle parameters for a spec's weights, on the current device and in the default dtype."""

from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle.base.framework import EagerParamBase

from ..model.arrays import Shape, Weights
from ..model.layers import INDEX_SUFFIX, relative_position_index
from ..model.spec import ViTSpec
from .custody import OwnReference
from .custom_ops import cast


class _CastingSetValue:
    """Stands in for one parameter's set_value. Copies of the parameter come without it."""

    def __init__(self, parameter: paddle.Tensor) -> None:
        self._parameter = OwnReference(parameter)

    def __call__(self, value: Any) -> None:
        parameter = self._parameter()
        assert parameter is not None
        if parameter.dtype != paddle.float32:
            value = paddle.to_tensor(value).astype(parameter.dtype)
        type(parameter).set_value(parameter, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def accept_float32(parameters: Iterable[paddle.Tensor]) -> None:
    """So that a 16-bit model loads stock weights, also through a parent's set_state_dict."""
    for parameter in parameters:
        vars(parameter)["set_value"] = _CastingSetValue(parameter)


def from_tensor(tensor: paddle.Tensor) -> paddle.Tensor:
    """A parameter that shares the tensor's memory."""
    parameter = EagerParamBase(tensor.shape, tensor.dtype)
    tensor._share_buffer_to(parameter)
    return parameter


def _fresh(name: str, shape: Shape) -> paddle.Tensor:
    if len(shape) > 1:
        return paddle.uniform(shape, "float32", -0.035, 0.035)  # stock's deviation of 0.02
    return paddle.full(shape, 0 if name.endswith("bias") else 1, "float32")


def _parameter(tensor: paddle.Tensor) -> paddle.Tensor:
    return from_tensor(cast(tensor, getattr(paddle, paddle.get_default_dtype())))


def create_fresh(shapes: Mapping[str, Shape]) -> dict[str, paddle.Tensor]:
    return {name: _parameter(_fresh(name, shape)) for name, shape in shapes.items()}


def create(spec: ViTSpec, weights: Weights) -> dict[str, paddle.Tensor]:
    """Whatever `weights` lacks starts as in an untrained model."""
    tensors = {}
    for name, shape in spec.weight_shapes().items():
        if name.endswith(INDEX_SUFFIX):
            tensors[name] = paddle.to_tensor(weights.get(name, relative_position_index(spec.grid)))
        else:
            tensors[name] = _parameter(paddle.to_tensor(weights[name]) if name in weights else _fresh(name, shape))
    return tensors
