"""Checks stored tensors against a spec."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..model.arrays import Array, Weights
from ..model.layers import INDEX_SUFFIX, relative_position_index
from ..model.spec import ViTSpec

_ENCODER = (
    "blocks",
    "patch_embed",
    "ln_pre",
    "norm",
    "fc_norm",
    "rel_pos_bias",
    "cls_token",
    "dist_token",
    "pos_embed",
)


def misfits(spec: ViTSpec, tensors: Weights) -> list[str]:
    """What is missing or misshapen, and what belongs to an encoder but has no place in this one."""
    shapes = spec.weight_shapes()
    problems = []
    for name, shape in shapes.items():
        if name in tensors and tuple(tensors[name].shape) != shape:
            problems.append(f"{name} has shape {list(tensors[name].shape)}, not {list(shape)}")
        elif name not in tensors and not name.endswith(INDEX_SUFFIX):
            problems.append(f"{name} is missing")
    strays = (name for name in tensors if name.partition(".")[0] in _ENCODER and name not in shapes)
    return problems + [f"{name} has no place in it" for name in strays if not name.endswith(INDEX_SUFFIX)]


def summary(problems: list[str]) -> str:
    more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
    return "; ".join(problems[:3]) + more


def take(spec: ViTSpec, tensors: Weights, origin: object) -> dict[str, Array]:
    """Those of the spec's weights that `tensors` has, in float32. Their shapes must have been checked."""
    weights = {}
    for name, shape in spec.weight_shapes().items():
        if name.endswith(INDEX_SUFFIX):
            weights[name] = tensors.get(name, relative_position_index(spec.grid)).astype(np.int64)
        elif name not in tensors:
            continue
        elif (array := tensors[name]).dtype.name not in ("float16", "bfloat16", "float32", "float64"):
            raise ValueError(f"{name} in {origin} holds {array.dtype.name}, but weights must be floats.")
        else:  # allocated on this thread: glibc would keep what other threads allocate, even once it is freed
            ready = array.dtype == np.float32 and array.flags.c_contiguous and array.flags.aligned
            weights[name] = array if ready else np.empty(shape, np.float32)

    def fill(name: str) -> None:
        array = weights[name]
        if array is not tensors[name]:
            array[...] = tensors[name]
        if not np.isfinite([array.min(), array.max()]).all():
            raise ValueError(f"{name} in {origin} holds NaN or infinity. Take an earlier checkpoint.")

    with ThreadPoolExecutor(4) as pool:  # transposing PyTorch's matrices is much of the time to load
        list(pool.map(fill, (name for name in weights if not name.endswith(INDEX_SUFFIX))))
    return weights


def refuse_unused(names: Iterable[str], origin: object, way_out: str) -> None:
    if unused := [name for name in names if not name.endswith(INDEX_SUFFIX)]:
        raise ValueError(f"{origin} holds tensors that the model would not use: {summary(unused)}. {way_out}")


def widen_bfloat16(array: Array) -> Array:
    """Paddle hands bfloat16 to NumPy as uint16."""
    return (array.astype(np.uint32) << 16).view(np.float32) if array.dtype == np.uint16 else array
