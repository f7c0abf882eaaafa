"""Programs with heads, branches and several outputs, and models that share their layers."""

from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close, exact_outputs
from test_encoder import FAMILIES, ODD, PLAIN, check_results, images_for
from test_layers import normal

from paddle_fused_vit.model.head import ALL_TOKENS, PATCH_MEAN, HeadLayer, Readout
from paddle_fused_vit.model.layers import Output, Pool
from paddle_fused_vit.model.program import packed_weights
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.vit_programs import (
    TOKENS,
    Reading,
    Tap,
    features_of,
    output_of,
    patches_program,
    vit_program,
)

NECK = (
    HeadLayer("batch_norm", "neck.0", outputs=9),
    HeadLayer("tanh", "neck.1"),
    HeadLayer("normalize", "neck.2"),
    HeadLayer("linear", "neck.3", 9, 70, bias=False),
)
HEADS = {
    "a neck": replace(ODD, head=(HeadLayer("linear", "head", 42, 9),), neck=NECK),
    "distilled": replace(
        FAMILIES["distilled"][0],
        readout=Readout(0, 2),
        head=(HeadLayer("linear", "head", 42, 9),),
        head_dist=(HeadLayer("linear", "head_dist", 42, 9),),
    ),
    "a mean without a final norm": replace(
        FAMILIES["cae"][0], readout=PATCH_MEAN, pool=(HeadLayer("layer_norm", "fc_norm", outputs=42),), head=()
    ),
    "projected tokens": replace(PLAIN, readout=Readout(1, 0), head=(), proj_dim=5, project=True),
    "flattened": replace(
        PLAIN, readout=ALL_TOKENS, head=(HeadLayer("flatten", "flatten"), HeadLayer("linear", "head", 7 * 64, 3))
    ),
    "pooled twice": replace(PLAIN, head=(HeadLayer("first", "head.pool"),)),
}


@pytest.mark.parametrize("name", HEADS)
def test_heads(base, name):
    spec = HEADS[name]
    check_results(base, spec, {"features": features_of(spec), "output": output_of(spec)}, images_for(spec))


def test_a_head_is_float32_whatever_the_blocks_are(target):
    spec = HEADS["a neck"]
    weights, results = random_weights(spec), {"features": features_of(spec), "output": output_of(spec)}
    features, output = target.program(vit_program(spec, results), weights).outputs(images_for(spec))
    head = (*(layer.to_layer() for layer in spec.head + spec.neck), Output())
    exact = replace(target, precision="fp32")
    assert_close(exact, output, exact_outputs(exact, head, weights, features)[0])


def test_a_heads_error_does_not_depend_on_one_channels_scale(base):
    spec = replace(PLAIN, depth=1)
    weights = random_weights(spec)
    for name, factor in (("norm.weight", 1e6), ("norm.bias", 1e6), ("head.weight", 1e-6)):
        weights[name][5] *= factor
    check_results(base, spec, {"output": output_of(spec)}, images_for(spec), weights)


def test_taps_in_any_order_beside_a_readout(target):
    spec = replace(ODD, depth=3, layer_scale=True)
    taps = {"b": Tap(1), "a": Tap(0, norm=True), "again": Tap(1), "read": Reading(Readout()), "first": Tap(0)}
    check_results(target, spec, taps, images_for(spec, 2))


def test_a_vector_that_is_pooled_again_after_a_block(target):
    spec = replace(ODD, layer_scale=True)
    program, weights, x = (
        (Pool(True), spec.block_layers(0)[1], Pool(True), Output()),
        random_weights(spec),
        normal(9, 5, 42) + 1,
    )
    assert_close(target, target.program(program, weights)(x), exact_outputs(target, program, weights, x)[0])


def test_attention_over_no_tokens(base):
    assert base.layer(PLAIN.block_layers(0)[0], random_weights(PLAIN))(normal(2, 0, 64)).shape == (2, 0, 64)


def test_blocks_after_the_last_tap_are_left_out():
    assert not any(name.startswith("blocks.1.") for name in packed_weights(vit_program(PLAIN, {"tap": Tap(0)})))


def test_patches_alone(target):
    program, weights, images = patches_program(ODD), random_weights(ODD), images_for(ODD)
    assert_close(target, target.program(program, weights)(images), exact_outputs(target, program, weights, images)[0])


def test_a_slice_runs_on_the_layers_of_a_donor_that_is_gone(target):
    weights, whole = random_weights(PLAIN), vit_program(PLAIN, {"tokens": TOKENS})
    block, x = (*PLAIN.block_layers(1), Output()), normal(2, 7, 64)
    expected = target.program(block, weights)(x)

    def versions(program, changed=None):
        return [list(weights).index(name) + 1000 * (name == changed) for name in packed_weights(program)]

    donor = target.program(whole, weights, versions=versions(whole)).native
    zeros = {name: 0 * array for name, array in weights.items()}
    borrowed = target.program(block, zeros, versions=versions(block), donor=donor)
    changed = target.program(block, zeros, versions=versions(block, "blocks.1.mlp.fc2.bias"), donor=donor)
    del donor
    np.testing.assert_array_equal(borrowed(x), expected)
    np.testing.assert_array_equal(changed(x), target.layer(block[0], weights)(x))  # its FFN was packed from the zeros
