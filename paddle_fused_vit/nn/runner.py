"""Runs a program over the parameters of some Paddle layers, eagerly or into a graph."""

from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.base.dygraph.base import in_to_static_mode

from ..model.layers import Attention, Ffn, matrices_of, with_codes
from ..model.precision import check_precision, is_quantized
from ..model.program import Program, packed_weights, to_text
from . import dropped
from .custody import Custody, Slot
from .custom_ops import run_program
from .stored import STORED, stored_weights


class Packing:
    """How a model's weights are packed. All its runners share one."""

    def __init__(self, precision: str) -> None:
        self.precision = check_precision(precision)
        self.dropped: dropped.Dropped | None = None

    def require_weights(self) -> None:
        if self.dropped:
            dropped.refuse()

    def __getstate__(self) -> dict[str, Any]:
        self.require_weights()
        return vars(self)


def _owner(root: nn.Layer, path: list[str]) -> nn.Layer:
    for name in path:
        root = root._sub_layers[name]
    return root


def _slot(root: nn.Layer, name: str) -> Slot:
    steps = name.split(".")  # the bytecode mode of Paddle 3.0 mistranslates a starred assignment
    path, key = steps[:-1], steps[-1]
    owner = _owner(root, path)
    return Slot(owner._buffers if key in owner._buffers else owner._parameters, key)


class ProgramRunner:
    """The program's weights are those of these names below `root`, whose tables are under custody.

    It keeps no reference to `root`, so a model that owns it is freed as soon as it is let go.
    """

    def __init__(self, program: Program, root: nn.Layer, packing: Packing) -> None:
        self.program, self.packing = program, packing
        self._slots = {str(name): _slot(root, name) for name in packed_weights(program)}
        self._custody = Custody(self._slots.values())
        # For each layer that can be quantised, the sublayers of its block: that of NAME.attn.qkv.weight.
        self._homes = [
            (layer, _owner(root, next(iter(matrices_of(layer).values())).weight.split(".")[:-3])._sub_layers)
            for layer in program
            if isinstance(layer, Attention | Ffn)
        ]
        self._texts: dict[str, str] = {}  # by precision, or by the name of a pin

    def __call__(self, x: Tensor, out_shape: list[int], bytecode: bool, positions: Tensor | None = None) -> Tensor:
        """`bytecode` says that to_static's bytecode mode is the caller. Call this only from an untraced function."""
        if paddle.in_dynamic_mode() or in_to_static_mode():
            weights, text = self._arguments(may_be_saved=not (bytecode or paddle.in_dynamic_mode()))
        elif bytecode:  # it first asks only for the result's shape
            weights, text = [x], ""
        else:
            raise RuntimeError("A fused layer can't run under paddle.enable_static(). Use paddle.jit.to_static.")
        return run_program(text, x, weights, out_shape, positions, own_weights=True)

    def any_weight(self) -> Tensor:
        """To tell the device from. No seal breaks, so don't keep it."""
        return self.packing.dropped.anchor() if self.packing.dropped else self._custody.slots[0].peek()

    def forget(self) -> None:
        """Has the next call read and pack the weights again."""
        self.packing.require_weights()
        self._custody.forget()

    def drop_weights(self) -> None:
        """Pins what this program was last packed to, and frees its weights. Slices of it can still run."""
        self.packing.dropped = dropped.Dropped(list(self._slots), self._custody)
        for _, home in self._homes:
            for key in [key for key in home if key.startswith(STORED)]:
                del home[key]

    def _arguments(self, may_be_saved: bool) -> tuple[list[Tensor], str]:
        precision, pinned = self.packing.precision, self.packing.dropped
        if pinned and not may_be_saved:
            if pinned.name not in self._texts:
                self._texts[pinned.name] = f"{pinned.name}\n{to_text(self.program, precision, pinned.weight_names)}"
            return [pinned.anchor()], self._texts[pinned.name]
        self.packing.require_weights()
        if may_be_saved and is_quantized(precision):
            return self._quantized_arguments()
        if paddle.in_dynamic_mode():
            self._custody.seal()
        if precision not in self._texts:
            self._texts[precision] = to_text(self.program, precision)
        return self._custody.peek(), self._texts[precision]

    def _quantized_arguments(self) -> tuple[list[Tensor], str]:
        weights = {name: slot.peek() for name, slot in self._slots.items()}
        for layer, home in self._homes:
            weights |= stored_weights(home, layer, self._slots, self.packing.precision)
        return list(weights.values()), to_text(
            tuple(map(with_codes, self.program)), self.packing.precision, list(weights)
        )
