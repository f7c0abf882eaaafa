"""A saved static model hands the core its program and weights, so neither can be trusted."""

import random
from dataclasses import replace

import numpy as np
import pytest
from checks import dequantize, quantize
from test_encoder import FAMILIES, PLAIN, images_for
from test_programs import HEADS

from paddle_fused_vit.model.head import ALL_TOKENS
from paddle_fused_vit.model.program import packed_weights, split_text, to_text
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.vit_programs import Reading, Tap, features_of, output_of, vit_program


@pytest.fixture
def portable(base):
    return replace(base, kernel="portable")


def last_kernel(target, precision):
    return replace(target, precision=precision, kernel=target.core.choices(precision)[-1][1])


def build(target, edit=str, spec=PLAIN, results=None, **changed):
    weights, program = random_weights(spec) | changed, vit_program(spec, results or {"output": Reading(ALL_TOKENS)})
    model = target.model(edit(to_text(program, target.precision)), [weights[name] for name in packed_weights(program)])
    model.positions = weights.get("pos_embed")
    return model


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format=2", "format=3", "in format 3, but .* reads format 2"),
        ("heads=2", "heads=3", "num_heads must divide the width 64"),
        ("heads=2", "heads=two", "'two' is no valid heads"),
        ("heads=2", "", "lacks 'heads'"),
        ("heads=2", "heads=2 rope=1", "unknown field 'rope'"),
        ("gelu", "relu", "activation must be one of gelu, quick_gelu, but got 'relu'"),
        ("layer=output", "layer=gate", "unknown layer 'gate'"),
        ("layer=output name=output", "layer=tanh", "has no output"),
        ("layer=output", "layer=resume source=9\nlayer=output", "must be an earlier layer, but is 9"),
        (" fc2.bias=26", "", "blocks.1.mlp.fc2.bias has no place"),
        (" fc2.bias=26", " fc2.bias=99", "fc2.bias is weight 99, but the model has 29"),
        (" fc2.bias=26", " fc2.bias=1", r"patch_embed.proj.weight must have shape \[64\]"),
        (" fc2.bias=26", " fc2.bias=22", "blocks.1.norm2.bias is used twice in one layer"),
        (",norm.bias", "", "names 28 weights, but got 29"),
    ],
)
def test_bad_program(portable, old, new, message):
    with pytest.raises(ValueError, match=message):
        build(portable, lambda text: text.replace(old, new))


@pytest.mark.parametrize("family", FAMILIES)
def test_format_1_translates_to_the_program_that_is_written_today(base, family):
    spec, readout = FAMILIES[family]
    shapes = {name: shape for name, shape in spec.encoder_shapes().items() if name != "pos_embed"}
    description = (
        f"format=1 op=encoder precision=int8 height={spec.img_size[0]} width={spec.img_size[1]} heads={spec.num_heads} "
        f"scale={spec.scale} epsilon={spec.epsilon} activation={spec.activation} weights={','.join(shapes)}"
    ) + (f" pre_epsilon={spec.pre_norm_epsilon}" if spec.pre_norm_epsilon else "")
    translated = base.core.translate_format_1(
        description, readout, [(0, "float32", shape) for shape in shapes.values()]
    )
    today = to_text(vit_program(spec, {"output": Reading(readout)}), "int8", list(shapes))
    assert split_text(translated, "It") == split_text(today, "It")


def test_index_outside_its_table(portable):
    spec = FAMILIES["cae"][0]
    with pytest.raises(ValueError, match="holds 9999, but its table has 38 rows"):
        build(portable, spec=spec, **{"blocks.1.attn.relative_position_index": np.full((13, 13), 9999)})


def test_damage_gives_an_error_or_a_result(portable, fuzz_rounds):
    chance, refused = random.Random(0), 0

    def damage(text):
        at = chance.randrange(chance.choice([40, len(text), len(text)]))
        return (
            text[:at]
            + chance.choice(["", "0", "-", "9999999999", " ", ",", "=", "e9"])
            + text[at + chance.randrange(3) :]
        )

    for _ in range(fuzz_rounds):
        spec = chance.choice([FAMILIES["cae"][0], *HEADS.values()])
        names = list(spec.weight_shapes())
        results = {"a": Tap(0, norm=True), "b": features_of(spec), "c": output_of(spec)}
        shape = [chance.choice([0, 1, 2, 13, 42, 126]) for _ in range(chance.randrange(4))]
        odd = (
            {chance.choice(names): np.ones(shape, chance.choice(["f4", "f2", "i8", "i1"]))}
            if chance.random() < 0.5
            else {}
        )
        target = last_kernel(portable, chance.choice(["fp32", "int8", "weight_only_int4"]))
        try:
            build(target, str if odd else damage, spec, results, **odd).outputs(images_for(spec, 1))
        except ValueError:
            refused += 1
    assert fuzz_rounds // 2 < refused < fuzz_rounds


@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.008), ("weight_only_int4", 0.076)])
def test_stored_format_reads_back_as_documented(base, precision, bound):
    weight = np.random.default_rng(0).standard_normal((300, 77), np.float32)
    weight[5] *= 10
    restored = dequantize(*quantize(replace(base, precision=precision), weight), 300)
    assert np.linalg.norm(restored - weight) / np.linalg.norm(weight) < bound


@pytest.mark.parametrize("precision", ["int8", "weight_only_int4"])
def test_a_nan_weight_is_not_rounded_away(portable, precision):
    weight = random_weights(PLAIN)["blocks.1.mlp.fc1.weight"]
    weight[3, 3] = np.nan
    model = build(last_kernel(portable, precision), **{"blocks.1.mlp.fc1.weight": weight})
    assert np.isnan(model(images_for(PLAIN))).all()
