"""FusedVisionTransformer: the stock model's weights, names and results, through one custom op."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle
import paddle.nn.functional as F  # noqa: N812
from paddle import Tensor, nn

from .. import zoo
from ..description import describe_encoder, packed_names, pop_precision
from ..native import core
from ..resample import resize_matrix
from ..spec import ALL_TOKENS, Readout, Step, ViTSpec
from . import custom_ops, glue, heads, parameters, watch
from .custom_ops import cast
from .holders import Holder, hold, refuse_change


class FusedVisionTransformer(nn.Layer):
    """Takes the arguments of PaddleClas's VisionTransformer, and has its state-dict keys.

    It is for inference: dropout is off in either mode, and backward() through the encoder raises.
    """

    def __init__(
        self,
        img_size: int | tuple[int, int] = 224,
        patch_size: int = 16,
        in_chans: int = 3,
        class_num: int = 1000,
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        mlp_ratio: float = 4,
        qkv_bias: bool = False,
        qk_scale: float | None = None,
        drop_rate: float = 0.0,  # noqa: ARG002
        attn_drop_rate: float = 0.0,  # noqa: ARG002
        drop_path_rate: float = 0.0,  # noqa: ARG002
        norm_layer: str = "nn.LayerNorm",
        epsilon: float = 1e-5,
        *,
        precision: str = "auto",
        **kwargs: Any,
    ) -> None:
        kwargs["precision"] = precision
        precision = pop_precision(kwargs)
        spec = zoo.vit_spec(
            img_size=img_size,
            patch_size=patch_size,
            in_chans=in_chans,
            class_num=class_num,
            embed_dim=embed_dim,
            depth=depth,
            num_heads=num_heads,
            mlp_ratio=mlp_ratio,
            qkv_bias=qkv_bias,
            qk_scale=qk_scale,
            norm_layer=norm_layer,
            epsilon=epsilon,
            **kwargs,
        )
        self._build(spec, parameters.create(spec, {}), precision)

    @classmethod
    def from_spec(cls, spec: ViTSpec, parts: Mapping[str, Any], precision: str = "auto") -> "FusedVisionTransformer":
        """`parts` has a parameter for each weight and a layer for each custom step. None is copied."""
        layer = cls.__new__(cls)
        layer._build(spec, parts, precision)
        return layer

    def _build(self, spec: ViTSpec, parts: Mapping[str, Any], precision: str) -> None:
        super().__init__()
        self.spec = spec
        self._description = describe_encoder(spec, precision)
        self._precision = precision
        self.class_num = spec.class_num
        self.num_features = self.embed_dim = spec.embed_dim

        slots = {name: hold(self, name, parts[name]) for name in spec.encoder_shapes()}
        self._slots = [slots[name] for name in packed_names(spec)]
        if spec.proj_dim:
            self.proj = parts["proj"]
        self._pool = heads.add_steps(self, spec.pool, parts)
        head = heads.add_steps(self, spec.head, parts)
        self._before_head = [name for name in head if name != "head"]
        if "head" not in head:
            self.head = nn.Identity()
        if spec.distilled and not heads.add_steps(self, spec.head_dist, parts):
            self.head_dist = nn.Identity()
        self._neck = heads.add_steps(self, spec.neck, parts)
        self._watch()
        glue.load()

    def _watch(self) -> None:
        watch.watch([*self.parameters(), *self._weights()], cast=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch()

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get("_sub_layers", {}).get(name), Holder):
            refuse_change(f"{name} can't be replaced")
        super().__setattr__(name, value)
        if name == "head" and "_neck" in vars(self) and self.spec.project:
            # As in stock, a head that is put in later takes the tokens, and `proj` is skipped.
            pooled = (Step("mean", "mean"),) if self.spec.head_readout else ()
            self._neck[:0] = heads.add_steps(self, pooled, {})
            self.spec = replace(self.spec, project=False, head_readout=None, neck=pooled + self.spec.neck)

    @property
    def precision(self) -> str:
        """As it was asked for. `kernel` says what runs."""
        return self._precision

    @precision.setter
    def precision(self, precision: str) -> None:
        self._description = describe_encoder(self.spec, precision)
        self._precision = precision
        self.repack()

    @property
    def kernel(self) -> tuple[str, str]:
        """The precision and the kernels that run here, such as ("bf16x3", "amx")."""
        return core.choose(self._precision, custom_ops.dtype_name(self.patch_embed.proj.weight), "")

    def repack(self) -> None:
        """Packs the weights again on the next call. Needed only after raw writes to their memory."""
        watch.forget(self.patch_embed.proj.weight)

    def stop_after(self, stop_layer_name: str) -> bool:
        """PaddleClas's RecModel calls this with names that no ViT has, and stock carries on."""
        if stop_layer_name.partition("[")[0].partition(".")[0] in self._sub_layers:
            refuse_change(f"it can't stop after {stop_layer_name}")
        return False

    def forward(self, x: Tensor) -> Tensor:
        spec = self.spec
        features = self._features(x, spec.output_readout)
        if spec.distilled:
            y = (heads.call(self.head, features[:, 0]) + heads.call(self.head_dist, features[:, 1])) / 2
        else:
            y = self._call([*self._before_head, "head"], features)
        if spec.project:
            y = y @ cast(self.proj, paddle.float32)
        y = self._call(self._neck, y)
        return cast(y, x.dtype) if custom_ops.is_float_tensor(y) else y

    def forward_features(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        features = cast(self._features(x, self.spec.readout), x.dtype)
        return (features[:, 0], features[:, 1]) if self.spec.distilled else features

    def forward_tokens(self, x: Tensor) -> Tensor:
        """[batch, tokens, dim] after the final norm."""
        return cast(self._encode(x, ALL_TOKENS), x.dtype)

    def _weights(self) -> list[Tensor]:
        return [table[key] for table, key in self._slots]

    def _call(self, names: list[str], x: Tensor) -> Tensor:
        for name in names:
            x = heads.call(getattr(self, name), x)
        return x

    def _features(self, images: Tensor, readout: Readout) -> Tensor:
        tokens = self._encode(images, readout)
        return self._call(self._pool, tokens.squeeze(1) if readout.is_vector else tokens)

    def _encode(self, images: Tensor, readout: Readout) -> Tensor:
        custom_ops.check_input(images)
        spec = self.spec
        positions = self.pos_embed if spec.pos_embed else None
        tokens = spec.tokens
        if spec.any_size and images.ndim == 4 and min(images.shape[2:]) > 0:
            images, positions, tokens = self._fit(images, positions)
        length = 1 if readout.mean else readout.length or tokens - readout.first
        return custom_ops.encoder(
            images,
            self._weights(),
            positions,
            self._description,
            [readout.first, readout.length, int(readout.mean)],
            [length, spec.embed_dim],
        )

    def _fit(self, images: Tensor, positions: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
        """Meets another image size, as PaddleClas's foundation models and DINOv2 do."""
        spec, (height, width) = self.spec, images.shape[2:]
        patch, prefix = spec.patch_size, len(spec.prefix_tokens)
        rows, columns = height // patch, width // patch
        if spec.any_size == "pad" and (height % patch or width % patch):
            rows, columns = rows + 1, columns + 1  # stock pads both sides, even one that fits
            images = F.pad(cast(images, paddle.float32), [0, columns * patch - width, 0, rows * patch - height])
        if positions is not None and (rows, columns) != spec.grid and rows * columns > 0:
            positions = cast(positions, paddle.float32)
            down = paddle.to_tensor(resize_matrix(spec.grid[0], rows))
            across = paddle.to_tensor(resize_matrix(spec.grid[1], columns))
            table = down @ positions[0, prefix:].reshape([spec.grid[0], -1])
            table = across @ table.reshape([rows, spec.grid[1], spec.embed_dim])
            positions = paddle.concat([positions[:, :prefix], table.reshape([1, -1, spec.embed_dim])], 1)
        return images, positions, prefix + rows * columns
