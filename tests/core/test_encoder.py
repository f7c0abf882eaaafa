from dataclasses import replace

import numpy as np
import pytest
from checks import assert_close, exact_outputs

from paddle_fused_vit.model import families
from paddle_fused_vit.model.arrays import relative_error
from paddle_fused_vit.model.head import ALL_TOKENS, PATCH_MEAN, Readout
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.vit_programs import TOKENS, Reading, patches_program, vit_program

PLAIN = families.vit_spec(
    img_size=(16, 24), patch_size=8, embed_dim=64, depth=2, num_heads=2, mlp_ratio=1.5, qkv_bias=True
)
ODD = replace(PLAIN, img_size=(17, 23), patch_size=5, in_chans=2, embed_dim=42, mlp_dim=77, patch_bias=False)
FAMILIES = {
    "plain": (PLAIN, Readout()),
    "distilled": (replace(ODD, prefix_tokens=("cls_token", "dist_token")), Readout(0, 2)),
    "clip": (replace(PLAIN, pre_norm_epsilon=1e-2, activation="quick_gelu"), Readout(1, 1)),
    "cae": (
        replace(
            ODD,
            qkv_bias="qv",
            layer_scale=True,
            relative_bias=True,
            shared_relative_bias=True,
            pos_embed=False,
            final_norm=False,
        ),
        PATCH_MEAN,
    ),
    "bare": (replace(PLAIN, prefix_tokens=(), qkv_bias="none", depth=1), ALL_TOKENS),
}


def images_for(spec, batch=3):
    return np.random.default_rng(3).standard_normal((batch, spec.in_chans, *spec.img_size), np.float32)


def check_results(target, spec, results, images, weights=None):
    program, weights = vit_program(spec, results), weights or random_weights(spec)
    expected = exact_outputs(target, program, weights, images)
    for pair in zip(target.program(program, weights).outputs(images), expected, strict=True):
        assert_close(target, *pair)


def check(target, spec, readout, images):
    check_results(target, spec, {"output": Reading(readout)}, images)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(target, family):
    spec, readout = FAMILIES[family]
    check(target, spec, readout, images_for(spec))


@pytest.mark.parametrize("spec", [PLAIN, ODD], ids=["plain", "odd"])
def test_float16_images_and_weights(base, spec):
    weights = {name: array.astype(np.float16) for name, array in random_weights(spec).items()}
    check_results(base, spec, {"tokens": TOKENS}, images_for(spec).astype(np.float16), weights)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_broken_image_shows_and_spares_its_batch_mates(target, poison):
    spec = replace(ODD, depth=1)
    model, images = target.encoder(spec, random_weights(spec)), images_for(spec)
    clean = model(images)
    images[1, 1, 7, 7] = poison
    result = model(images)
    assert np.isnan(result[1]).all()
    np.testing.assert_array_equal(result[::2], clean[::2])


def test_a_batch_in_which_threads_take_whole_images(base, set_threads):
    set_threads(2)
    spec = replace(PLAIN, img_size=(64, 80), embed_dim=16, mlp_dim=16)
    check(base, spec, Readout(), images_for(spec, 9))


def test_one_token_of_one_image(target):
    check(target, replace(PLAIN, depth=1), Readout(), images_for(PLAIN, 1))


def test_bf16x3_embeds_patches_in_float32(base):
    """In three products, this one layer would take a real ViT-B past the bound on some photographs."""
    weights, images, program = random_weights(PLAIN), images_for(PLAIN), patches_program(PLAIN)
    for _, kernel in base.core.choices("bf16x3", "float32", base.device):
        target = replace(base, precision="bf16x3", kernel=kernel)
        (expected,) = exact_outputs(target, program, weights, images)
        assert relative_error(target.program(program, weights)(images), expected) < 5e-7, kernel


def test_empty_batch(base):
    assert base.encoder(PLAIN, random_weights(PLAIN))(images_for(PLAIN, 0)).shape == (0, 7, 64)
