"""A factory's `pretrained`, loaded as PaddleClas loads it: what does not fit is passed over, and named."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...model.arrays import Array
from ...model.layers import BIAS_TABLE, INDEX_SUFFIX
from ...model.positions import resized_positions
from ...model.spec import ViTSpec
from ...notice import notify
from ..tensors import summary, take
from .checkpoint import choose_prefix, open_checkpoint, parent_prefix, under


def _from_cae_pretraining(spec: ViTSpec, tensors: dict[str, Array], learned_positions: bool) -> dict[str, Array]:
    """What the loader of PaddleClas's cae_* factories does to a file first."""
    if not spec.final_norm and "fc_norm.weight" not in tensors:
        tensors = {re.sub(r"^norm\.", "fc_norm.", key): array for key, array in tensors.items()}
    if spec.relative_bias and not spec.shared_relative_bias and f"rel_pos_bias.{BIAS_TABLE}" in tensors:
        shared = tensors.pop(f"rel_pos_bias.{BIAS_TABLE}")
        tensors |= {f"blocks.{index}.attn.{BIAS_TABLE}": shared for index in range(spec.depth)}
    if learned_positions and (table := tensors.get("pos_embed")) is not None and table.ndim == 3:
        side = math.isqrt(table.shape[1] - 1)
        if side**2 == table.shape[1] - 1 and table.shape[1] != spec.tokens:
            tensors["pos_embed"] = resized_positions(table, (side, side), spec.grid)
    return tensors


def _sine_positions(spec: ViTSpec) -> Array:
    """CAE's fixed table. Its grid has the columns outermost, and its class token gets zeros."""
    quarter = spec.embed_dim // 4
    frequencies = 10000.0 ** -(np.arange(quarter) / quarter)
    angles = [np.outer(axis, frequencies) for axis in np.divmod(np.arange(math.prod(spec.grid)), spec.grid[0])]
    table = np.concatenate([wave(angle) for angle in angles for wave in (np.sin, np.cos)], 1)
    return np.pad(table, ((1, 0), (0, 0)))[None].astype(np.float32)


def _fixed_start(name: str, spec: ViTSpec, arguments: Mapping[str, Any]) -> Array | None:
    """The values that stock gives a weight, where they are not random and differ from ours."""
    shape, cae = spec.weight_shapes()[name], spec.qkv_bias == "qv"
    if name.endswith(BIAS_TABLE):
        return np.zeros(shape, np.float32)
    if ".gamma_" in name:
        return np.full(shape, arguments.get("init_values", 0.1) if cae else 0, np.float32)
    if name == "pos_embed" and cae and not arguments.get("use_abs_pos_emb", True):
        return _sine_positions(spec)
    return None


def read(path: Path, spec: ViTSpec, name: str, arguments: Mapping[str, Any]) -> tuple[dict[str, Array], list[str]]:
    """The weights that are known, and the names of those that the model uses and that were never trained."""
    everything, found = open_checkpoint(path)
    # CAE's factories name the entries of a file that may hold the model.
    entries = [key for key in arguments.get("model_key", "").split("|") if under(everything, f"{key}.")]
    at = choose_prefix(found, entries[0] if entries else None, path)
    shapes = spec.weight_shapes()
    tensors = under(everything, at)
    # The aesthetic model's scorer lies beside its ViT.
    wrapper = under(everything, parent_prefix(at))
    scorer = {key: wrapper[key] for step in spec.neck for key in step.weight_shapes() if key in wrapper}
    tensors |= scorer
    outside = [key for key in everything if not key.startswith(at) and not key.endswith(tuple(scorer))]
    if spec.qkv_bias == "qv":
        tensors = _from_cae_pretraining(spec, tensors, bool(arguments.get("use_abs_pos_emb")))
    fitting = {key: array for key, array in tensors.items() if array.shape == shapes.get(key)}
    if not any(key.startswith("blocks.") and array.ndim == 2 and "weight" in key for key, array in fitting.items()):
        raise ValueError(f"{path} is for another model: none of its blocks fits {name}.")

    unused_proj = () if spec.project else ("proj",)
    fresh = [key for key in shapes if key not in fitting and key not in unused_proj and not key.endswith(INDEX_SUFFIX)]
    starts = {key: values for key in fresh if (values := _fixed_start(key, spec, arguments)) is not None}
    fresh = [key for key in fresh if not (key == "pos_embed" and key in starts)]  # that table is never trained
    if fresh:
        reasons = [
            f"{key} has shape {list(tensors[key].shape)}, not {list(shapes[key])}"
            if key in tensors
            else f"{key} is missing"
            for key in fresh
        ]
        notify(f"{name} starts these weights fresh, as PaddleClas does. In {path}, {summary(reasons)}.")
    if extra := outside + [key for key in tensors if key not in shapes and not key.endswith(INDEX_SUFFIX)]:
        notify(f"{name} has no place for these tensors of {path}: {summary(extra)}.")
    return take(spec, fitting, path) | starts, fresh
