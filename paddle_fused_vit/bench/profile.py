"""Where the encoder's time goes on the CPU."""

import time
from typing import Any

import numpy as np

from ..model.arrays import Array
from ..model.layers import Attention, Embed, Ffn, matrices_of
from ..model.spec import ViT, ViTSpec
from ..model.vit_programs import Reading, vit_program
from ..native import core
from ..native.runner import PackedProgram
from .case import Case

# A stage is all the layers of one kind. The rest count as layer_norm.
_STAGES = {Embed: "embed", Attention: "qkv_attention", Ffn: "ffn"}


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
    program = vit_program(vit.spec, {"output": Reading(vit.spec.output_readout)})
    packed, images = PackedProgram(program, vit.weights, precision), case.inputs(vit)
    runs: list[Array] = []
    end = time.perf_counter() + seconds
    while len(runs) < 3 or time.perf_counter() < end:
        runs.append(np.zeros(len(program)))
        packed(images, case.threads, runs[-1])
    flops, stages = stage_flops(vit.spec), np.array([_STAGES.get(type(layer), "layer_norm") for layer in program])
    medians = {stage: float(np.median(np.array(runs)[:, stages == stage].sum(1))) for stage in flops}
    return [
        {
            "stage": stage,
            "ms": 1e3 * spent,
            "share": spent / sum(medians.values()),
            "gflops": flops[stage] and case.batch * flops[stage] / spent / 1e9,
        }
        for stage, spent in medians.items()
    ]


def gemm_plans(case: Case, spec: ViTSpec, precision: str) -> dict[str, str]:
    """How each product of a block is blocked, when all threads share one image. docs/design.md explains the terms."""
    return {
        name: core.gemm_plan(precision, spec.tokens, linear.inputs, linear.outputs, case.threads)
        for layer in spec.block_layers(0)
        for name, linear in matrices_of(layer).items()
    }
