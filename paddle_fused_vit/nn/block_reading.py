"""Recognises a standard pre-norm block in a model that we don't know, by its parts and then by what it computes."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from inspect import isroutine
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ..model import reference
from ..model.arrays import Weights
from ..model.layers import BIAS_TABLE, INDEX_SUFFIX, Attention, Ffn, Linear, Norm, PositionBias, shapes_of, vector
from ..model.random_weights import random_arrays
from ..model.spec import MAX_HEAD_SIZE
from ..sources.paddleclas import probe
from ..sources.paddleclas.parts import has_hooks
from .custom_ops import FLOATS
from .stored import STORED

_TOLERANCE = 2e-5  # relative L2 of what a block adds. Rounding gives 1e-6, and GELU's tanh form over 1e-4.
_FEW_TOKENS = 19
_MANY_TOKENS = 1031  # more than a window or a chunk of any block that we know to have them
# Factors on weights that make scores, and then the FFN's values, large enough to meet any clamp.
_ENLARGED = ({"attn.qkv.weight": 12}, {"mlp.fc1.weight": 1e3, "mlp.fc2.weight": 1e3})
_ENLARGED_TOLERANCE = 2e-3  # float32 holds such scores less well

_TENSOR = "a tensor"
# Paddle's own notes, and those of blockwise.py.
_NO_SETTINGS = {*vars(nn.Layer()), "forward", "_patched_name", "_weight_attr", "_bias_attr", "_runner", "_as_fused"}


def named_parts(block: nn.Layer, name: str = "") -> list[tuple[str, nn.Layer]]:
    """The block and all below it, but for what we have added."""
    children = (
        (key, part) for key, part in block._sub_layers.items() if part is not None and not key.startswith(STORED)
    )
    return [(name, block), *(entry for key, part in children for entry in named_parts(part, f"{name}.{key}"))]


def _snapshot(value: Any, depth: int = 4) -> Any:
    """Equal for two values that have the same content, down to some depth."""
    if value is None or isinstance(value, bool | int | float | str | np.generic | type) or isroutine(value):
        return value
    if isinstance(value, paddle.Tensor):
        return _TENSOR
    if isinstance(value, np.ndarray):
        return value.shape, value.tobytes()
    if isinstance(value, nn.Layer) or depth == 0:
        return type(value)
    if isinstance(value, tuple | list):
        return [_snapshot(item, depth - 1) for item in value]
    if isinstance(value, partial):
        return _snapshot((value.func, value.args, value.keywords), depth)
    members = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
    if members is None:
        return repr(value)
    return [(key, _snapshot(item, depth - 1)) for key, item in members.items()]


def settings_of(part: nn.Layer) -> dict[str, Any]:
    """A layer's own attributes, such as a scale, a window or an activation function."""
    return {key: _snapshot(value) for key, value in vars(part).items() if key not in _NO_SETTINGS}


def looks_like_a_block(layer: nn.Layer) -> bool:
    return {"norm1", "attn", "norm2", "mlp"} <= layer._sub_layers.keys()


def _layers_by_name(block: Any, shapes: dict[str, tuple[int, ...]]) -> tuple[Attention, Ffn]:
    """What the block would be, if its parts do what their names say."""
    dim, hidden = shapes["mlp.fc1.weight"]
    heads = block.attn.num_heads

    def present(name: str) -> str | None:
        return name if name in shapes else None

    def linear(name: str, inputs: int, outputs: int, layer_scale: str = "") -> Linear:
        return Linear.named(name, inputs, outputs, f"{name}.bias" in shapes, present(layer_scale))

    def norm(name: str) -> Norm:
        return Norm.named(name, dim, getattr(block, name)._epsilon, f"{name}.bias" in shapes)

    table, index = shapes.get(f"attn.{BIAS_TABLE}"), shapes.get(f"attn.{INDEX_SUFFIX}")
    attention = Attention(
        dim=dim,
        heads=heads,
        scale=float(getattr(block.attn, "scale", (dim // heads) ** -0.5)),
        norm=norm("norm1"),
        q_bias=vector(present("attn.q_bias"), dim),
        v_bias=vector(present("attn.v_bias"), dim),
        position_bias=PositionBias.named("attn", index[0], table[0], heads) if table and index else None,
        qkv=linear("attn.qkv", dim, 3 * dim),
        projection=linear("attn.proj", dim, dim, "gamma_1"),
    )
    fc1, fc2 = linear("mlp.fc1", dim, hidden), linear("mlp.fc2", hidden, dim, "gamma_2")
    return attention, Ffn(dim=dim, hidden=hidden, activation="gelu", norm=norm("norm2"), fc1=fc1, fc2=fc2)


def _kind_of(block: nn.Layer) -> list[Any]:
    """Equal for blocks that differ only in their weights' values and their rates of dropout."""
    kind = []
    for name, part in named_parts(block):
        settings = settings_of(part)
        if "drop" in type(part).__name__.lower():
            settings = {key: value for key, value in settings.items() if not isinstance(value, float | np.floating)}
        kind.append((name, type(part), settings))
    return kind


class _Trial:
    """Runs a copy of a block beside the reference, and keeps the activations with which the two agree."""

    def __init__(self, twin: nn.Layer, attention: Attention, ffn: Ffn) -> None:
        self._twin, self._state, self._attention = twin, twin.state_dict(), attention
        self.weights = {name: tensor.numpy() for name, tensor in self._state.items()}
        self.candidates = [ffn, replace(ffn, activation="quick_gelu")]

    def set_weights(self, weights: Weights) -> None:
        self.weights |= weights
        for name, array in weights.items():
            self._state[name].set_value(array)

    def run(self, tokens: int, tolerance: float, with_input: bool = False) -> None:
        """Compares what the block adds to its input, or `with_input` the sum."""
        if not self.candidates:
            return
        attention = self._attention
        tokens = attention.position_bias.tokens if attention.position_bias else tokens
        x = np.random.default_rng(0).standard_normal((1 + (tokens < _MANY_TOKENS), tokens, attention.dim), np.float32)
        theirs, halfway = self._twin(paddle.to_tensor(x)).numpy(), reference.through([attention], self.weights, x)
        base = 0 if with_input else x
        self.candidates = [
            ffn
            for ffn in self.candidates
            if not probe.difference(reference.through([ffn], self.weights, halfway) - base, theirs - base, tolerance)
        ]


class BlockReader:
    def __init__(self) -> None:
        self._thoroughly_probed: list[Any] = []  # kinds of block

    def read(self, block: nn.Layer) -> tuple[Attention, Ffn] | None:
        """None unless the block computes just these two layers. Their weights' names start below it."""
        parts = [part for _, part in named_parts(block)]
        if any(has_hooks(part) or "forward" in vars(part) or _TENSOR in repr(settings_of(part)) for part in parts):
            return None
        tensors = dict(block.named_parameters()) | dict(block.named_buffers())
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        try:
            attention, ffn = _layers_by_name(block, shapes)
            fits = shapes_of(attention, ffn) == shapes and attention.dim // attention.heads <= MAX_HEAD_SIZE
            if not fits or any(tensor.dtype not in (*FLOATS, paddle.int64) for tensor in tensors.values()):
                return None
            return self._probe(block, attention, ffn)
        except Exception:  # it lacks a part, or fails on plain tokens, in whatever way its own code does
            return None

    def _probe(self, block: nn.Layer, attention: Attention, ffn: Ffn) -> tuple[Attention, Ffn] | None:
        """With its own weights and then random ones, since zero biases and tiny layer scales hide a block's terms."""
        kind = _kind_of(block)
        with probe.plain_twin(block) as twin:
            trial, before = _Trial(twin, attention, ffn), (_kind_of(twin), len(twin.buffers()))
            trial.run(_FEW_TOKENS, probe.TOLERANCE, with_input=True)
            drawn = random_arrays(
                {name: array.shape for name, array in trial.weights.items() if array.dtype.kind == "f"}
            )
            trial.set_weights(drawn)
            trial.run(_FEW_TOKENS, _TOLERANCE)
            if kind not in self._thoroughly_probed:
                trial.run(_MANY_TOKENS, _TOLERANCE)
                for factors in _ENLARGED:
                    trial.set_weights(drawn | {name: drawn[name] * factor for name, factor in factors.items()})
                    trial.run(_FEW_TOKENS, _ENLARGED_TOLERANCE)
            keeps_something = (_kind_of(twin), len(twin.buffers())) != before  # such as its attention map
        if keeps_something or not trial.candidates:
            return None
        self._thoroughly_probed.append(kind)
        return attention, trial.candidates[0]
