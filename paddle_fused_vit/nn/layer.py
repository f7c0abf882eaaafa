"""FusedVisionTransformer: the stock model's weights, names and results, through one custom op."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base.dygraph.base import in_sot_simulation_mode, in_to_static_mode

from .. import zoo
from ..description import describe_encoder, is_quantized, packed_names, pop_precision
from ..native import core
from ..runtime import release_free_memory
from ..spec import ALL_TOKENS, Readout, Step, ViTSpec
from . import any_size, custody, custom_ops, dropped, glue, graphs, heads, parameters, summary
from .custom_ops import cast
from .holders import Holder, hold, refuse_change
from .stored import StoredWeights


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
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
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
        custody.take_over(self)
        self.spec = spec
        self._use_precision(precision)
        # to_static's bytecode mode can't follow a dataclass's properties, so forward reads none.
        self._grid, self._flops = spec.grid, spec.flops
        self._pin: glue.Pin | None = None
        self.class_num = spec.class_num
        self.num_features = self.embed_dim = spec.embed_dim

        slots = {name: hold(self, name, parts[name]) for name in spec.encoder_shapes()}
        self._custody = custody.Custody(slots[name] for name in packed_names(spec))
        if spec.proj_dim:
            self.proj = parts["proj"]
        self._pool = heads.add_steps(self, spec.pool, parts)
        head = heads.add_steps(self, spec.head, parts)
        self._before_head = [name for name in head if name != "head"]
        if "head" not in head:
            self.head = heads.Identity()
        if spec.distilled and not heads.add_steps(self, spec.head_dist, parts):
            self.head_dist = nn.Identity()
        self._neck = heads.add_steps(self, spec.neck, parts)
        self._as_built = (spec, self._neck)
        for part in self.sublayers():
            if isinstance(part, Holder):
                part.freeze()
        parameters.accept_float32(self.parameters())
        graphs.install()

    def __init_subclass__(cls) -> None:
        if "forward_features" in vars(cls) and cls.forward is FusedVisionTransformer.forward:
            refuse_change("forward does not call forward_features, and overriding that alone has no effect")

    def _use_precision(self, precision: str) -> None:
        self._description = describe_encoder(self.spec, precision)
        self._precision = precision

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._sub_layers.pop("_stored", None)  # it serves the original's graphs
        parameters.accept_float32(self.parameters())
        graphs.install()

    def _refuse_if_fused(self, name: str) -> None:
        if name == "forward_features" or isinstance(vars(self).get("_sub_layers", {}).get(name), Holder):
            refuse_change(f"{name} can't be replaced")

    def __delattr__(self, name: str) -> None:
        self._refuse_if_fused(name)
        super().__delattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse_if_fused(name)
        super().__setattr__(name, value)
        if name == "head" and "_as_built" in vars(self):
            self._adopt_head()

    def add_sublayer(self, name: str, sublayer: nn.Layer) -> nn.Layer:
        setattr(self, name, sublayer)
        return sublayer

    def _adopt_head(self) -> None:
        spec, neck = self._as_built
        # As in stock, any head but PaddleClas's own Identity takes the tokens, and `proj` is skipped.
        if spec.project and (type(self.head).__name__ != "Identity" or type(self.head) is nn.Identity):
            pooled = (Step("mean", "mean"),) if spec.head_readout else ()
            neck = heads.add_steps(self, pooled, {}) + neck
            spec = replace(spec, project=False, head_readout=None, neck=pooled + spec.neck)
        self.spec, self._neck = replace(spec, labels=()), neck

    @property
    def precision(self) -> str:
        """As it was asked for; `kernel` says what runs. fuse(model, precision) gives a copy in another."""
        return self._precision

    @property
    def kernel(self) -> tuple[str, str]:
        """The number format and the kernels that run here, such as ("bf16x3", "amx")."""
        weight = self._anchor["anchor"] if self._pin else self.patch_embed.proj.weight
        device = weight.place.gpu_device_id() if weight.place.is_gpu_place() else -1
        return core.choose(self._precision, custom_ops.dtype_name(weight), device)

    def repack(self) -> None:
        """Packs the weights again. Only a write through a raw address, kept from before the last call, needs it."""
        self._require_weights()
        self._custody.forget()

    def drop_float_weights(self) -> None:
        """Keeps only the encoder's packed weights. The model can then be called, and nothing else."""
        if self._pin:
            return
        weight = self.patch_embed.proj.weight
        self.repack()
        with paddle.no_grad():
            self._encode(paddle.zeros([0, self.spec.in_chans, *self.spec.img_size]).to(weight.place), ALL_TOKENS)
        self._pin = glue.Pin(weight.data_ptr())
        self._anchor = dropped.Anchor(weight, self._custody)
        self._sub_layers.pop("_stored", None)
        for table, key in self._custody.slots:
            dropped.drop(table[key])
        release_free_memory()

    def _require_weights(self) -> None:
        if self._pin:
            dropped.refuse()

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        self._require_weights()
        return super()._state_dict_impl(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._require_weights()
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        self._require_weights()
        return self.__dict__

    def stop_after(self, stop_layer_name: str) -> bool:
        """PaddleClas's RecModel calls this with names that no ViT has, and stock carries on."""
        if stop_layer_name.partition("[")[0].partition(".")[0] in self._sub_layers:
            refuse_change(f"it can't stop after {stop_layer_name}")
        return False

    def forward(self, x: Tensor) -> Tensor:
        spec = self.spec
        features = self._call(self._pool, self._encode(x, spec.head_readout or spec.readout))
        if "dist_token" in spec.prefix_tokens:
            y = (heads.call(self.head, features[:, 0]) + heads.call(self.head_dist, features[:, 1])) / 2
        else:
            y = self._call([*self._before_head, "head"], features)
        if spec.project:
            y = y @ cast(self.proj, paddle.float32)
        y = self._call(self._neck, y)
        return cast(y, x.dtype) if custom_ops.is_float_tensor(y) else y

    def forward_features(self, x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        features = cast(self._call(self._pool, self._encode(x, self.spec.readout)), x.dtype)
        return (features[:, 0], features[:, 1]) if "dist_token" in self.spec.prefix_tokens else features

    def forward_tokens(self, x: Tensor) -> Tensor:
        """[batch, tokens, dim] after the final norm."""
        return cast(self._encode(x, ALL_TOKENS), x.dtype)

    def _op_arguments(self, may_be_saved: bool) -> tuple[list[Tensor], str]:
        if self._pin and not may_be_saved:
            self._anchor.refresh()
            return [self._anchor["anchor"]], self._pin.name
        self._require_weights()
        if may_be_saved and is_quantized(self._precision):
            return self._stored_arguments()
        if paddle.in_dynamic_mode():
            self._custody.seal()
        return self._custody.peek(), self._description

    def _stored_arguments(self) -> tuple[list[Tensor], str]:
        slots = dict(zip(packed_names(self.spec), self._custody.slots, strict=True))
        if "_stored" not in self._sub_layers:
            self._stored = StoredWeights(slots, self._precision, self.spec.num_heads)
        stored = self._stored.arguments({name: slot.peek() for name, slot in slots.items()})
        return list(stored.values()), describe_encoder(self.spec, self._precision, stored)

    def _call(self, names: list[str], x: Tensor) -> Tensor:
        for name in names:
            x = heads.call(getattr(self, name), x)
        return x

    def _encode(self, images: Tensor, readout: Readout) -> Tensor:
        custom_ops.check_input(images)
        spec = self.spec
        positions = self.pos_embed if spec.pos_embed else None
        if spec.any_size and images.ndim == 4:
            images, positions = any_size.fit(images, positions, self._grid, spec.patch_size, spec.any_size == "pad")
        bytecode = in_sot_simulation_mode()
        first, length, mean = readout
        x = self._run_op(images, positions, [first, length, int(mean)], bytecode, custody.replacements)
        return x.squeeze(1) if mean or length == 1 else x

    @custom_ops.untraced
    def _run_op(
        self, images: Tensor, positions: Tensor | None, readout: list[int], bytecode: bool, replacements: int
    ) -> Tensor:
        """to_static's `bytecode` mode does not look in here, and so holds no weight itself.

        It traces again when an argument changes, which `replacements` does when a parameter is replaced.
        """
        if paddle.in_dynamic_mode() or in_to_static_mode():
            weights, description = self._op_arguments(may_be_saved=not (bytecode or paddle.in_dynamic_mode()))
        elif bytecode:  # it first asks only for the result's shape
            weights, description = [images], ""
        else:
            raise RuntimeError("A fused layer can't run under paddle.enable_static(). Use paddle.jit.to_static.")
        shape = self._out_shape(images, Readout(readout[0], readout[1], bool(readout[2])))
        tokens = custom_ops.encoder(images, weights, positions, description, readout, shape, self._flops)
        if summary.is_wanted(self._sub_layers["patch_embed"]):
            summary.report([part for part in self.children() if isinstance(part, Holder)], images, tokens)
        return tokens

    def _out_shape(self, images: Tensor, readout: Readout) -> list[int]:
        """After the batch. The token count is -1 where a graph leaves the image size open."""
        spec, sides = self.spec, images.shape[2:]
        if readout.mean or readout.length:
            return [1 if readout.mean else readout.length, spec.embed_dim]
        if not spec.any_size:
            return [spec.tokens - readout.first, spec.embed_dim]
        patches = math.prod(side // spec.patch_size for side in sides)
        return [-1 if -1 in sides else len(spec.prefix_tokens) + patches - readout.first, spec.embed_dim]
