"""Reads a ViT out of an exported graph.

The ops that compute on the images are taken in their order, and each gives a weight or an option.
How they are wired is not followed. Instead each part of the reading is compared with the graph's run.
"""

from pathlib import Path
from typing import Any

import numpy as np

from ....model import reference
from ....model.arrays import Array
from ....model.processing import to_scores
from ....model.spec import ViT
from ...tensors import misfits, summary, take
from .. import probe
from . import graph
from .cursor import Cursor
from .encoder import read_stock_encoder
from .fused import read_fused_encoder
from .graph import FUSED, SCORE_OPS, Op
from .head import read_head

_HALF_TOLERANCE = 2e-2


def read_graph(path: Path, size: tuple[int, int] | None) -> tuple[ViT, Any]:
    """The network, whose output is features until something says otherwise, and its final softmax or sigmoid."""
    run = graph.run(path, size)
    if not run.ops:
        raise ValueError(f"{path} holds no plain ViT.")
    activation = run.ops.pop() if len(run.ops) > 1 and run.ops[-1].kind in SCORE_OPS else None
    if [op.kind for op in run.ops[:3]] == ["pad3d", "slice", FUSED]:  # an open size; their result is compared below
        del run.ops[:2]
    ops, first = Cursor(path, run.ops), run.ops[0]
    starts: list[Op] = []
    streams: list[Array] = []
    if first.kind == FUSED:
        if first.input is not None and first.input.shape != run.images.shape:
            ops.refuse("the images are padded before it. Choose a size of whole patches")
        if first.input is not None and probe.difference(run.images, first.input, _HALF_TOLERANCE):
            ops.refuse("the images are rearranged before it")
        spec = read_fused_encoder(ops, run.images)
    else:
        spec, starts, streams = read_stock_encoder(ops, run.images)
    encoder, head_start = spec, ops.left[0] if ops.left else ops.last
    spec = read_head(ops, spec)
    if problems := misfits(spec, ops.weights):
        raise ValueError(f"{path} holds no plain ViT: {summary(problems)}.")
    weights = take(spec, ops.weights, path)

    if streams:
        parts = probe.encoder_parts(spec, weights, run.images[:1], [stream[:1] for stream in streams])
        for start, (name, ours, theirs) in zip(starts, parts, strict=True):
            if problem := probe.difference(ours, theirs):
                ops.refuse(f"from there to the end of {name}, {problem}", start)
        tokens = streams[-1]
    else:  # what stood in for our op's output, back in its place among the tokens
        assert first.output is not None
        tokens = np.zeros((len(run.images), spec.tokens, spec.embed_dim), np.float32)
        tokens[:, encoder.readout.first :][:, : encoder.readout.length or None] = first.output.reshape(
            len(tokens), -1, spec.embed_dim
        )
    if spec.final_norm and not encoder.final_norm:
        tokens = reference.through(spec.final_norm_layers(), weights, tokens)
    try:
        ours = reference.output(spec, weights, tokens)
    except ValueError:
        ops.refuse("from there to the output, the widths of the layers don't follow on", head_start)
    # The logits too, since a saturated softmax hides them.
    logits: Any = activation.input if activation else run.output
    if ours.shape != logits.shape:
        ops.refuse(f"its output is reshaped from {list(ours.shape)} to {list(logits.shape)}")
    for mine, theirs in (
        (ours, logits),
        (to_scores(ours, activation.kind if activation else "none"), run.output),
    ):
        if problem := probe.difference(mine, theirs, _HALF_TOLERANCE if run.half else probe.TOLERANCE):
            ops.refuse(f"from there to the output, {problem}", head_start)
    return ViT(spec, weights), activation and activation.kind
