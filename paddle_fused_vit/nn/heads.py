"""What follows the encoder, as ordinary, trainable Paddle layers that compute in float32."""

from collections.abc import Mapping, Sequence

import paddle
import paddle.nn.functional as F  # noqa: N812
from paddle import Tensor, nn

from ..model.head import HeadLayer
from .custom_ops import cast, untraced


def _float32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else cast(tensor, paddle.float32)


class Float32Layer(nn.Layer):
    def __init__(self, head_layer: HeadLayer, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.head_layer = head_layer
        for key in ("weight", "bias", "_mean", "_variance"):
            setattr(self, key, tensors.get(f"{head_layer.name}.{key}"))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = _float32(self.weight), _float32(self.bias)
        if self.head_layer.op == "linear":
            return F.linear(x, weight, bias)
        if self.head_layer.op == "layer_norm":
            return F.layer_norm(x, self.head_layer.outputs, weight, bias, self.head_layer.epsilon)
        if self.head_layer.op == "batch_norm":
            mean, variance = _float32(self._mean), _float32(self._variance)
            return F.batch_norm(x, mean, variance, weight, bias, epsilon=self.head_layer.epsilon)
        if self.head_layer.op == "tanh":
            return x.tanh()
        if self.head_layer.op == "flatten":
            return x.flatten(1)
        if self.head_layer.op == "normalize":
            return F.normalize(x, axis=-1)
        return x[:, 0] if self.head_layer.op == "first" else x.mean(1)

    def extra_repr(self) -> str:
        return f"{self.head_layer.op}, {self.head_layer.outputs}"


class Identity(nn.Identity):
    """In the place of PaddleClas's own class of this name, by which its forward decides on `proj`."""


def add_layers(root: nn.Layer, head_layers: Sequence[HeadLayer], tensors: Mapping[str, Tensor | nn.Layer]) -> list[str]:
    """Adds a layer for each one under its dotted name. Returns the sublayers of `root` to call."""
    for head_layer in head_layers:
        *path, key = head_layer.name.split(".")
        parent = root
        for part in path:
            if part not in parent._sub_layers:
                parent.add_sublayer(part, nn.Sequential())
            parent = parent._sub_layers[part]
        parent.add_sublayer(
            key, tensors[head_layer.name] if head_layer.op == "custom" else Float32Layer(head_layer, tensors)
        )
    return list(dict.fromkeys(head_layer.name.partition(".")[0] for head_layer in head_layers))


def call(layer: nn.Layer, x: Tensor) -> Tensor:
    """A layer of the user's own gets its input in the dtype of its weights."""
    weights = [] if _computes_in_float32(layer) else layer.parameters()
    return layer(cast(x, weights[0].dtype) if weights else x)


@untraced
def _computes_in_float32(layer: nn.Layer) -> bool:
    if type(layer) is nn.Sequential:
        return all(map(_computes_in_float32, layer.children()))
    return isinstance(layer, Float32Layer)
