"""Weights that show a wrong kernel: untrained models have zero biases and zero layer scales."""

import math
from collections.abc import Mapping

import numpy as np

from .arrays import Array, Shape
from .layers import INDEX_SUFFIX, relative_position_index
from .spec import ViTSpec


def random_arrays(shapes: Mapping[str, Shape], seed: int = 0) -> dict[str, Array]:
    """Each layer keeps the size of its input, so that every part shows in the output."""
    generator = np.random.default_rng(seed)
    arrays = {}
    for name, shape in shapes.items():
        array = generator.random(shape, np.float32)
        array -= 0.5
        if len(shape) == 1 and not name.endswith(("bias", "_mean")):
            array += 1
        elif name.endswith("weight") or name == "proj":
            array *= math.sqrt(12 / (shape[0] if len(shape) == 2 else math.prod(shape[1:])))
        arrays[name] = array
    return arrays


def random_weights(spec: ViTSpec, seed: int = 0) -> dict[str, Array]:
    shapes = spec.weight_shapes()
    indices = {name: relative_position_index(spec.grid) for name in shapes if name.endswith(INDEX_SUFFIX)}
    return random_arrays({name: shape for name, shape in shapes.items() if name not in indices}, seed) | indices
