"""Recognises a standard pre-norm block in a model that we don't know, by its parts and then by what it computes."""

from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from paddle import nn

from ..model import reference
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


def named_parts(block: nn.Layer, name: str = "") -> list[tuple[str, nn.Layer]]:
    """The block and all below it, but for what we have added."""
    children = ((key, part) for key, part in block._sub_layers.items() if part is not None and key != STORED)
    return [(name, block), *(entry for key, part in children for entry in named_parts(part, f"{name}.{key}"))]


def settings_of(part: nn.Layer) -> tuple[Any, ...]:
    """A layer's own plain attributes, such as a scale or an epsilon."""
    plain = (bool, int, float, str, np.number)
    ignored = ("training", "_full_name", "_built", "_dtype", "_name", "name", "_init_in_dynamic_mode")
    return tuple((key, value) for key, value in vars(part).items() if isinstance(value, plain) and key not in ignored)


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


class BlockReader:
    def __init__(self) -> None:
        self._passed_many_tokens: set[Any] = set()

    def read(self, block: nn.Layer) -> tuple[Attention, Ffn] | None:
        """None unless the block computes just these two layers. Their weights' names start below it."""
        if any(has_hooks(part) or "forward" in vars(part) for _, part in named_parts(block)):
            return None
        state = block.state_dict()
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        try:
            attention, ffn = _layers_by_name(block, shapes)
            fits = shapes_of(attention, ffn) == shapes and attention.dim // attention.heads <= MAX_HEAD_SIZE
            if not fits or any(state[name].dtype not in (*FLOATS, paddle.int64) for name in shapes):
                return None
            return self._probe(block, attention, ffn)
        except Exception:  # it lacks a part, or fails on plain tokens, in whatever way its own code does
            return None

    def _probe(self, block: nn.Layer, attention: Attention, ffn: Ffn) -> tuple[Attention, Ffn] | None:
        """On a copy with random weights, since a fresh block's zero biases and tiny layer scales hide its terms."""
        # Many tokens take long, and blocks that differ only in a rate of dropout need them once.
        kind = tuple(
            (name, type(part), *(item for item in settings_of(part) if not isinstance(item[1], float | np.floating)))
            for name, part in named_parts(block)
            if name != ".drop_path"
        )
        lengths = [_FEW_TOKENS] if kind in self._passed_many_tokens else [_FEW_TOKENS, _MANY_TOKENS]
        with probe.plain_twin(block) as twin:
            state = twin.state_dict()
            weights = random_arrays({name: tuple(t.shape) for name, t in state.items() if t.is_floating_point()})
            for name, array in weights.items():
                state[name].set_value(array)
            weights |= {name: tensor.numpy() for name, tensor in state.items() if name not in weights}

            candidates = [ffn, replace(ffn, activation="quick_gelu")]
            for tokens in [attention.position_bias.tokens] if attention.position_bias else lengths:
                batch = 2 if tokens < _MANY_TOKENS else 1
                x = np.random.default_rng(0).standard_normal((batch, tokens, attention.dim), np.float32)
                added, halfway = twin(paddle.to_tensor(x)).numpy() - x, reference.through([attention], weights, x)
                candidates = [
                    candidate
                    for candidate in candidates
                    if not probe.difference(reference.through([candidate], weights, halfway) - x, added, _TOLERANCE)
                ]
                if not candidates:
                    return None
        self._passed_many_tokens.add(kind)
        return attention, candidates[0]
