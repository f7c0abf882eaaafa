"""The forward pass in plain NumPy, in the input's dtype. It checks the kernels and the exports."""

import math
from collections.abc import Sequence

import numpy as np

from .spec import INDEX_SUFFIX, Array, Readout, Step, ViTSpec, Weights

# Normal distribution function and density on a grid: NumPy has no erf.
_GRID_STEP, _GRID_REACH = 1 / 1024, 9
_GRID = np.arange(-_GRID_REACH, _GRID_REACH + _GRID_STEP, _GRID_STEP)
_CDF = np.array([math.erfc(-point / math.sqrt(2)) / 2 for point in _GRID])
_DENSITY = np.exp(-(_GRID**2) / 2) / math.sqrt(2 * math.pi)


def gelu(x: Array) -> Array:
    """The erf form, to 1e-11: a second-order Taylor step from the nearest grid point."""
    inside = np.clip(np.nan_to_num(x), -_GRID_REACH, _GRID_REACH)
    nearest = np.rint((inside + _GRID_REACH) / _GRID_STEP).astype(np.intp)
    offset = inside - _GRID[nearest]
    cdf = _CDF[nearest] + _DENSITY[nearest] * offset * (1 - _GRID[nearest] * offset / 2)
    return (np.maximum(x, -_GRID_REACH) * cdf).astype(x.dtype)


def quick_gelu(x: Array) -> Array:
    return x * (1 + np.tanh(0.851 * x)) / 2  # x * sigmoid(1.702 x), without overflow


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def scores(logits: Array, activation: str) -> Array:
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -logits))
    return softmax(logits) if activation == "softmax" else logits


def linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def layer_norm(weights: Weights, name: str, x: Array, epsilon: float) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    normed = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + epsilon)
    return normed * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)


def batch_norm_terms(weights: Weights, step: Step) -> tuple[Array, Array]:
    scale = weights[f"{step.name}.weight"] / np.sqrt(weights[f"{step.name}._variance"] + step.epsilon)
    return scale, weights[f"{step.name}.bias"] - weights[f"{step.name}._mean"] * scale


def qkv_bias(weights: Weights, name: str) -> Array | None:
    """The packed bias, for layers that hold one for q and v only."""
    if f"{name}.q_bias" not in weights:
        return weights.get(f"{name}.qkv.bias")
    q, v = weights[f"{name}.q_bias"], weights[f"{name}.v_bias"]
    return np.concatenate([q, np.zeros_like(q), v])


def score_bias(weights: Weights, name: str) -> Array | None:
    """[heads, tokens, tokens]: the layer's own relative position bias plus the shared one."""
    biases = [
        weights[f"{owner}.relative_position_bias_table"][weights[f"{owner}.{INDEX_SUFFIX}"]]
        for owner in (name, "rel_pos_bias")
        if f"{owner}.{INDEX_SUFFIX}" in weights
    ]
    return np.sum(biases, axis=0).transpose(2, 0, 1) if biases else None


def qkv_attention(weights: Weights, name: str, x: Array, heads: int, scale: float) -> Array:
    batch, tokens, dim = x.shape
    qkv = x @ weights[f"{name}.qkv.weight"]
    if (bias := qkv_bias(weights, name)) is not None:
        qkv += bias
    q, k, v = qkv.reshape(batch, tokens, 3, heads, dim // heads).transpose(2, 0, 3, 1, 4)
    scores = q @ k.swapaxes(-1, -2) * scale
    if (bias := score_bias(weights, name)) is not None:
        scores += bias
    mixed = (softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape)
    return linear(weights, f"{name}.proj", mixed)


def ffn(weights: Weights, name: str, x: Array, activation: str) -> Array:
    activate = {"gelu": gelu, "quick_gelu": quick_gelu}[activation]
    return linear(weights, f"{name}.fc2", activate(linear(weights, f"{name}.fc1", x)))


def embed_without_norm(spec: ViTSpec, weights: Weights, images: Array) -> Array:
    (rows, columns), patch, batch = spec.grid, spec.patch_size, len(images)
    whole = images[:, :, : rows * patch, : columns * patch]
    patches = whole.reshape(batch, spec.in_chans, rows, patch, columns, patch)
    patches = patches.transpose(0, 2, 4, 1, 3, 5).reshape(batch, rows * columns, -1)
    x = patches @ weights["patch_embed.proj.weight"].reshape(spec.embed_dim, -1).T
    x += weights.get("patch_embed.proj.bias", 0)
    prefix = [weights[name].repeat(batch, axis=0) for name in spec.prefix_tokens]
    return np.concatenate([*prefix, x], axis=1) + weights.get("pos_embed", 0)


def embed(spec: ViTSpec, weights: Weights, images: Array) -> Array:
    x = embed_without_norm(spec, weights, images)
    return x if spec.pre_norm_epsilon is None else layer_norm(weights, "ln_pre", x, spec.pre_norm_epsilon)


def block(spec: ViTSpec, weights: Weights, index: int, x: Array) -> Array:
    name = f"blocks.{index}"
    normed = layer_norm(weights, f"{name}.norm1", x, spec.epsilon)
    mixed = qkv_attention(weights, f"{name}.attn", normed, spec.num_heads, spec.scale)
    x = x + mixed * weights.get(f"{name}.gamma_1", 1)
    normed = layer_norm(weights, f"{name}.norm2", x, spec.epsilon)
    return x + ffn(weights, f"{name}.mlp", normed, spec.activation) * weights.get(f"{name}.gamma_2", 1)


def final_norm(spec: ViTSpec, weights: Weights, x: Array) -> Array:
    return layer_norm(weights, "norm", x, spec.epsilon) if spec.final_norm else x


def forward_tokens(spec: ViTSpec, weights: Weights, images: Array) -> Array:
    x = embed(spec, weights, images)
    for index in range(spec.depth):
        x = block(spec, weights, index, x)
    return final_norm(spec, weights, x)


def run_steps(steps: Sequence[Step], weights: Weights, x: Array) -> Array:
    for step in steps:
        match step.op:
            case "linear":
                x = linear(weights, step.name, x)
            case "layer_norm":
                x = layer_norm(weights, step.name, x, step.epsilon)
            case "batch_norm":
                scale, shift = batch_norm_terms(weights, step)
                x = x * scale + shift
            case "tanh":
                x = np.tanh(x)
            case "flatten":
                x = x.reshape(len(x), -1)
            case "normalize":
                x = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
            case "first":
                x = x[:, 0]
            case "mean":
                x = x.mean(1)
            case "custom":
                raise ValueError(f"{step.name} is a layer that only Paddle can run.")
    return x


def read(tokens: Array, readout: Readout) -> Array:
    x = tokens[:, readout.first :][:, : readout.length or None]
    return x.mean(1) if readout.is_vector else x


def features(spec: ViTSpec, weights: Weights, tokens: Array) -> Array:
    return run_steps(spec.pool, weights, read(tokens, spec.readout))


def run_head(spec: ViTSpec, weights: Weights, read_tokens: Array) -> Array:
    x = run_steps(spec.pool, weights, read_tokens)
    if spec.distilled:
        x = (run_steps(spec.head, weights, x[:, 0]) + run_steps(spec.head_dist, weights, x[:, 1])) / 2
    else:
        x = run_steps(spec.head, weights, x)
    return run_steps(spec.neck, weights, x @ weights["proj"] if spec.project else x)


def output(spec: ViTSpec, weights: Weights, tokens: Array) -> Array:
    return run_head(spec, weights, read(tokens, spec.output_readout))


def forward(spec: ViTSpec, weights: Weights, images: Array) -> Array:
    return output(spec, weights, forward_tokens(spec, weights, images))


def relative_error(actual: Array, expected: Array) -> float:
    """Relative L2 error. Infinite where shapes differ or either side is not finite."""
    if actual.shape != expected.shape:
        return math.inf
    difference = np.linalg.norm(actual.astype(np.float64).ravel() - expected.ravel())
    error = float(difference / max(float(np.linalg.norm(expected.ravel())), 1e-30))
    return error if math.isfinite(error) else math.inf
