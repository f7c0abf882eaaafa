"""A factor that moves between two weights leaves the function as it was, and must leave the error so too."""

from dataclasses import replace

import numpy as np
import pytest
from checks import balanced
from test_encoder import PLAIN, images_for

from paddle_fused_vit.model import reference
from paddle_fused_vit.model.arrays import relative_error
from paddle_fused_vit.model.random_weights import random_weights

SPEC = replace(PLAIN, depth=1, layer_scale=True)
DIM, AT = SPEC.embed_dim, 5
ALL = slice(None)


def outputs(layer, column):
    return [(f"{layer}.weight", (ALL, column)), (f"{layer}.bias", column)]


def norm(name):
    return [(f"{name}.weight", AT), (f"{name}.bias", AT)]


# The two sides of one channel, as weights and indices.
PAIRS = {
    "norm1": (norm("norm1"), [("attn.qkv.weight", AT)]),
    "norm2": (norm("norm2"), [("mlp.fc1.weight", AT)]),
    "q and k": (outputs("attn.qkv", AT), outputs("attn.qkv", DIM + AT)),
    "v": (outputs("attn.qkv", 2 * DIM + AT), [("attn.proj.weight", AT)]),
    "layer scale 1": (outputs("attn.proj", AT), [("gamma_1", AT)]),
    "layer scale 2": (outputs("mlp.fc2", AT), [("gamma_2", AT)]),
}
HIDDEN = (outputs("mlp.fc1", AT), [("mlp.fc2.weight", AT)])


def scaled(sides, factors, weights=None):
    weights = weights or random_weights(SPEC)
    for side, factor in zip(sides, factors, strict=True):
        for name, index in side:
            weights[f"blocks.0.{name}"][index] *= factor
    return weights


def error(target, weights):
    images = images_for(SPEC, 2)
    exact = {name: array.astype(np.float64) for name, array in weights.items()}
    expected = reference.forward_tokens(SPEC, exact, images.astype(np.float64))
    return relative_error(target.encoder(SPEC, weights)(images), expected)


def test_one_channels_scale_does_not_matter(target, emulated):
    usual = error(target, random_weights(SPEC))
    for name, sides in PAIRS.items():
        for size in (1e6,) if emulated else (2, 3.9, 10, 1e3, 1e6):
            for factor in (size, 1 / size):
                assert error(target, scaled(sides, (factor, 1 / factor))) <= 2 * usual, (name, factor)
    for factor in (1e6, 1e-6):
        weights = None
        for sides in PAIRS.values():  # all at once
            weights = scaled(sides, (factor, 1 / factor), weights)
        assert error(target, weights) <= 2 * usual


def test_a_huge_channel_whose_partner_is_zero(target, emulated):
    usual, cases = error(target, random_weights(SPEC)), [*PAIRS.values(), HIDDEN]
    for sides in cases[::2] if emulated else cases:
        for factors in ((1e6, 0), (0, 1e6)):
            assert error(target, scaled(sides, factors)) <= 2 * usual, (sides, factors)


@pytest.mark.parametrize(
    "sides",
    [
        (PAIRS["q and k"][1], outputs("attn.qkv", slice(0, SPEC.head_size))),
        (PAIRS["v"][0], [("attn.proj.weight", ALL)]),
        (norm("norm2"), [("mlp.fc1.weight", ALL)]),
    ],
    ids=["a head's q", "the projection", "fc1"],
)
def test_a_huge_channel_before_a_part_that_is_pruned_whole(target, sides):
    assert error(target, scaled(sides, (1e6, 0))) <= 2 * error(target, random_weights(SPEC))


@pytest.mark.parametrize("pair", PAIRS)
def test_every_channel_with_a_scale_of_its_own_or_all_with_one(base, pair):
    target = replace(base, precision="fp16", kernel=None)  # which has the least range
    usual, generator = error(target, random_weights(SPEC)), np.random.default_rng(0)
    for factors in (10 ** generator.uniform(-6, 6, DIM), np.full(DIM, 1e6), np.resize([1, 1e6], DIM)):
        weights = None
        for channel, factor in enumerate(factors):
            sides = [
                [
                    (name, (ALL, at[1] - AT + channel) if isinstance(at, tuple) else at - AT + channel)
                    for name, at in side
                ]
                for side in PAIRS[pair]
            ]
            weights = scaled(sides, (factor, 1 / factor), weights)
        assert error(target, weights) <= 2 * usual


def test_separate_biases_of_q_and_v_are_rescaled_too(base):
    spec = replace(SPEC, qkv_bias="qv")
    weights, images = random_weights(spec), images_for(spec).astype(np.float64)
    weights["blocks.0.attn.qkv.weight"][:, [AT, 2 * DIM + AT]] *= 1000
    after = balanced(base, spec.block_layers(0), weights)
    assert all(after[f"blocks.0.attn.{part}_bias"][AT] != weights[f"blocks.0.attn.{part}_bias"][AT] for part in "qv")
    np.testing.assert_allclose(*(reference.forward_tokens(spec, some, images) for some in (after, weights)), 1e-12)


def test_ordinary_weights_stay_as_they_are(base):
    weights = random_weights(SPEC)
    for name, array in balanced(base, SPEC.block_layers(0), weights).items():
        np.testing.assert_array_equal(array, weights[name])


@pytest.mark.parametrize("sides", [PAIRS["norm1"], PAIRS["v"], HIDDEN])
@pytest.mark.parametrize("factors", [(np.nan, 0), (0, np.inf)])
def test_a_broken_weight_shows_though_its_partner_is_zero(base, sides, factors):
    assert np.isnan(base.encoder(SPEC, scaled(sides, factors))(images_for(SPEC, 1))).any()
