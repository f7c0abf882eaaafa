import re

import numpy as np

from paddle_fused_vit.spec import is_block_matrix

# The largest error of any one value, over the root mean square of all. About 3 times what the
# operands' rounding gives, and far below what one wrong term does.
BOUNDS = {
    "fp32": 2e-5,
    "bf16x3": 1.5e-4,
    "fp16": 1e-2,
    "bf16": 7e-2,
    "int8": 0.15,
    "weight_only_int8": 0.15,
    "weight_only_int4": 0.15,
}


def hadamard_rotation():
    """The stored format's rotation, from its definition."""
    matrix = np.ones((1, 1))
    for _ in range(6):
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = np.array([(-1) ** bin(i & i >> 3 & 7).count("1") for i in range(64)])
    return matrix * signs / 8


def dequantize(codes, scales, inputs):
    if scales.ndim == 1:
        rotated = codes * scales.astype(np.float64)
    else:
        nibbles = np.stack([codes.view(np.uint8) & 15, codes.view(np.uint8) >> 4], 1).reshape(len(scales), 32, -1)
        lines = scales.astype(np.float64)[:, None]
        rotated = nibbles * lines[..., 0] + lines[..., 1]
    columns = codes.shape[1]
    return (hadamard_rotation().T @ rotated.reshape(-1, 64, columns)).reshape(-1, columns)[:inputs]


def quantize(target, weight):
    raw = (weight.ctypes.data, weight.dtype.name, weight.shape)
    codes_shape, scales_shape = target.core.quantize(target.precision, raw)
    codes, scales = (
        np.empty(codes_shape, np.int8),
        np.empty(scales_shape, np.float32 if len(scales_shape) == 1 else np.uint16),
    )
    target.core.quantize(target.precision, raw, codes.ctypes.data, scales.ctypes.data)
    return codes, scales if scales.ndim == 1 else (scales.astype(np.uint32) << 16).view(np.float32)


def balanced(target, weights, heads):
    """Each block, or the one that has no prefix, as the core rescales it."""
    weights = {name: array.astype(np.float32) if array.dtype.kind == "f" else array for name, array in weights.items()}
    for block in {re.match(r"(blocks\.\d+\.)?", name)[0] for name in weights}:
        own = {name.removeprefix(block): array for name, array in weights.items() if name.startswith(block)}
        raw = [(array.ctypes.data, array.dtype.name, array.shape) for array in own.values()]
        target.core.balance(",".join(own), raw, heads)
    return weights


def exact_weights(target, weights, heads=1):
    """In float64. At 4 bits they are the rounded ones, whose own error would hide any other."""
    rounds = target.precision == "weight_only_int4"
    return {
        name: array
        if array.dtype.kind == "i"
        else dequantize(*quantize(target, array), len(array))
        if rounds and is_block_matrix(name)
        else array.astype(np.float64)
        for name, array in (balanced(target, weights, heads) if rounds else weights).items()
    }


def assert_close(target, actual, expected):
    assert actual.shape == expected.shape
    worst = np.abs(actual - expected).max() / np.sqrt(np.mean(expected**2))
    assert worst <= BOUNDS["fp16" if target.fixed_point else target.precision]
