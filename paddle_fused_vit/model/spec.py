"""What one ViT is, as plain data. Names of weights are those of PaddleClas's state dicts."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from .arrays import Shape, Weights
from .head import HeadLayer, Readout
from .layers import Attention, Embed, Ffn, Linear, Norm, PositionBias, Weight, shapes_of, vector
from .processing import Postprocessing, Preprocessing, Processing

MAX_HEAD_SIZE = 128
MAX_PATCHES = 1 << 16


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
    # PaddleClas's foundation models, whose parts are called in their own way. It changes no result.
    foundation: bool = field(default=False, compare=False)

    # Blocks
    activation: Literal["gelu", "quick_gelu"] = "gelu"
    qkv_bias: Literal["none", "qkv", "qv"] = "qkv"
    layer_scale: bool = False
    relative_bias: bool = False
    shared_relative_bias: bool = False

    # features = pool(readout(norm(tokens)))
    final_norm: bool = True
    readout: Readout = Readout()  # noqa: RUF009 (immutable)
    pool: tuple[HeadLayer, ...] = ()

    # output = neck(head(features) @ proj); a distilled model averages head and head_dist
    head_readout: Readout | None = None  # where the output comes from other tokens than `readout`
    head: tuple[HeadLayer, ...] = ()
    head_dist: tuple[HeadLayer, ...] = ()
    proj_dim: int = 0  # `proj` may be in the state dict without being used
    project: bool = False
    neck: tuple[HeadLayer, ...] = ()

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
        return next((layer.outputs for layer in reversed(self.head) if layer.op == "linear"), 0)

    @property
    def classifies(self) -> bool:
        """Whether the output is logits. If not, it is features."""
        return self.class_num > 0 and not (self.neck or self.project)

    @property
    def output_readout(self) -> Readout:
        return self.head_readout or self.readout

    @property
    def head_layers(self) -> tuple[HeadLayer, ...]:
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

    def embed_layer(self) -> Embed:
        dim, patch = self.embed_dim, self.patch_size
        height, width = (None, None) if self.any_size else self.img_size
        return Embed(
            dim=dim,
            channels=self.in_chans,
            patch_size=patch,
            height=height,
            width=width,
            positions=Weight("pos_embed", (1, self.tokens, dim)) if self.pos_embed else None,
            prefix=tuple(Weight(name, (1, 1, dim)) for name in self.prefix_tokens),
            weight=Weight("patch_embed.proj.weight", (dim, self.in_chans, patch, patch)),
            bias=vector(self.patch_bias and "patch_embed.proj.bias", dim),
        )

    def pre_norm_layers(self) -> tuple[Norm, ...]:
        return () if self.pre_norm_epsilon is None else (Norm.named("ln_pre", self.embed_dim, self.pre_norm_epsilon),)

    def block_layers(self, index: int) -> tuple[Attention, Ffn]:
        dim, hidden, block = self.embed_dim, self.mlp_dim, f"blocks.{index}"
        gamma_1, gamma_2 = (f"{block}.gamma_1", f"{block}.gamma_2") if self.layer_scale else (None, None)
        attention = Attention(
            dim=dim,
            heads=self.num_heads,
            scale=float(self.scale),
            norm=Norm.named(f"{block}.norm1", dim, self.epsilon),
            q_bias=vector(self.qkv_bias == "qv" and f"{block}.attn.q_bias", dim),
            v_bias=vector(self.qkv_bias == "qv" and f"{block}.attn.v_bias", dim),
            position_bias=self._position_bias(f"{block}.attn") if self.relative_bias else None,
            shared_position_bias=self._position_bias("rel_pos_bias") if self.shared_relative_bias else None,
            qkv=Linear.named(f"{block}.attn.qkv", dim, 3 * dim, bias=self.qkv_bias == "qkv"),
            projection=Linear.named(f"{block}.attn.proj", dim, dim, layer_scale=gamma_1),
        )
        ffn = Ffn(
            dim=dim,
            hidden=hidden,
            activation=self.activation,
            norm=Norm.named(f"{block}.norm2", dim, self.epsilon),
            fc1=Linear.named(f"{block}.mlp.fc1", dim, hidden),
            fc2=Linear.named(f"{block}.mlp.fc2", hidden, dim, layer_scale=gamma_2),
        )
        return attention, ffn

    def final_norm_layers(self) -> tuple[Norm, ...]:
        return (Norm.named("norm", self.embed_dim, self.epsilon),) if self.final_norm else ()

    def projection_layer(self) -> Linear:
        return Linear(self.embed_dim, self.proj_dim, Weight("proj", (self.embed_dim, self.proj_dim)))

    def _position_bias(self, name: str) -> PositionBias:
        distances = (2 * self.grid[0] - 1) * (2 * self.grid[1] - 1) + 3
        return PositionBias.named(name, self.tokens, distances, self.num_heads)

    def encoder_shapes(self) -> dict[str, Shape]:
        """With the parts in the order of stock's state dict."""
        blocks = [layer for index in range(self.depth) for layer in self.block_layers(index)]
        shapes = shapes_of(self.embed_layer(), *self.pre_norm_layers(), *blocks, *self.final_norm_layers())
        last = ("ln_pre.", "blocks.", "norm.")
        return dict(sorted(shapes.items(), key=lambda item: item[0].startswith(last)))

    def weight_shapes(self) -> dict[str, Shape]:
        shapes = self.encoder_shapes() | (shapes_of(self.projection_layer()) if self.proj_dim else {})
        for layer in self.head_layers:
            shapes |= layer.weight_shapes()
        return shapes


class ViT(NamedTuple):
    """A whole model: float32 arrays under the names and in the shapes of spec.weight_shapes()."""

    spec: ViTSpec
    weights: Weights
