"""What follows a ViT's blocks: which tokens are read, and the layers that they then go through."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .arrays import Shape
from .layers import BatchNorm, Flatten, Keep, Layer, Linear, Norm, Normalize, Pool, Tanh, Weight, shapes_of


class Readout(NamedTuple):
    """The tokens that are read after the final norm."""

    first: int = 0
    length: int = 1  # 0: up to the last token
    mean: bool = False

    @property
    def is_vector(self) -> bool:
        return self.mean or self.length == 1


ALL_TOKENS = Readout(0, 0)
PATCH_MEAN = Readout(1, 0, mean=True)


@dataclass(frozen=True)
class HeadLayer:
    """One layer of a head or neck, under the name that its Paddle layer has.

    `first` and `mean` reduce axis 1. `custom` is any other layer, which only Paddle can run.
    """

    op: Literal["linear", "layer_norm", "batch_norm", "tanh", "normalize", "first", "mean", "flatten", "custom"]
    name: str
    inputs: int = 0
    outputs: int = 0
    bias: bool = True
    epsilon: float = 1e-5

    def to_layer(self) -> Layer:
        match self.op:
            case "linear":
                return Linear.named(self.name, self.inputs, self.outputs, self.bias)
            case "layer_norm":
                return Norm.named(self.name, self.outputs, self.epsilon, self.bias)
            case "batch_norm":
                keys = ("weight", "bias", "_mean", "_variance")
                return BatchNorm(
                    self.outputs, self.epsilon, *(Weight(f"{self.name}.{key}", (self.outputs,)) for key in keys)
                )
            case "tanh":
                return Tanh()
            case "normalize":
                return Normalize()
            case "flatten":
                return Flatten()
            case "first":
                return Pool(mean=True, keep=Keep(0, 1))
            case "mean":
                return Pool(mean=True)
        raise ValueError(f"{self.name} is a layer that only Paddle can run.")

    def weight_shapes(self) -> dict[str, Shape]:
        return {} if self.op == "custom" else shapes_of(self.to_layer())
