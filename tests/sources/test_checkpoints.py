"""Checkpoints as people have them, written by Paddle itself."""

import os
import pickle
import random

import numpy as np
import paddle
import pytest
from helpers import python
from samples import SMALL_SIZES, damaged, noise, small

from paddle_fused_vit import sources
from paddle_fused_vit.model import families
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.spec import ViT
from paddle_fused_vit.notice import Notice
from paddle_fused_vit.sources.overrides import NO_OVERRIDES
from paddle_fused_vit.sources.paddleclas import checkpoint, pdparams

TINY = "DeiT_tiny_patch16_224"
ARCH = {"name": TINY, **SMALL_SIZES}
VIT = small()


def save(path, weights=VIT.weights, prefix="", dtype="float32", **options):
    state = {prefix + name: paddle.to_tensor(array).astype(dtype) for name, array in weights.items()}
    paddle.save(state, str(path), **options)
    return path


def assert_holds(vit, expected=VIT, tolerance=0):
    assert vit.spec.computation == expected.spec.computation
    for name, array in expected.weights.items():
        np.testing.assert_allclose(vit.weights[name], array, rtol=tolerance, atol=tolerance / 1000)


@pytest.mark.parametrize("given", ["模型 v1.2/best model.pdparams", "模型 v1.2/best model", "模型 v1.2"])
def test_paths(tmp_path, given):
    save(tmp_path / "模型 v1.2/best model.pdparams")
    assert_holds(sources.read(tmp_path / given, ARCH))


@pytest.mark.parametrize("prefix", ["", "Student.", "model.", "state_dict._layers."])
def test_prefixes_and_the_state_of_training(tmp_path, prefix):
    weights = {prefix + name: array for name, array in VIT.weights.items()} | {
        "loss_func.0.centers": noise(1),
        "scaler.scale": noise(1),
    }
    assert_holds(sources.read(save(tmp_path / "a.pdparams", weights), ARCH))


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"dtype": "float16"}, 2**-11), ({"dtype": "bfloat16"}, 2**-7), ({"protocol": 2}, 0), ({"protocol": 3}, 0)],
)
def test_types_and_protocols(tmp_path, options, tolerance):
    assert_holds(sources.read(save(tmp_path / "a.pdparams", **options), ARCH), tolerance=tolerance)


def test_nested_split_and_protocol_5(tmp_path):
    paddle.save(
        {"model": {name: paddle.to_tensor(array) for name, array in VIT.weights.items()}, "epoch": 3},
        str(tmp_path / "a.pdparams"),
    )
    assert_holds(sources.read(tmp_path / "a", ARCH))
    state = {name: np.asfortranarray(array) for name, array in VIT.weights.items()}
    state["head.weight@@.0"], state["head.weight@@.1"] = np.split(state.pop("head.weight").ravel(), [100])
    state["UnpackBigParamInfor@@"] = {
        "head.weight": {"OriginShape": (48, 10), "slices": ["head.weight@@.0", "head.weight@@.1"]}
    }
    for protocol in (4, 5):
        (tmp_path / "b.pdparams").write_bytes(pickle.dumps(state, protocol))
        assert_holds(sources.read(tmp_path / "b", ARCH))
    np.testing.assert_array_equal(
        paddle.load(str(tmp_path / "b.pdparams"))["head.weight"].numpy(), VIT.weights["head.weight"]
    )


def test_several_models_or_files(tmp_path):
    other = ViT(VIT.spec, random_weights(VIT.spec, 1))

    def both(first, second):
        weights = {
            f"{role}.{name}": array
            for role, vit in ((first, other), (second, VIT))
            for name, array in vit.weights.items()
        }
        return save(tmp_path / f"{first}.pdparams", weights)

    with pytest.warns(Notice, match="Using the student"):
        assert_holds(sources.read(both("Teacher", "Student"), ARCH))
    assert_holds(sources.read(tmp_path / "Teacher", ARCH, prefix="Teacher"), other)
    with pytest.raises(ValueError, match="'Left.', 'Right.'. Pass one of these as prefix"):
        sources.read(both("Left", "Right"), ARCH)
    with pytest.raises(ValueError, match="Name one of Left.pdparams, Teacher.pdparams"):
        sources.read(tmp_path, ARCH)
    save(tmp_path / "best_model.pdparams")
    with pytest.warns(Notice, match="Using best_model.pdparams"):
        assert_holds(sources.read(tmp_path, ARCH))


@pytest.fixture
def detect(monkeypatch, tmp_path):
    """From shapes alone, so that the largest models cost nothing."""

    def detect(spec, file, without=()):
        tensors = {
            name: np.broadcast_to(np.float32(0), shape)
            for name, shape in spec.weight_shapes().items()
            if not name.startswith(without)
        }
        monkeypatch.setattr(pdparams, "read", lambda path: tensors)
        monkeypatch.setattr(checkpoint, "take", lambda *_: {})
        return checkpoint.read(tmp_path / file, None, None, NO_OVERRIDES).spec

    return detect


@pytest.mark.parametrize(
    "name", [name for name in families.ZOO if name not in (families.AESTHETIC, "EVA_vit_giant_patch14")]
)
def test_the_name_comes_from_the_path_and_the_class_count_from_the_weights(detect, name):
    spec = families.spec_of(name, class_num=37)
    for file in (f"output/{name}/latest.pdparams", f"{name}_pretrained.pdparams"):
        assert detect(spec, file) == spec
    with pytest.raises(ValueError, match=rf"does not say which model it is.* Its shapes fit .*\b{name}\b"):
        detect(spec, "best_model.pdparams")


def test_what_shapes_cannot_tell(detect):
    with pytest.raises(ValueError, match="shapes fit ViT_base_patch16_224, DeiT_base_patch16_224"):
        detect(families.spec_of("ViT_base_patch16_224"), "ViT_base_patch16_224_to_DeiT_base_patch16_224.pdparams")
    with pytest.raises(ValueError, match=f"nearest to {TINY}: pos_embed has shape"):
        detect(families.spec_of(TINY, img_size=320), "a.pdparams")
    name = "CLIP_vit_large_patch14_224"
    headless = detect(families.spec_of(name), f"{name}.pdparams", without=("head", "proj"))
    assert (headless.head, headless.proj_dim, headless.classifies) == ((), 0, False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"blocks.1.mlp.fc2.bias": None}, r"blocks\.1\.mlp\.fc2\.bias is missing"),
        ({"head.weight": None}, "head.weight is missing"),
        ({"norm.weight": np.ones(47, "f4")}, r"norm.weight has shape \[47\], not \[48\]"),
        ({"blocks.0.attn.q_bias": np.ones(48, "f4")}, "q_bias has no place"),
        ({"cls_token": np.full((1, 1, 48), np.nan, "f4")}, "cls_token in .* holds NaN or infinity"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, change, message):
    weights = {name: array for name, array in (VIT.weights | change).items() if array is not None}
    with pytest.raises(ValueError, match=message):
        sources.read(save(tmp_path / "a.pdparams", weights), ARCH)


class Command:
    def __reduce__(self):
        return os.mkdir, ("made_by_a_pickle",)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.pdopt", b"", "is the optimiser's state. The weights are in the .pdparams"),
        ("a.yaml", b"", "is a config, which goes in arch"),
        ("a.pdparams", b"", "is empty"),
        ("a.pdparams", b"<html>", "is not a pickle"),
        ("a.pdparams", b"PK\3\4", "is a zip archive"),
        ("a.pdparams", pickle.dumps(VIT.weights)[:5000], "is cut short or damaged"),
        ("a.pdparams", pickle.dumps({"conv.weight": noise(1)}), "holds no plain ViT"),
        ("a.pdparams", pickle.dumps({"x": Command()}), "asks for posix.mkdir, but only arrays"),
    ],
    ids=range(8),
)
def test_files_that_are_no_weights(tmp_path, monkeypatch, file, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / file).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        sources.read(file)
    assert os.listdir() == [file]


def test_names_that_lead_nowhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "output/latest.pdparams")
    with pytest.raises(FileNotFoundError, match="There is no file output/best or output/best.pdparams"):
        sources.read("output/best")
    with pytest.raises(FileNotFoundError, match="Try ViT_base_patch16_224"):
        sources.read("vit_base_patch16_224")


def test_damage_gives_a_clear_error_or_a_model(tmp_path, fuzz_rounds):
    arch = ARCH | {"embed_dim": 3, "depth": 1, "patch_size": 16, "in_chans": 1}
    path, chance, refused = tmp_path / "a.pdparams", random.Random(0), 0
    whole = save(path, random_weights(families.spec_of(**arch, class_num=2))).read_bytes()
    for _ in range(fuzz_rounds):
        path.write_bytes(damaged(whole, chance))
        try:
            sources.read(path, arch)
        except ValueError as error:
            assert str(path) in str(error)
            refused += 1
    assert fuzz_rounds // 2 < refused < fuzz_rounds


def test_reading_needs_no_paddle(tmp_path):
    code = f"import sys; from paddle_fused_vit import sources; sources.read(sys.argv[1], {ARCH})\n"
    code += "print('paddle' in sys.modules)"
    assert python(code, save(tmp_path / "a.pdparams")).stdout == "False\n"


def test_another_size_keeps_the_prefix_tokens(tmp_path):
    vit = small("DeiT_tiny_distilled_patch16_224")
    table = paddle.to_tensor(vit.weights["pos_embed"][:, 2:]).reshape([1, 4, 4, 48]).transpose([0, 3, 1, 2])
    table = paddle.nn.functional.interpolate(table, (3, 7), mode="bicubic").flatten(2).transpose([0, 2, 1])
    wide = sources.read(vit, img_size=(24, 56))
    np.testing.assert_allclose(
        wide.weights["pos_embed"], np.concatenate([vit.weights["pos_embed"][:, :2], table.numpy()], 1), atol=1e-6
    )
    assert wide.spec.preprocessing.crop == (24, 56)
    with pytest.raises(ValueError, match="position bias is for 32x32 images"):
        sources.read(small("BEiTv2_vit_base_patch16_224"), img_size=64)
    with pytest.raises(ValueError, match="up to 65536 patches"):
        sources.read(vit, img_size=100000)
