"""What follows the encoder, as ordinary, trainable Paddle layers that compute in float32."""

from collections.abc import Mapping, Sequence

import paddle
import paddle.nn.functional as F  # noqa: N812
from paddle import Tensor, nn

from ..spec import Step
from .custom_ops import cast, untraced


def _float32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else cast(tensor, paddle.float32)


class StepLayer(nn.Layer):
    def __init__(self, step: Step, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.step = step
        for key in ("weight", "bias", "_mean", "_variance"):
            setattr(self, key, tensors.get(f"{step.name}.{key}"))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = _float32(self.weight), _float32(self.bias)
        if self.step.op == "linear":
            return F.linear(x, weight, bias)
        if self.step.op == "layer_norm":
            return F.layer_norm(x, self.step.outputs, weight, bias, self.step.epsilon)
        if self.step.op == "batch_norm":
            mean, variance = _float32(self._mean), _float32(self._variance)
            return F.batch_norm(x, mean, variance, weight, bias, epsilon=self.step.epsilon)
        if self.step.op == "tanh":
            return x.tanh()
        if self.step.op == "flatten":
            return x.flatten(1)
        if self.step.op == "normalize":
            return F.normalize(x, axis=-1)
        return x[:, 0] if self.step.op == "first" else x.mean(1)

    def extra_repr(self) -> str:
        return f"{self.step.op}, {self.step.outputs}"


class Identity(nn.Identity):
    """In the place of PaddleClas's own class of this name, by which its forward decides on `proj`."""


def add_steps(root: nn.Layer, steps: Sequence[Step], tensors: Mapping[str, Tensor | nn.Layer]) -> list[str]:
    """Adds a layer for each step under its dotted name. Returns the sublayers of `root` to call."""
    for step in steps:
        *path, key = step.name.split(".")
        parent = root
        for part in path:
            if part not in parent._sub_layers:
                parent.add_sublayer(part, nn.Sequential())
            parent = parent._sub_layers[part]
        parent.add_sublayer(key, tensors[step.name] if step.op == "custom" else StepLayer(step, tensors))
    return list(dict.fromkeys(step.name.partition(".")[0] for step in steps))


def call(layer: nn.Layer, x: Tensor) -> Tensor:
    """A layer of the user's own gets its input in the dtype of its weights."""
    weights = [] if _computes_in_float32(layer) else layer.parameters()
    return layer(cast(x, weights[0].dtype) if weights else x)


@untraced
def _computes_in_float32(layer: nn.Layer) -> bool:
    if type(layer) is nn.Sequential:
        return all(map(_computes_in_float32, layer.children()))
    return isinstance(layer, StepLayer)
