"""Where the encoder's time goes on the CPU."""

import time
from typing import Any

import numpy as np

from ..native.runner import STAGES, Encoder
from ..spec import Array, ViT, ViTSpec
from .case import Case


def stage_flops(spec: ViTSpec) -> dict[str, int]:
    """For one image, counting the last block only for the tokens that are read."""
    dim, tokens, (first, length, _) = spec.embed_dim, spec.tokens, spec.output_readout
    queries = (spec.depth - 1) * tokens + (first + length if length else tokens)
    return {
        "embed": 2 * tokens * dim * spec.in_chans * spec.patch_size**2,
        "qkv_attention": 4 * dim * (spec.depth * tokens * dim + queries * (dim + tokens)),
        "ffn": 4 * queries * dim * spec.mlp_dim,
        "layer_norm": 0,
    }


def profile(case: Case, vit: ViT, precision: str, seconds: float = 2) -> list[dict[str, Any]]:
    encoder, images = Encoder(vit, precision), case.inputs(vit)
    runs: list[Array] = []
    end = time.perf_counter() + seconds
    while len(runs) < 3 or time.perf_counter() < end:
        runs.append(np.zeros(len(STAGES)))
        encoder(images, vit.spec.output_readout, case.threads, runs[-1])
    flops, medians = stage_flops(vit.spec), np.median(runs, 0).tolist()
    return [
        {
            "stage": stage,
            "ms": 1e3 * spent,
            "share": spent / sum(medians),
            "gflops": case.batch * flops[stage] / spent / 1e9,
        }
        for stage, spent in zip(STAGES, medians, strict=True)
    ]
