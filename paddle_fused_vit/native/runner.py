"""The core on NumPy arrays, without Paddle. It holds only the packed weights."""

import numpy as np

from ..description import describe_encoder, packed_names
from ..spec import Array, Readout, ViT, Weights
from . import core

STAGES = ("embed", "qkv_attention", "ffn", "layer_norm")


def raw(array: Array) -> tuple[int, str, tuple[int, ...]]:
    assert array.flags.c_contiguous
    return array.ctypes.data, array.dtype.name, array.shape


def balanced(block: Weights, heads: int) -> Weights:
    """One block's weights as the core evens them out before rounding: the same function. Names start at "norm1"."""
    floats = {name: np.array(array, np.float32, order="C") for name, array in block.items() if array.dtype.kind == "f"}
    core.balance(",".join(floats), [raw(array) for array in floats.values()], heads)
    return {**block, **floats}


def quantize(weight: Array, precision: str) -> tuple[Array, Array]:
    """The codes and scales that a saved static model holds for a weight of [inputs, outputs]."""
    codes_shape, scales_shape = core.quantize(precision, raw(weight))
    codes = np.empty(codes_shape, np.int8)
    scales = np.empty(scales_shape, np.float32 if len(scales_shape) == 1 else np.uint16)  # bfloat16, as Paddle takes it
    core.quantize(precision, raw(weight), codes.ctypes.data, scales.ctypes.data)
    return codes, scales


class Encoder:
    def __init__(self, vit: ViT, precision: str) -> None:
        weights = [np.ascontiguousarray(vit.weights[name]) for name in packed_names(vit.spec)]
        self._model = core.Model(describe_encoder(vit.spec, precision), [raw(weight) for weight in weights])
        self._positions = np.array(vit.weights["pos_embed"], order="C") if vit.spec.pos_embed else None

    def __call__(
        self, images: Array, readout: Readout, threads: int | None = None, stage_seconds: Array | None = None
    ) -> Array:
        """What reference.read gives. Adds the time of each of STAGES to float64 `stage_seconds`."""
        images = np.ascontiguousarray(images)
        positions = None if self._positions is None else raw(self._positions)
        call = core.Call(
            raw(images), positions, readout, 0, 0 if stage_seconds is None else stage_seconds.ctypes.data, threads or 0
        )
        tokens = np.empty(self._model.plan(call)[0], np.float32)
        self._model.run(call, tokens.ctypes.data)
        return tokens[:, 0] if readout.is_vector else tokens
