import numpy as np

from paddle_fused_vit.model import reference
from paddle_fused_vit.model.layers import Attention, Ffn, Linear, Norm, Output, PositionBias, matrices_of, weights_of
from paddle_fused_vit.model.program import to_text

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


def _linear(weights, name, layer_scale=None):
    scale = layer_scale if layer_scale in weights else None
    return Linear.named(name, *weights[f"{name}.weight"].shape, f"{name}.bias" in weights, scale)


def _norm(weights, name, dim):
    return Norm.named(name, dim, 1e-3) if f"{name}.weight" in weights else None


def attention_of(weights, heads, scale, residual=False):
    """The layer with those of a block's weights that are there."""
    qkv, bias = _linear(weights, "attn.qkv"), None
    if "attn.relative_position_index" in weights:
        sizes = (len(weights[f"attn.relative_position_{key}"]) for key in ("index", "bias_table"))
        bias = PositionBias.named("attn", *sizes, heads)
    parts = {"norm": _norm(weights, "norm1", qkv.inputs), "projection": _linear(weights, "attn.proj", "gamma_1")}
    return Attention(dim=qkv.inputs, heads=heads, scale=scale, residual=residual, position_bias=bias, qkv=qkv, **parts)


def ffn_of(weights, activation="gelu", residual=False):
    fc1 = _linear(weights, "mlp.fc1")
    parts = {"norm": _norm(weights, "norm2", fc1.inputs), "fc1": fc1, "fc2": _linear(weights, "mlp.fc2", "gamma_2")}
    return Ffn(dim=fc1.inputs, hidden=fc1.outputs, activation=activation, residual=residual, **parts)


def balanced(target, layers, weights):
    """As the core rescales them."""
    names = weights_of(*layers)
    results = {name: np.empty(weights[name].shape, np.float32) for name in names if weights[name].dtype.kind == "f"}
    raw = [(weights[name].ctypes.data, weights[name].dtype.name, weights[name].shape) for name in names]
    addresses = [results[name].ctypes.data if name in results else 0 for name in names]
    target.core.balance(to_text((*layers, Output()), "fp32"), raw, addresses)
    return weights | results


def exact_outputs(target, program, weights, x):
    """In float64. At 4 bits it uses the rounded weights, whose own error would hide any other."""
    blocks = [layer for layer in program if matrices_of(layer)]
    if blocks and target.precision == "weight_only_int4":
        weights = balanced(target, blocks, weights)
        for matrix in (matrix for layer in blocks for matrix in matrices_of(layer).values()):
            weights[matrix.weight] = dequantize(*quantize(target, weights[matrix.weight]), matrix.inputs)
    weights = {name: array if array.dtype.kind == "i" else array.astype(np.float64) for name, array in weights.items()}
    return list(reference.run(program, weights, x.astype(np.float64)).values())


def run_both(target, layer, weights, x):
    """What the core gives for one layer, and what the reference does."""
    return target.layer(layer, weights)(x), exact_outputs(target, (layer, Output()), weights, x)[0]


def assert_close(target, actual, expected):
    assert actual.shape == expected.shape
    worst = np.abs(actual - expected).max() / np.sqrt(np.mean(expected**2))
    assert worst <= BOUNDS["fp16" if target.fixed_point else target.precision]
