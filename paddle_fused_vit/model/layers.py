"""The layers of a program. csrc/model/program.h has the same ones, and docs/formats.md lists their fields.

A layer takes the result of the one before it. It states all its sizes and options, and names its weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .arrays import Array, Shape

BIAS_TABLE, INDEX_SUFFIX = "relative_position_bias_table", "relative_position_index"


class Weight(str):
    """A weight's name, which also knows the shape that the weight must have."""

    shape: Shape

    def __new__(cls, name: str, shape: Shape = ()) -> "Weight":
        weight = super().__new__(cls, name)
        weight.shape = shape
        return weight


class Keep(NamedTuple):
    """The tokens of each image that a layer gives a result for."""

    first: int = 0
    length: int = 0  # 0: up to the last token


EVERY_TOKEN = Keep()


@dataclass(frozen=True)
class Linear:
    """(x weight + bias) * layer_scale. It is a part of other layers, and in a head a layer itself."""

    inputs: int
    outputs: int
    weight: Weight
    bias: Weight | None = None
    layer_scale: Weight | None = None
    code_scales: Weight | None = None  # if they are there, `weight` holds quantised codes

    @classmethod
    def named(cls, name: str, inputs: int, outputs: int, bias: bool = True, layer_scale: str | None = None) -> "Linear":
        weight = Weight(f"{name}.weight", (inputs, outputs))
        return cls(inputs, outputs, weight, vector(bias and f"{name}.bias", outputs), vector(layer_scale, outputs))


@dataclass(frozen=True)
class Norm:
    """Layer norm over the last axis. It is a part of other layers, and a layer itself."""

    dim: int
    epsilon: float
    weight: Weight
    bias: Weight | None = None
    keep: Keep = EVERY_TOKEN

    @classmethod
    def named(cls, name: str, dim: int, epsilon: float, bias: bool = True) -> "Norm":
        return cls(dim, float(epsilon), Weight(f"{name}.weight", (dim,)), vector(bias and f"{name}.bias", dim))


@dataclass(frozen=True)
class Embed:
    """[prefix tokens | projection(patches)] + positions"""

    dim: int
    channels: int
    patch_size: int
    height: int | None  # None where any size will do
    width: int | None
    positions: Weight | None  # the core takes them with each call, so that they can follow the image size
    prefix: tuple[Weight, ...]
    weight: Weight  # a convolution's
    bias: Weight | None


@dataclass(frozen=True)
class PositionBias:
    """BEiT's bias on attention's scores: table[index], which is [tokens, tokens, heads]."""

    tokens: int
    distances: int
    table: Weight
    index: Weight

    @classmethod
    def named(cls, name: str, tokens: int, distances: int, heads: int) -> "PositionBias":
        table = Weight(f"{name}.{BIAS_TABLE}", (distances, heads))
        return cls(tokens, distances, table, Weight(f"{name}.{INDEX_SUFFIX}", (tokens, tokens)))


@dataclass(frozen=True, kw_only=True)
class Attention:
    """(x +) projection(attention(qkv(norm(x))))"""

    dim: int
    heads: int
    scale: float
    residual: bool = True
    keep: Keep = EVERY_TOKEN  # from the first token on
    norm: Norm | None
    q_bias: Weight | None = None  # for models that keep these two apart from qkv's
    v_bias: Weight | None = None
    position_bias: PositionBias | None = None
    shared_position_bias: PositionBias | None = None  # one that every block adds
    qkv: Linear  # its outputs are [q | k | v][head][channel]
    projection: Linear

    @property
    def position_biases(self) -> list[PositionBias]:
        return [bias for bias in (self.position_bias, self.shared_position_bias) if bias]


@dataclass(frozen=True, kw_only=True)
class Ffn:
    """(x +) fc2(activation(fc1(norm(x))))"""

    dim: int
    hidden: int
    activation: Literal["gelu", "quick_gelu"]
    residual: bool = True
    norm: Norm | None
    fc1: Linear
    fc2: Linear


@dataclass(frozen=True)
class Pool:
    """Keeps some of axis 1. With `mean` it averages them, which drops the axis."""

    mean: bool
    keep: Keep = EVERY_TOKEN


@dataclass(frozen=True)
class BatchNorm:
    dim: int
    epsilon: float
    weight: Weight
    bias: Weight
    mean: Weight
    variance: Weight


@dataclass(frozen=True)
class Tanh:
    pass


@dataclass(frozen=True)
class Normalize:
    """To unit length."""


@dataclass(frozen=True)
class Flatten:
    pass


@dataclass(frozen=True)
class Resume:
    """Goes on from the result of an earlier layer, which is how a flat list has branches."""

    source: int


@dataclass(frozen=True)
class Average:
    """The mean of its input and the result of an earlier layer."""

    source: int


@dataclass(frozen=True)
class Output:
    """Hands its input to the caller, and passes it on."""

    name: str = "output"


Layer: TypeAlias = (
    Embed | Attention | Ffn | Norm | Pool | Linear | BatchNorm | Tanh | Normalize | Flatten | Resume | Average | Output
)


def vector(name: str | Literal[False] | None, size: int) -> Weight | None:
    """None without a name."""
    return Weight(name, (size,)) if name else None


def leaves(part: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A layer's fields that are set, with those of its parts as `part.field`."""
    for field in fields(part):
        value = getattr(part, field.name)
        if is_dataclass(value):
            yield from leaves(value, f"{prefix}{field.name}.")
        elif value is not None:
            yield prefix + field.name, value


def weights_of(*layers: Layer) -> list[Weight]:
    """Each once, in the order of their first use."""
    values = (value for layer in layers for _, value in leaves(layer))
    items = (item for value in values for item in (value if isinstance(value, tuple) else (value,)))
    return list(dict.fromkeys(item for item in items if isinstance(item, Weight)))


def shapes_of(*layers: Layer) -> dict[str, Shape]:
    return {str(weight): weight.shape for weight in weights_of(*layers)}


def matrices_of(layer: Layer) -> dict[str, Linear]:
    """The parts that quantised precisions round, by field. Only attention and FFN layers have any."""
    return {name: part for name, part in vars(layer).items() if isinstance(part, Linear)}


def with_codes(layer: Layer) -> Layer:
    """The layer as a saved quantised model has it."""
    parts = {
        name: replace(part, code_scales=Weight(f"{part.weight}_scale")) for name, part in matrices_of(layer).items()
    }
    return replace(layer, **parts)  # type: ignore[arg-type]


def relative_position_index(grid: tuple[int, int]) -> Array:
    """[tokens, tokens] rows of BEiT's bias table. Its last three are for the class token."""
    rows, columns = grid
    y, x = np.divmod(np.arange(rows * columns), columns)
    distances = (2 * rows - 1) * (2 * columns - 1)
    index = np.empty((y.size + 1, y.size + 1), np.int64)
    index[1:, 1:] = (y[:, None] - y + rows - 1) * (2 * columns - 1) + x[:, None] - x + columns - 1
    index[0, :], index[:, 0], index[0, 0] = distances, distances + 1, distances + 2
    return index
