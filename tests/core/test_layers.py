"""Each layer, element by element against the float64 reference."""

from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close, attention_of, ffn_of, run_both

from paddle_fused_vit.model.layers import Norm
from paddle_fused_vit.model.random_weights import random_arrays


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def layer(name, *shape):
    return {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}


def check_attention(target, batch, tokens, heads, head_size, extras=True):
    dim, scale = heads * head_size, 1.3 / head_size**0.5
    shapes = layer("attn.qkv", dim, 3 * dim) | layer("attn.proj", dim, dim)
    if extras:
        shapes |= layer("norm1", dim) | {"gamma_1": (dim,), "attn.relative_position_bias_table": (41, heads)}
    weights = random_arrays(shapes)
    if extras:
        weights["attn.relative_position_bias_table"] *= 6
        weights["attn.relative_position_index"] = np.random.default_rng(2).integers(0, 41, (tokens, tokens))
    x = normal(batch, tokens, dim)
    actual, expected = run_both(target, attention_of(weights, heads, scale, residual=extras), weights, x)
    assert_close(target, actual - x * extras, expected - x * extras)


def check_ffn(target, rows, dim, hidden, activation="gelu", extras=True):
    shapes = layer("mlp.fc1", dim, hidden) | layer("mlp.fc2", hidden, dim)
    weights = random_arrays(shapes | (layer("norm2", dim) | {"gamma_2": (dim,)} if extras else {}))
    x = normal(rows, dim)
    actual, expected = run_both(target, ffn_of(weights, activation, residual=extras), weights, x)
    assert_close(target, actual - x * extras, expected - x * extras)


def test_attention(target, emulated):
    cases = [(2, 1, 2, 32), (2, 50, 3, 15), (1, 70, 1, 64), (1, 17, 2, 88), (1, 33, 1, 80), (1, 19, 1, 128)]
    if not emulated:
        cases += [(3, 197, 3, 64), (1, 577, 2, 96), (2, 257, 2, 80), (1, 289, 1, 7), (1, 1370, 1, 32)]
    for index, case in enumerate(cases):
        check_attention(target, *case, extras=index % 3 != 2)


def test_attention_over_several_runs_of_keys(target):
    check_attention(target, 1, 300 if target.device < 0 else 150, 1, 16)


def attention_under_a_bias(target, x, weights, bias):
    """One head, whose score for query i and key j gains bias[i, j]."""
    table, index = np.unique(bias.astype(np.float32), return_inverse=True)
    weights = weights | {
        "attn.relative_position_bias_table": table[:, None],
        "attn.relative_position_index": index.reshape(bias.shape),
    }
    return run_both(target, attention_of(weights, 1, 0.25), weights, x)


def test_a_bias_that_masks_whole_runs_of_keys(target):
    tokens = np.arange(310 if target.device < 0 else 80)
    weights = random_arrays(layer("attn.qkv", 16, 48) | layer("attn.proj", 16, 16))
    window = np.where(abs(tokens - tokens[:, None]) < 5, 0, -np.inf)
    assert_close(target, *attention_under_a_bias(target, normal(1, len(tokens), 16), weights, window))


def test_many_faint_keys_count_beside_one_that_takes_nearly_all(target):
    x, bias = normal(1, 280, 16) / 4 + 1, np.zeros((280, 280))
    x[0, 0], bias[:, 0] = 0, 10.5  # its value is 0, and each other key weighs 1 / 36,000 of it
    identity = np.eye(16, dtype=np.float32)
    weights = {"attn.qkv.weight": np.hstack([0 * identity, 0 * identity, identity]), "attn.proj.weight": identity}
    np.testing.assert_allclose(*attention_under_a_bias(target, x, weights, bias), rtol=0.1)


def test_ffn(target, emulated):
    cases = [(1, 8, 8), (50, 45, 100, "quick_gelu"), (131, 64, 130, "gelu", False), (5, 300, 530)]
    if not emulated:
        cases += [(197, 768, 3072), (600, 192, 771, "quick_gelu"), (3, 1408, 6144)]
    for case in cases:
        check_ffn(target, *case)


def test_random_shapes(target, emulated):
    random = np.random.default_rng(list(str(target).encode()))
    for _ in range(1 if emulated else 10):
        most = 40 if emulated else 330
        batch, tokens, heads, head_size = (int(random.integers(1, top + 1)) for top in (3, most, 3, min(most, 128)))
        check_attention(target, batch, tokens, heads, head_size + 7 * (head_size < 8), bool(random.integers(2)))
        check_ffn(target, *(int(size) for size in random.integers(8, 2 * most, 3)), extras=bool(random.integers(2)))


@pytest.mark.parametrize("dim", [1, 7, 64, 197, 1408, 4100])
def test_layer_norm_of_rows_with_a_large_mean(base, dim):
    weights, x = random_arrays(layer("norm", dim)), normal(2, 5, dim) * 3 + 1000
    actual, expected = run_both(base, Norm.named("norm", dim, 1e-6), weights, x)
    np.testing.assert_allclose(actual, expected, atol=2e-4)  # float32 holds 1000 to 3e-5


@pytest.mark.parametrize("activation", ["gelu", "quick_gelu"])
def test_activation_is_within_a_millionth(base, activation):
    identity = np.eye(1, dtype=np.float32)
    x = np.concatenate([np.linspace(-9, 9, 1001), [-1e4, 1e4, -1e15, 1e15, 0]]).astype(np.float32)[:, None]
    weights = {"mlp.fc1.weight": identity, "mlp.fc2.weight": identity}
    for _, kernel in base.core.choices("fp32", "float32", base.device):
        target = replace(base, precision="fp32", kernel=kernel)
        np.testing.assert_allclose(
            *run_both(target, ffn_of(weights, activation), weights, x), 2e-7, 1e-6, err_msg=kernel
        )


def test_softmax_of_scores_that_are_far_apart(base):
    dim = 32
    weights = random_arrays(layer("attn.qkv", dim, 3 * dim) | layer("attn.proj", dim, dim))
    x = normal(1, 300, dim)
    actual, expected = run_both(base, attention_of(weights, 1, 30), weights, x)
    np.testing.assert_allclose(actual, expected, atol=2e-3)  # scores near 1000 are held to 1e-4
