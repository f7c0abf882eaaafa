"""The patch embedding and the blocks of an exported graph that has stock ops."""

import math
from typing import Any

import numpy as np

from ....model.arrays import Array
from ....model.head import ALL_TOKENS
from ....model.layers import BIAS_TABLE, INDEX_SUFFIX, relative_position_index
from ....model.spec import ViTSpec
from .cursor import Cursor
from .graph import FROM_IMAGES, Op

_PREFIX_TOKENS = ("cls_token", "dist_token")


def _read_embedding(ops: Cursor, images: Array) -> dict[str, Any]:
    convolution = ops.take("conv2d")
    weight, settings = convolution.constants[0], convolution.attributes
    dim, channels, patch, _ = weight.shape
    if [*weight.shape[1:], *settings["strides"]] != [images.shape[1], *[patch] * 4] or any(settings["paddings"]):
        ops.refuse("a plain ViT cuts square patches that neither overlap nor are padded")
    patches = (images.shape[2] // patch) * (images.shape[3] // patch)
    ops.weights["patch_embed.proj.weight"] = weight
    if (bias := ops.term("add", dim)) is not None:
        ops.weights["patch_embed.proj.bias"] = bias

    prefix: list[Array] = []
    positions = None
    while ops.next_is("concat", "add"):
        op = ops.take("concat", "add")
        if op.kind == "concat":
            *tokens, rest = op.operands[0]
            if rest is not FROM_IMAGES or any(part is FROM_IMAGES or part.shape[2:] != (dim,) for part in tokens):
                ops.refuse("a plain ViT only puts learned tokens before the patches")
            added = [token for part in tokens for token in part[0]]
            prefix = added + prefix
            positions = None if positions is None else np.pad(positions, ((len(added), 0), (0, 0)))
        elif (table := op.constants[0]).shape[-2:] == (len(prefix) + patches, dim):
            positions = table.reshape(-1, *table.shape[-2:])[0] + (0 if positions is None else positions)
        else:
            ops.refuse("a plain ViT adds a position to each token here")
    if len(prefix) > len(_PREFIX_TOKENS):
        ops.refuse(f"it has {len(prefix)} tokens before the patches, and up to two are implemented")
    ops.weights |= {name: token[None, None] for name, token in zip(_PREFIX_TOKENS, prefix, strict=False)}
    if positions is not None:
        ops.weights["pos_embed"] = positions[None]
    two_norms = [op.kind for op in list(ops.left)[:2]] == ["layer_norm"] * 2
    return {
        "img_size": images.shape[2:],
        "patch_size": patch,
        "in_chans": channels,
        "embed_dim": dim,
        "patch_bias": bias is not None,
        "prefix_tokens": _PREFIX_TOKENS[: len(prefix)],
        "pos_embed": positions is not None,
        "pre_norm_epsilon": ops.layer_norm("ln_pre") if two_norms else None,
    }


def _read_qkv(ops: Cursor, name: str) -> float:
    """One product or three, and their split into heads. Returns the factor that q gets."""
    parts, scale = [ops.linear()], 1.0
    while not ops.next_is("matmul", joins_two=True):
        if ops.next_is("matmul", "linear_v2"):
            parts.append(ops.linear())
        elif ops.next_is("scale") and not ops.left[0].attributes["bias"]:
            scale *= ops.factor()
        else:
            ops.take("slice", "split", "split_with_num", "unbind")
    if len(parts) == 1:
        ops.store(name, *parts[0])
    elif len(parts) == 3 and len({weight.shape for weight, _ in parts}) == 1:
        biases = [np.zeros(weight.shape[1], np.float32) if bias is None else bias for weight, bias in parts]
        ops.store(name, np.concatenate([weight for weight, _ in parts], 1), np.concatenate(biases))
    else:
        ops.refuse("a plain ViT makes q, k and v of one width, by one product or three")
    return scale


def _store_score_bias(ops: Cursor, name: str, bias: Array, grid: tuple[int, int]) -> None:
    """The graph holds a bias for each pair of tokens, and we keep one for each distance."""
    index = relative_position_index(grid)
    if bias.ndim >= 3 and bias.shape[-2:] == index.shape:
        by_pair = bias.reshape(-1, *bias.shape[-3:])[0].transpose(1, 2, 0)
        table = np.zeros((index.max() + 1, by_pair.shape[-1]), np.float32)
        table[index] = by_pair
        if np.array_equal(table[index], by_pair):
            ops.weights |= {f"{name}.{BIAS_TABLE}": table, f"{name}.{INDEX_SUFFIX}": index}
            return
    ops.refuse("the only bias or mask on scores that is implemented is BEiT's, by relative position")


def _read_activation(ops: Cursor) -> str:
    if ops.next_is("scale"):
        if not math.isclose(ops.factor(), 1.702, rel_tol=1e-6):
            ops.refuse("a plain ViT has GELU or QuickGELU here")
        ops.take("sigmoid")
        ops.take("multiply", joins_two=True)
        return "quick_gelu"
    if ops.take("gelu").attributes["approximate"]:
        ops.refuse("it is GELU's tanh approximation, not the erf form")
    return "gelu"


def _read_branch_end(ops: Cursor, name: str, layer_scale: str) -> None:
    """A branch's last product, its layer scale, and the add that joins it to the stream."""
    weight, bias = ops.linear()
    ops.store(name, weight, bias)
    if (gamma := ops.term("multiply", weight.shape[1])) is not None:
        ops.weights[layer_scale] = gamma
    ops.take("add", joins_two=True)


def _read_block(ops: Cursor, name: str, grid: tuple[int, int]) -> dict[str, Any]:
    epsilon = ops.layer_norm(f"{name}.norm1")
    scale = _read_qkv(ops, f"{name}.attn.qkv")
    ops.take("matmul", joins_two=True)
    scale *= ops.factor()
    biases = []
    while ops.next_is("add"):
        biases.append(ops.take("add").constants[0])
    if biases:
        _store_score_bias(ops, f"{name}.attn", sum(biases[1:], biases[0]), grid)
    ops.take("softmax")
    ops.take("matmul", joins_two=True)
    _read_branch_end(ops, f"{name}.attn.proj", f"{name}.gamma_1")
    if (second := ops.layer_norm(f"{name}.norm2")) != epsilon:
        ops.refuse(f"its epsilon is {second}, but that of the norm before it is {epsilon}")
    ops.store(f"{name}.mlp.fc1", *ops.linear())
    activation = _read_activation(ops)
    _read_branch_end(ops, f"{name}.mlp.fc2", f"{name}.gamma_2")
    return {
        "epsilon": epsilon,
        "scale": scale,
        "activation": activation,
        "mlp_dim": ops.weights[f"{name}.mlp.fc1.weight"].shape[1],
        "layer_scale": f"{name}.gamma_1" in ops.weights,
        "relative_bias": bool(biases),
    }


def read_stock_encoder(ops: Cursor, images: Array) -> tuple[ViTSpec, list[Op], list[Array]]:
    """Also returns the first op of each part, and what the stream held before and after each block."""
    starts = [ops.left[0]]
    fields = _read_embedding(ops, images)
    rows, columns = (side // fields["patch_size"] for side in fields["img_size"])
    scores = next((op.output for op in ops.left if op.kind == "softmax"), None)
    blocks: list[dict[str, Any]] = []
    while not blocks or any(op.kind == "matmul" and op.joins_two for op in ops.left):
        starts.append(ops.left[0] if ops.left else ops.last)
        blocks.append(_read_block(ops, f"blocks.{len(blocks)}", (rows, columns)))
        for key in (key for key in blocks[0] if blocks[-1][key] != blocks[0][key]):
            ops.refuse(f"this block's {key} is {blocks[-1][key]}, but the first one's is {blocks[0][key]}", starts[-1])
    assert scores is not None
    heads = math.prod(scores.shape[:-2]) // len(images)
    spec = ViTSpec(**fields, **blocks[0], depth=len(blocks), num_heads=heads, final_norm=False, readout=ALL_TOKENS)
    streams: list[Any] = [*(op.input for op in starts[1:]), ops.last.output]
    return spec, starts, streams
