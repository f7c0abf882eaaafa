"""GpuBackend is a fused layer on some place. On the CPU's, all of its own code runs."""

import numpy as np
import pytest
from helpers import assert_same
from samples import noise, small

from paddle_fused_vit.model import reference
from paddle_fused_vit.predict import backends


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("DeiT_tiny_patch16_224", {}),
        ("DeiT_tiny_distilled_patch16_224", {}),
        ("cae_base_patch16_224", {}),
        ("CLIP_vit_base_patch16_224", {"return_embed": True, "return_mean_embed": True}),
    ],
)
def test_both_backends_give_what_the_reference_does(name, options):
    vit, x = small(name, **options), noise(3)
    tokens = reference.forward_tokens(*vit, x)
    output = reference.output(*vit, tokens)
    for backend in (backends.GpuBackend(vit, "auto", "cpu"), backends.CpuBackend(vit, "auto", None)):
        assert_same(backend.features(x), reference.features(*vit, tokens) if vit.spec.classifies else output)
        assert_same(backend.scores(x, "sigmoid"), 1 / (1 + np.exp(-output)))


def test_a_gpu_is_taken_when_there_is_one(monkeypatch):
    monkeypatch.setattr(backends, "_no_gpu_because", lambda: None)
    monkeypatch.setattr(backends, "GpuBackend", lambda vit, precision, place: (precision, place))
    assert backends.fused_backend(small(), "fp16", "auto", None) == ("fp16", "gpu:0")
    assert isinstance(backends.fused_backend(small(), "fp16", "cpu", None), backends.CpuBackend)
