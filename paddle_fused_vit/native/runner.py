"""The core on NumPy arrays, without Paddle."""

from dataclasses import replace

import numpy as np

from ..model.arrays import Array, Weights
from ..model.layers import Attention, Ffn, Output
from ..model.program import Program, output_names, packed_weights, positions_of, to_text
from . import core


def raw(array: Array) -> tuple[int, str, tuple[int, ...]]:
    assert array.flags.c_contiguous
    return array.ctypes.data, array.dtype.name, array.shape


def without_position_biases(layer: Attention | Ffn) -> Attention | Ffn:
    """What is left has the weights that balancing and rounding can change."""
    return replace(layer, position_bias=None, shared_position_bias=None) if isinstance(layer, Attention) else layer


def balanced(layer: Attention | Ffn, weights: Weights) -> dict[str, Array]:
    """The layer's weights in float32, as the core evens them out before rounding: the same function."""
    program = (without_position_biases(layer), Output())
    given = {str(name): np.ascontiguousarray(weights[name], np.float32) for name in packed_weights(program)}
    results = {name: np.empty_like(array) for name, array in given.items()}
    core.balance(
        to_text(program, "fp32"), list(map(raw, given.values())), [out.ctypes.data for out in results.values()]
    )
    return results


def quantize(weight: Array, precision: str) -> tuple[Array, Array]:
    """The codes and scales that a saved static model holds for a weight of [inputs, outputs]."""
    codes_shape, scales_shape = core.quantize(precision, raw(weight))
    codes = np.empty(codes_shape, np.int8)
    scales = np.empty(scales_shape, np.float32 if len(scales_shape) == 1 else np.uint16)  # bfloat16, as Paddle takes it
    core.quantize(precision, raw(weight), codes.ctypes.data, scales.ctypes.data)
    return codes, scales


class PackedProgram:
    """A program on the CPU. It holds only the packed weights."""

    def __init__(self, program: Program, weights: Weights, precision: str, _donor: core.Model | None = None) -> None:
        names, places = packed_weights(program), {name: place for place, name in enumerate(weights)}
        arrays = [np.ascontiguousarray(weights[name]) for name in names]
        self._model: core.Model = core.Model(
            to_text(program, precision),
            list(map(raw, arrays)),
            versions=[places[name] for name in names],
            donor=_donor,
        )
        self._outputs = output_names(program)
        positions = positions_of(program)
        self._positions = None if positions is None else np.array(weights[positions], order="C")

    def __call__(self, x: Array, threads: int | None = None, layer_seconds: Array | None = None) -> dict[str, Array]:
        """The outputs, by name. Adds the time of each layer to float64 `layer_seconds`."""
        x = np.ascontiguousarray(x)
        call = core.Call(
            raw(x),
            None if self._positions is None else raw(self._positions),
            layer_seconds=0 if layer_seconds is None else layer_seconds.ctypes.data,
            threads=threads or 0,
        )
        outputs = [np.empty(shape, np.float32) for shape in self._model.plan(call)[0]]
        self._model.run(call, [output.ctypes.data for output in outputs])
        return dict(zip(self._outputs, outputs, strict=True))


def pack_together(
    first: Program, second: Program, weights: Weights, precision: str
) -> tuple[PackedProgram, PackedProgram]:
    """Two programs over the same weights, which share the layers that they have in common."""
    packed = PackedProgram(first, weights, precision)
    return packed, PackedProgram(second, weights, precision, packed._model)
