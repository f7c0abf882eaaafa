"""FusedVisionTransformer: the stock model's weights, names and results, through one custom op."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor, nn

from ..model import families
from ..model.head import HeadLayer
from ..model.positions import at_any_size
from ..model.precision import pop_precision
from ..model.spec import ViTSpec
from . import custom_ops, heads, parameters
from .backbone import Backbone
from .custom_ops import cast
from .devices import on_own_device
from .holders import refuse_change


class FusedVisionTransformer(Backbone):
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
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        norm_layer: str = "nn.LayerNorm",
        epsilon: float = 1e-5,
        *,
        precision: str = "auto",
        dynamic_img_size: bool = False,
        **kwargs: Any,
    ) -> None:
        kwargs["precision"] = precision
        precision = pop_precision(kwargs)
        spec = families.vit_spec(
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
        self._build(at_any_size(spec) if dynamic_img_size else spec, parameters.create(spec, {}), precision)

    @classmethod
    def from_spec(cls, spec: ViTSpec, parts: Mapping[str, Any], precision: str = "auto") -> "FusedVisionTransformer":
        """`parts` has a parameter for each weight and a layer for each custom head layer. None is copied."""
        layer = cls.__new__(cls)
        layer._build(spec, parts, precision)
        return layer

    def _build(self, spec: ViTSpec, parts: Mapping[str, Any], precision: str) -> None:
        super().__init__()
        self._build_encoder(spec, parts, precision)
        self.class_num = spec.class_num
        if spec.proj_dim:
            self.proj = parts["proj"]
        self._pool = heads.add_layers(self, spec.pool, parts)
        head = heads.add_layers(self, spec.head, parts)
        self._before_head = [name for name in head if name != "head"]
        if "head" not in head:
            self.head = heads.Identity()
        if spec.distilled and not heads.add_layers(self, spec.head_dist, parts):
            self.head_dist = nn.Identity()
        self._neck = heads.add_layers(self, spec.neck, parts)
        self._as_built = (spec, self._neck)
        parameters.accept_float32(self.parameters())

    def __init_subclass__(cls) -> None:
        if "forward_features" in vars(cls) and cls.forward is FusedVisionTransformer.forward:
            refuse_change("forward does not call forward_features, and overriding that alone has no effect")

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "head" and "_as_built" in vars(self):
            self._adopt_head()

    def _adopt_head(self) -> None:
        spec, neck = self._as_built
        spec = replace(spec, any_size=self.spec.any_size)
        # As in stock, any head but PaddleClas's own Identity takes the tokens, and `proj` is skipped.
        if spec.project and (type(self.head).__name__ != "Identity" or type(self.head) is nn.Identity):
            pooled = (HeadLayer("mean", "mean"),) if spec.head_readout else ()
            neck = heads.add_layers(self, pooled, {}) + neck
            spec = replace(spec, project=False, head_readout=None, neck=pooled + spec.neck)
        self.spec, self._neck = replace(spec, labels=()), neck

    def stop_after(self, stop_layer_name: str) -> bool:
        """PaddleClas's RecModel calls this with names that no ViT has, and stock carries on."""
        if stop_layer_name.partition("[")[0].partition(".")[0] in self._sub_layers:
            refuse_change(f"it can't stop after {stop_layer_name}")
        return False

    def forward(self, x: Tensor) -> Tensor:
        return on_own_device(self, self._forward, x)

    def forward_features(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        return on_own_device(self, self._features, x)

    def _forward(self, x: Tensor) -> Tensor:
        """The head is in Paddle layers here, not in the program, so that it can be replaced and trained."""
        spec = self.spec
        features = self._call(self._pool, self._read(x, spec.head_readout or spec.readout))
        if "dist_token" in spec.prefix_tokens:
            y = (heads.call(self.head, features[:, 0]) + heads.call(self.head_dist, features[:, 1])) / 2
        else:
            y = self._call([*self._before_head, "head"], features)
        if spec.project:
            y = y @ cast(self.proj, paddle.float32)
        y = self._call(self._neck, y)
        return cast(y, x.dtype) if custom_ops.is_float_tensor(y) else y

    def _features(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        features = cast(self._call(self._pool, self._read(x, self.spec.readout)), x.dtype)
        return (features[:, 0], features[:, 1]) if "dist_token" in self.spec.prefix_tokens else features

    def _call(self, names: list[str], x: Tensor) -> Tensor:
        for name in names:
            x = heads.call(getattr(self, name), x)
        return x
