"""A block's matrix product in each precision."""

import numpy as np
from onnx import TensorProto

from ..model.arrays import Array
from ..model.quantized import ROTATION_BLOCK, rotation
from .writer import Writer


class FloatLinear:
    """Takes and gives [rows, width] in `dtype`; the residual stream and the norms stay float32."""

    def __init__(self, op: Writer, dtype: type[np.floating]) -> None:
        self.op, self.dtype = op, dtype

    def from_stream(self, x: str) -> str:
        return x if self.dtype == np.float32 else self.op("Cast", x, to=TensorProto.FLOAT16)

    def __call__(self, x: str, weight: Array, bias: Array | None) -> str:
        return self.op(
            "Gemm", x, *(array.astype(self.dtype, copy=False) for array in (weight, bias) if array is not None)
        )

    def to_stream(self, x: str, weight: Array, bias: Array, layer_scale: Array | None) -> str:
        if self.dtype == np.float32:
            return self(x, weight, bias) if layer_scale is None else self(x, weight * layer_scale, bias * layer_scale)
        x = self.op("Cast", self(x, weight, bias), to=TensorProto.FLOAT)
        return x if layer_scale is None else self.op("Mul", x, layer_scale)  # folded in, it would underflow


class Int8Linear(FloatLinear):
    """Both sides rotated, then weights scaled by column and activations by row.

    Without VNNI, runtimes add each two neighbouring products in 16 bits, with saturation. So the
    scale also keeps the sum of two neighbouring weights within 128.
    """

    def __init__(self, op: Writer) -> None:
        super().__init__(op, np.float32)
        self._quantized: dict[str, tuple[str, str]] = {}

    def _quantize(self, x: str, width: int, padded: int) -> tuple[str, str]:
        op = self.op
        if padded != width:
            x = op("Pad", x, [0, 0, 0, padded - width])
        x = op("Reshape", op("MatMul", op("Reshape", x, [-1, ROTATION_BLOCK]), rotation()), [-1, padded])
        peak = op("Max", op("ReduceMax", op("Abs", x), axes=[1]), np.float32(1e-30))
        return op("QuantizeLinear", op("Div", x, peak), np.float32(1 / 127), np.uint8(128)), peak

    def __call__(self, x: str, weight: Array, bias: Array | None) -> str:
        op, (inputs, outputs) = self.op, weight.shape
        weight = np.pad(weight, ((0, -inputs % ROTATION_BLOCK), (0, 0)))
        rotated = (rotation().T @ weight.reshape(-1, ROTATION_BLOCK, outputs)).reshape(weight.shape)
        steps = np.maximum(np.abs(rotated).max(0), np.abs(rotated[::2] + rotated[1::2]).max(0)).clip(1e-30) / 127
        codes = np.rint(rotated / steps).astype(np.int8)
        if x not in self._quantized:
            self._quantized[x] = self._quantize(x, inputs, len(weight))
        rows, peak = self._quantized[x]
        sums = op("Cast", op("MatMulInteger", rows, codes, np.uint8(128)), to=TensorProto.FLOAT)
        y = op("Mul", op("Mul", sums, steps / 127), peak)
        return y if bias is None else op("Add", y, bias)
