"""The parts of a fused encoder that can be called, as stock's can. Each runs a slice of the model's program."""

from typing import Any

import paddle
from paddle import Tensor
from paddle.base.dygraph.base import in_sot_simulation_mode

from ..model.spec import ViTSpec
from . import any_size, custody, summary
from .custom_ops import cast, check_input, untraced
from .devices import on_own_device
from .holders import Holder
from .runner import ProgramRunner

# What model.rel_pos_bias() gives. The blocks have that bias packed, so they take no other in its place.
_SHARED_BIAS = "the model's shared position bias"


class Part(Holder):
    _runner: ProgramRunner

    def _any_weight(self) -> Tensor:
        return self._runner.any_weight()

    def forward(self, x: Tensor) -> Any:
        return on_own_device(self, self._forward, x)

    def _forward(self, x: Tensor) -> Any:
        check_input(x)
        return cast(self._run(cast(x, paddle.float32), in_sot_simulation_mode(), custody.replacements), x.dtype)

    def _out_shape(self, x: Tensor) -> list[int]:
        return list(x.shape)

    @untraced
    def _run(self, x: Tensor, bytecode: bool, replacements: int) -> Tensor:
        """See Backbone._run_op."""
        result = self._runner(x, self._out_shape(x), bytecode)
        summary.report(self._summary_hooks.values(), [self], x, result)
        return result


class LayerNorm(Part):
    pass


class Block(Part):
    """The one part that takes hooks. While any block has one, the model runs block by block."""

    def __init__(self, shared_bias: bool) -> None:
        super().__init__()
        self._shared_bias = shared_bias

    def forward(self, x: Tensor, rel_pos_bias: Any = None) -> Tensor:
        if self._shared_bias and not isinstance(rel_pos_bias, str):
            raise ValueError("This model's blocks share a position bias. Pass rel_pos_bias=model.rel_pos_bias().")
        if not self._shared_bias and rel_pos_bias is not None:
            raise ValueError("A fused block takes no rel_pos_bias but the one that its own model has.")
        return super().forward(x)

    def _accept_hook(self) -> None:
        pass


class PatchEmbed(Part):
    """Gives [batch, patches, dim], and in a foundation model the grid of patches too."""

    def __init__(self, spec: ViTSpec) -> None:
        super().__init__()
        self.img_size, self.patch_size = spec.img_size, (spec.patch_size,) * 2
        self.num_patches = spec.grid[0] * spec.grid[1]
        self._dim, self._pads, self._gives_grid = spec.embed_dim, spec.any_size == "pad", spec.foundation

    def _forward(self, x: Tensor) -> Any:
        check_input(x)
        size, images = self.patch_size[0], x
        if self._pads and x.ndim == 4:
            images, _ = any_size.fit(x, None, (0, 0), size, True, "paddle")
        patches = cast(self._run(images, in_sot_simulation_mode(), custody.replacements), x.dtype)
        return (patches, (images.shape[2] // size, images.shape[3] // size)) if self._gives_grid else patches

    def _out_shape(self, x: Tensor) -> list[int]:
        return [*x.shape[:1], any_size.count_patches(x, self.patch_size[0]), self._dim]


class SharedBias(Holder):
    def forward(self) -> str:
        return _SHARED_BIAS


class Passthrough(Holder):
    """Where stock has an Identity, or a dropout."""

    def forward(self, x: Tensor) -> Tensor:
        return x
