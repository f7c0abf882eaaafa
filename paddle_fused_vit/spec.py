"""What one ViT is, as plain data. Names of weights are those of PaddleClas's state dicts."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .processing import Postprocessing, Preprocessing, Processing

Array: TypeAlias = NDArray[Any]
Shape: TypeAlias = tuple[int, ...]
Weights: TypeAlias = Mapping[str, Array]

MAX_HEAD_SIZE = 128
MAX_PATCHES = 1 << 16
BIAS_TABLE, INDEX_SUFFIX = "relative_position_bias_table", "relative_position_index"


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
class Step:
    """One layer after the encoder. `first` and `mean` reduce axis 1; `custom` is any other layer."""

    op: Literal["linear", "layer_norm", "batch_norm", "tanh", "normalize", "first", "mean", "flatten", "custom"]
    name: str
    inputs: int = 0
    outputs: int = 0
    bias: bool = True
    epsilon: float = 1e-5

    def weight_shapes(self) -> dict[str, Shape]:
        if self.op == "batch_norm":
            return {f"{self.name}.{key}": (self.outputs,) for key in ("weight", "bias", "_mean", "_variance")}
        if self.op not in ("linear", "layer_norm"):
            return {}
        weight = (self.inputs, self.outputs) if self.op == "linear" else (self.outputs,)
        bias = {f"{self.name}.bias": (self.outputs,)} if self.bias else {}
        return {f"{self.name}.weight": weight, **bias}


@dataclass(frozen=True)
class ViTSpec:
    img_size: tuple[int, int]
    patch_size: int
    embed_dim: int
    depth: int
    num_heads: int
    mlp_dim: int
    scale: float
    epsilon: float
    in_chans: int = 3

    # Embedding
    patch_bias: bool = True
    prefix_tokens: tuple[str, ...] = ("cls_token",)
    pos_embed: bool = True
    any_size: Literal["pad", "crop"] | None = None  # takes other sizes too, cut to whole patches this way
    antialias_positions: bool = False  # when pos_embed is resampled, which is always bicubic
    pre_norm_epsilon: float | None = None  # of ln_pre, where there is one

    # Blocks
    activation: Literal["gelu", "quick_gelu"] = "gelu"
    qkv_bias: Literal["none", "qkv", "qv"] = "qkv"
    layer_scale: bool = False
    relative_bias: bool = False
    shared_relative_bias: bool = False

    # features = pool(readout(norm(tokens)))
    final_norm: bool = True
    readout: Readout = Readout()  # noqa: RUF009 (immutable)
    pool: tuple[Step, ...] = ()

    # output = neck(head(features) @ proj); a distilled model averages head and head_dist
    head_readout: Readout | None = None  # where the output comes from other tokens than `readout`
    head: tuple[Step, ...] = ()
    head_dist: tuple[Step, ...] = ()
    proj_dim: int = 0  # `proj` may be in the state dict without being used
    project: bool = False
    neck: tuple[Step, ...] = ()

    preprocessing: Preprocessing | None = None
    postprocessing: Postprocessing | None = None
    labels: tuple[str, ...] = ()

    # Weights that a pretrained file did not give, each with the checksum of the values that it started with.
    untrained: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        for name in ("patch_size", "in_chans", "embed_dim", "depth", "num_heads", "mlp_dim"):
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a positive integer, but got {value!r}.")
        if min(self.grid) < 1:
            raise ValueError(f"img_size {self.img_size} is smaller than a patch of {self.patch_size}.")
        if self.embed_dim % self.num_heads:
            raise ValueError(f"num_heads must divide embed_dim {self.embed_dim}, but is {self.num_heads}.")
        if self.head_size > MAX_HEAD_SIZE:
            raise ValueError(
                f"Heads can have up to {MAX_HEAD_SIZE} channels, but {self.num_heads} in a width "
                f"of {self.embed_dim} have {self.head_size} each."
            )

    @property
    def grid(self) -> tuple[int, int]:
        return self.img_size[0] // self.patch_size, self.img_size[1] // self.patch_size

    @property
    def tokens(self) -> int:
        return len(self.prefix_tokens) + self.grid[0] * self.grid[1]

    @property
    def head_size(self) -> int:
        return self.embed_dim // self.num_heads

    @property
    def distilled(self) -> bool:
        return "dist_token" in self.prefix_tokens

    @property
    def class_num(self) -> int:
        return next((step.outputs for step in reversed(self.head) if step.op == "linear"), 0)

    @property
    def classifies(self) -> bool:
        """Whether the output is logits. If not, it is features."""
        return self.class_num > 0 and not (self.neck or self.project)

    @property
    def output_readout(self) -> Readout:
        return self.head_readout or self.readout

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.pool + self.head + self.head_dist + self.neck

    @property
    def computation(self) -> "ViTSpec":
        """Equal for two specs that give the same output for the same tensor."""
        return self.with_processing(Processing())

    @property
    def processing(self) -> Processing:
        return Processing(self.preprocessing, self.postprocessing, self.labels)

    def with_processing(self, processing: Processing) -> "ViTSpec":
        return replace(self, **processing._asdict())

    @property
    def input_shape(self) -> Shape:
        return self.in_chans, *self.img_size

    @property
    def logits(self) -> int:
        """How many the output has: none if it is features."""
        return self.class_num if self.classifies else 0

    @property
    def flops(self) -> int:
        """Of the blocks' products, for one image and all its tokens."""
        dim, tokens = self.embed_dim, self.tokens
        return 2 * self.depth * tokens * dim * (4 * dim + 2 * self.mlp_dim + 2 * tokens)

    def encoder_shapes(self) -> dict[str, Shape]:
        dim, patch = self.embed_dim, self.patch_size
        shapes: dict[str, Shape] = {"pos_embed": (1, self.tokens, dim)} if self.pos_embed else {}
        shapes |= dict.fromkeys(self.prefix_tokens, (1, 1, dim))
        shapes["patch_embed.proj.weight"] = (dim, self.in_chans, patch, patch)
        if self.patch_bias:
            shapes["patch_embed.proj.bias"] = (dim,)
        if self.shared_relative_bias:
            shapes |= self._relative_bias_shapes("rel_pos_bias")
        if self.pre_norm_epsilon is not None:
            shapes |= self._norm_shapes("ln_pre")
        for index in range(self.depth):
            shapes |= self._block_shapes(f"blocks.{index}")
        return shapes | (self._norm_shapes("norm") if self.final_norm else {})

    def weight_shapes(self) -> dict[str, Shape]:
        shapes = self.encoder_shapes()
        if self.proj_dim:
            shapes["proj"] = (self.embed_dim, self.proj_dim)
        for step in self.steps:
            shapes |= step.weight_shapes()
        return shapes

    def _norm_shapes(self, name: str) -> dict[str, Shape]:
        return Step("layer_norm", name, outputs=self.embed_dim).weight_shapes()

    def _relative_bias_shapes(self, name: str) -> dict[str, Shape]:
        distances = (2 * self.grid[0] - 1) * (2 * self.grid[1] - 1) + 3
        return {
            f"{name}.{BIAS_TABLE}": (distances, self.num_heads),
            f"{name}.{INDEX_SUFFIX}": (self.tokens, self.tokens),
        }

    def _block_shapes(self, block: str) -> dict[str, Shape]:
        dim = self.embed_dim

        def linear(name: str, inputs: int, outputs: int, bias: bool = True) -> dict[str, Shape]:
            return Step("linear", f"{block}.{name}", inputs, outputs, bias).weight_shapes()

        shapes: dict[str, Shape] = {}
        if self.layer_scale:
            shapes |= {f"{block}.gamma_1": (dim,), f"{block}.gamma_2": (dim,)}
        shapes |= self._norm_shapes(f"{block}.norm1")
        if self.qkv_bias == "qv":
            shapes |= {f"{block}.attn.q_bias": (dim,), f"{block}.attn.v_bias": (dim,)}
        if self.relative_bias:
            shapes |= self._relative_bias_shapes(f"{block}.attn")
        shapes |= linear("attn.qkv", dim, 3 * dim, self.qkv_bias == "qkv")
        shapes |= linear("attn.proj", dim, dim)
        shapes |= self._norm_shapes(f"{block}.norm2")
        return shapes | linear("mlp.fc1", dim, self.mlp_dim) | linear("mlp.fc2", self.mlp_dim, dim)


class ViT(NamedTuple):
    """A whole model: float32 arrays under the names and in the shapes of spec.weight_shapes()."""

    spec: ViTSpec
    weights: Weights


def checksum(weight: Array) -> int:
    """Of its values in half precision, so that casting a model does not look like training it."""
    return zlib.crc32(weight.astype(np.float16).tobytes())


def is_block_matrix(name: str) -> bool:
    """The weights that quantised precisions round."""
    return name.endswith(("attn.qkv.weight", "attn.proj.weight", "mlp.fc1.weight", "mlp.fc2.weight"))


def relative_position_index(grid: tuple[int, int]) -> Array:
    """[tokens, tokens] rows of BEiT's bias table. Its last three are for the class token."""
    rows, columns = grid
    y, x = np.divmod(np.arange(rows * columns), columns)
    distances = (2 * rows - 1) * (2 * columns - 1)
    index = np.empty((y.size + 1, y.size + 1), np.int64)
    index[1:, 1:] = (y[:, None] - y + rows - 1) * (2 * columns - 1) + x[:, None] - x + columns - 1
    index[0, :], index[:, 0], index[0, 0] = distances, distances + 1, distances + 2
    return index
