"""Programs in plain NumPy, in the input's dtype. It is the oracle that checks the core and the exports, and no more."""

import math
from collections.abc import Sequence

import numpy as np

from .arrays import Array, Weights
from .layers import (
    Attention,
    Average,
    BatchNorm,
    Embed,
    Ffn,
    Flatten,
    Keep,
    Layer,
    Linear,
    Norm,
    Normalize,
    Output,
    Pool,
    Resume,
    Tanh,
    Weight,
)
from .program import Program
from .spec import ViTSpec
from .vit_programs import TOKENS, features_of, output_of, reading_program, vit_program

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


def run(program: Program, weights: Weights, x: Array) -> dict[str, Array]:
    """The program's outputs, by name."""
    read_again = {layer.source for layer in program if isinstance(layer, Resume | Average)}
    results: dict[int, Array] = {}
    outputs = {}
    for place, layer in enumerate(program):
        if isinstance(layer, Resume):
            x = results[layer.source]
        elif isinstance(layer, Average):
            x = (x + results[layer.source]) / 2
        elif isinstance(layer, Output):
            outputs[layer.name] = x
        else:
            x = _apply(layer, weights, x)
        if place in read_again:
            results[place] = x
    return outputs


def through(layers: Sequence[Layer], weights: Weights, x: Array) -> Array:
    """The result of the last layer."""
    return run((*layers, Output("last")), weights, x)["last"]


def forward(spec: ViTSpec, weights: Weights, images: Array) -> Array:
    return through(vit_program(spec, {"output": output_of(spec)}), weights, images)


def forward_tokens(spec: ViTSpec, weights: Weights, images: Array) -> Array:
    return through(vit_program(spec, {"tokens": TOKENS}), weights, images)


def features(spec: ViTSpec, weights: Weights, tokens: Array) -> Array:
    """From what forward_tokens gives."""
    return through(reading_program(spec, features_of(spec), normalized=True), weights, tokens)


def output(spec: ViTSpec, weights: Weights, tokens: Array) -> Array:
    """From what forward_tokens gives."""
    return through(reading_program(spec, output_of(spec), normalized=True), weights, tokens)


def _apply(layer: Layer, weights: Weights, x: Array) -> Array:
    match layer:
        case Embed():
            return _embed(layer, weights, x)
        case Attention():
            return _attention(layer, weights, x)
        case Ffn():
            activate = {"gelu": gelu, "quick_gelu": quick_gelu}[layer.activation]
            hidden = activate(_linear(layer.fc1, weights, _norm(layer.norm, weights, x)))
            return _linear(layer.fc2, weights, hidden) + (x if layer.residual else 0)
        case Norm():
            return _norm(layer, weights, _kept(x, layer.keep))
        case Linear():
            return _linear(layer, weights, x)
        case Pool():
            return _kept(x, layer.keep).mean(1) if layer.mean else _kept(x, layer.keep)
        case BatchNorm():
            standard = (x - weights[layer.mean]) / np.sqrt(weights[layer.variance] + layer.epsilon)
            return standard * weights[layer.weight] + weights[layer.bias]
        case Tanh():
            return np.tanh(x)
        case Normalize():
            return x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
        case Flatten():
            return x.reshape(len(x), -1)
    raise TypeError(f"The reference has no {layer}.")


def _optional(weights: Weights, name: Weight | None, absent: int = 0) -> Array | int:
    return absent if name is None else weights[name]


def _kept(x: Array, keep: Keep) -> Array:
    return x if keep == Keep() else x[:, keep.first :][:, : keep.length or None]


def _linear(layer: Linear, weights: Weights, x: Array) -> Array:
    return (x @ weights[layer.weight] + _optional(weights, layer.bias)) * _optional(weights, layer.layer_scale, 1)


def _norm(layer: Norm | None, weights: Weights, x: Array) -> Array:
    if layer is None:
        return x
    centred = x - x.mean(-1, keepdims=True)
    normed = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + layer.epsilon)
    return normed * weights[layer.weight] + _optional(weights, layer.bias)


def _embed(layer: Embed, weights: Weights, images: Array) -> Array:
    (batch, channels, height, width), size = images.shape, layer.patch_size
    rows, columns = height // size, width // size
    patches = images[:, :, : rows * size, : columns * size].reshape(batch, channels, rows, size, columns, size)
    patches = patches.transpose(0, 2, 4, 1, 3, 5).reshape(batch, rows * columns, -1)
    x = patches @ weights[layer.weight].reshape(layer.dim, -1).T + _optional(weights, layer.bias)
    prefix = [weights[name].repeat(batch, axis=0) for name in layer.prefix]
    return np.concatenate([*prefix, x], axis=1) + _optional(weights, layer.positions)


def _attention(layer: Attention, weights: Weights, x: Array) -> Array:
    batch, tokens, dim = x.shape

    def by_head(values: Array) -> Array:
        return values.reshape(batch, tokens, layer.heads, dim // layer.heads).transpose(0, 2, 1, 3)

    q, k, v = np.split(_linear(layer.qkv, weights, _norm(layer.norm, weights, x)), 3, axis=-1)
    q, k, v = by_head(q + _optional(weights, layer.q_bias)), by_head(k), by_head(v + _optional(weights, layer.v_bias))
    scores = q @ k.swapaxes(-1, -2) * layer.scale
    for bias in layer.position_biases:
        scores += weights[bias.table][weights[bias.index]].transpose(2, 0, 1)
    attended = (softmax(scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape)
    return _kept(_linear(layer.projection, weights, attended) + (x if layer.residual else 0), layer.keep)
