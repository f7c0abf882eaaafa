"""The quantised form of a matrix, in NumPy. docs/formats.md describes it; the core is what writes it."""

import numpy as np

from .arrays import Array

ROTATION_BLOCK, _INT4_GROUP = 64, 32


def rotation() -> Array:
    """[64, 64], orthogonal: the Hadamard rotation of the native int8 kernels."""
    index = np.arange(ROTATION_BLOCK)

    def parity(bits: Array) -> Array:
        return (-1.0) ** np.sum([bits >> shift & 1 for shift in range(6)], axis=0)

    return (parity(index & index >> 3 & 7)[:, None] * parity(index[:, None] & index) / 8).astype(np.float32)


def dequantize(codes: Array, scales: Array, inputs: int) -> Array:
    """The [inputs, outputs] matrix that codes and float32 scales stand for."""
    outputs = codes.shape[1]
    if scales.ndim == 1:
        rotated = codes * scales
    else:  # four bits: two rows in a byte, and a step and an offset for each group of rows
        packed = codes.view(np.uint8)
        groups = np.stack([packed & 15, packed >> 4], 1).reshape(-1, _INT4_GROUP, outputs)
        rotated = groups * scales[:, None, :, 0] + scales[:, None, :, 1]
    return (rotation() @ rotated.reshape(-1, ROTATION_BLOCK, outputs)).reshape(-1, outputs)[:inputs]
