"""A ViT up to its final norm, as a Paddle layer with stock's names that runs as one op."""

from collections.abc import Iterable, Mapping
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base.dygraph.base import in_sot_simulation_mode

from ..model.head import ALL_TOKENS, Readout
from ..model.layers import Output
from ..model.positions import at_any_size
from ..model.program import Program
from ..model.spec import ViTSpec
from ..model.vit_programs import (
    Reading,
    Tap,
    patches_program,
    stem_program,
    tapped_blocks,
    vit_program,
)
from ..native import core
from ..runtime import release_free_memory
from . import any_size, custody, custom_ops, devices, graphs, parameters, parts, summary
from .custom_ops import cast, untraced
from .holders import Holder, HolderList, hold, refuse_change
from .runner import Packing, ProgramRunner


class Backbone(nn.Layer):
    def _build_encoder(self, spec: ViTSpec, weights: Mapping[str, Tensor], precision: str) -> None:
        custody.take_over(self)
        self.spec = spec
        self.num_features = self.embed_dim = spec.embed_dim
        # to_static's bytecode mode can't follow a dataclass's properties, so forward reads none.
        self._grid, self._flops = spec.grid, spec.flops
        self._packing = Packing(precision)
        self._runners: dict[tuple[Any, ...], ProgramRunner] = {}

        slices: dict[str, tuple[parts.Part, Program]] = {"patch_embed": (parts.PatchEmbed(spec), patches_program(spec))}
        for index in range(spec.depth):
            slices[f"blocks.{index}"] = parts.Block(spec.shared_relative_bias), (*spec.block_layers(index), Output())
        for norm in (*spec.pre_norm_layers(), *spec.final_norm_layers()):
            slices[norm.weight.removesuffix(".weight")] = parts.LayerNorm(), (norm, Output())
        holders: dict[str, Holder] = {"blocks": HolderList(), "rel_pos_bias": parts.SharedBias()}
        holders |= {name: part for name, (part, _) in slices.items()}
        for name in spec.encoder_shapes():
            hold(self, name, weights[name], holders)
        for part, program in slices.values():
            part._runner = ProgramRunner(program, self, self._packing)

        # What a loop that was written for the stock model expects to find.
        for name in ("pos_drop", "norm", *["ln_pre"] * spec.foundation):
            if name not in self._sub_layers:
                self.add_sublayer(name, parts.Passthrough())
        if not (spec.foundation or spec.shared_relative_bias):
            self.rel_pos_bias: Any = None
        for layer in self.sublayers():
            layer.freeze()
        graphs.install()

    def _take_any_size(self) -> None:
        self.spec, self._runners = at_any_size(self.spec), {}
        self.patch_embed._runner = ProgramRunner(patches_program(self.spec), self, self._packing)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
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

    def add_sublayer(self, name: str, sublayer: nn.Layer) -> nn.Layer:
        setattr(self, name, sublayer)
        return sublayer

    @property
    def precision(self) -> str:
        """As it was asked for; `kernel` says what runs. fuse(model, precision) gives a copy in another."""
        return self._packing.precision

    @property
    def kernel(self) -> tuple[str, str]:
        """The number format and the kernels that run here, such as ("bf16x3", "amx")."""
        weight = self._packing.dropped.anchor() if self._packing.dropped else self.patch_embed.proj.weight
        return core.choose(self.precision, custom_ops.dtype_name(weight), devices.gpu_of(weight))

    def _any_weight(self) -> Tensor:
        return self.patch_embed._any_weight()

    def repack(self) -> None:
        """Packs the weights again. Only a write through a raw address, kept from before the last call, needs it."""
        self._runner_for("read", *ALL_TOKENS).forget()

    def drop_float_weights(self) -> None:
        """Keeps only the encoder's packed weights. The model and its parts can then be called, and nothing else."""
        if self._packing.dropped:
            return
        no_images = paddle.zeros([0, *self.spec.input_shape])
        self.repack()
        with paddle.no_grad():
            self._run(no_images, "read", list(ALL_TOKENS))
        self._runner_for("read", *ALL_TOKENS).drop_weights()
        release_free_memory()

    def _state_dict_impl(self, *args: Any, **kwargs: Any) -> Any:
        self._packing.require_weights()
        return super()._state_dict_impl(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._packing.require_weights()
        return super()._apply(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        self._packing.require_weights()
        return self.__dict__ | {"_runners": {}}

    def forward_tokens(self, x: Tensor) -> Tensor:
        """[batch, tokens, dim] after the final norm."""
        return devices.on_own_device(self, self._tokens, x)

    def _tokens(self, x: Tensor) -> Tensor:
        return cast(self._read(x, ALL_TOKENS), x.dtype)

    def forward_intermediates(self, x: Tensor, indices: int | Iterable[int], norm: bool = False) -> list[Tensor]:
        """[batch, tokens, dim] after each of these blocks, and with `norm` after the final norm too.

        One number means that many last blocks. Blocks after the last one that is asked for do not run.
        """
        return devices.on_own_device(self, self._intermediates, x, indices, norm)

    def _intermediates(self, x: Tensor, indices: int | Iterable[int], norm: bool) -> list[Tensor]:
        blocks = tapped_blocks(indices, self.spec.depth)
        if self._has_hooks():
            streams = self._block_by_block(x, max(blocks) + 1)
            results = [self.norm(streams[index]) if norm else streams[index] for index in blocks]
        else:
            stacked = self._run(x, "tap", [int(norm), *blocks])
            results = [stacked] if len(blocks) == 1 else paddle.unbind(stacked)
        return [cast(result, x.dtype) for result in results]

    def _read(self, images: Tensor, readout: Readout) -> Tensor:
        """These tokens after the final norm, in float32."""
        first, length, mean = readout
        if self._has_hooks():
            tokens = self.norm(self._block_by_block(images, self.spec.depth)[-1])[:, first:]
            tokens = tokens[:, :length] if length else tokens
            return tokens.mean(1) if mean or length == 1 else tokens
        return self._run(images, "read", [first, length, int(mean)])

    def _has_hooks(self) -> bool:
        hooks = 0
        for block in self.blocks._sub_layers.values():  # a plain loop, which to_static can follow
            hooks += len(block._forward_pre_hooks) + len(block._forward_post_hooks)
        return hooks > 0

    def _block_by_block(self, images: Tensor, count: int) -> list[Tensor]:
        """The stream after each of the first blocks."""
        shared = {"rel_pos_bias": self.rel_pos_bias()} if self.spec.shared_relative_bias else {}
        streams = [self._run(images, "stem", [])]
        for block in self.blocks[:count]:
            streams.append(block(streams[-1], **shared))
        return streams[1:]

    def _run(self, images: Tensor, kind: str, numbers: list[int]) -> Tensor:
        custom_ops.check_input(images)
        spec = self.spec
        positions = self.pos_embed if spec.pos_embed else None
        if spec.any_size and images.ndim == 4:
            pads, patch = spec.any_size == "pad", spec.patch_size
            resampling = "paddle" if spec.foundation else "antialiased" if spec.antialias_positions else "bicubic"
            images, positions = any_size.fit(images, positions, self._grid, patch, pads, resampling)
        return self._run_op(images, positions, kind, numbers, in_sot_simulation_mode(), custody.replacements)

    @untraced
    def _run_op(
        self, images: Tensor, positions: Tensor | None, kind: str, numbers: list[int], bytecode: bool, replacements: int
    ) -> Tensor:
        """to_static's `bytecode` mode does not look in here, and so holds no weight itself.

        It passes only plain arguments, and traces again when one changes. `replacements` does when a parameter
        is replaced.
        """
        runner, shape = self._runner_for(kind, *numbers), self._out_shape(images, kind, numbers)
        stacked = len(shape) == 4
        result = custom_ops.in_parts(
            lambda part: runner(part, shape, bytecode, positions), images, self._flops, int(stacked)
        )
        if hooks := self._sub_layers["patch_embed"]._summary_hooks:
            reported = (
                [self.patch_embed] if kind == "stem" else [part for part in self.children() if isinstance(part, Holder)]
            )
            summary.report(hooks.values(), reported, images, result)
        return result

    def _runner_for(self, kind: str, *numbers: int) -> ProgramRunner:
        """`read` takes a Readout's fields, `tap` whether to norm and then the blocks, and `stem` nothing."""
        if (kind, *numbers) not in self._runners:
            if kind == "read":
                program = vit_program(self.spec, {"output": Reading(Readout(numbers[0], numbers[1], bool(numbers[2])))})
            elif kind == "tap":
                taps = [Tap(block, norm=bool(numbers[0])) for block in numbers[1:]]
                program = vit_program(self.spec, {f"tap{place}": tap for place, tap in enumerate(taps)})
            else:
                program = stem_program(self.spec)
            self._runners[(kind, *numbers)] = ProgramRunner(program, self, self._packing)
        return self._runners[(kind, *numbers)]

    def _out_shape(self, images: Tensor, kind: str, numbers: list[int]) -> list[int]:
        """With -1 for what a graph leaves open. Several taps are stacked."""
        spec, batch = self.spec, images.shape[0] if images.ndim else -1
        first, length, mean = numbers if kind == "read" else ALL_TOKENS
        if mean or length == 1:
            return [batch, spec.embed_dim]
        patches = any_size.count_patches(images, spec.patch_size) if spec.any_size else self._grid[0] * self._grid[1]
        tokens = length or (-1 if patches < 0 else len(spec.prefix_tokens) + patches - first)
        taps = len(numbers) - 1 if kind == "tap" else 1
        return [*[taps] * (taps > 1), batch, tokens, spec.embed_dim]
