"""Configs, wrappers, and code written for PaddleClas's fused_vit branch."""

import shutil
from pathlib import Path

import paddle
import pytest
from helpers import assert_same, images, python, randomize, small_foundation
from paddleclas.ppcls import arch

import paddle_fused_vit as pfv

TINY = {"name": "DeiT_tiny_patch16_224", "img_size": 32, "class_num": 12}


def build(config, prefix=""):
    def rename(node):
        if isinstance(node, dict):
            return {
                key: prefix + value if key == "name" and ("_vit_" in value or "DeiT" in value) else rename(value)
                for key, value in node.items()
            }
        return [rename(item) for item in node] if isinstance(node, list) else node

    return arch.build_model(
        {"Arch": rename(config), "Global": {}, "MLDecoder": {"query_num": 4, "in_channels": 768, "class_num": 8}}
    )


def rec_model(neck):
    return {
        "name": "RecModel",
        "Backbone": TINY,
        "Neck": neck,
        "Head": {"name": "FC", "embedding_size": 12, "class_num": 5},
    }


CONFIGS = {
    "plain": TINY | {"drop_rate": 0.1, "infer_add_softmax": False},
    "fc neck": rec_model({"name": "FC", "embedding_size": 12, "class_num": 12}),
    "bn neck": rec_model({"name": "BNNeck", "num_features": 12}),
    "distillation": {"name": "DistillationModel", "models": [{"Teacher": TINY}, {"Student": TINY}]},
}


@pytest.mark.filterwarnings("ignore::paddle_fused_vit.notice.Notice")
@pytest.mark.parametrize("config", CONFIGS)
def test_build_model_fuse_and_load(config, tmp_path):
    pfv.register()
    stock, made = randomize(build(CONFIGS[config])), build(CONFIGS[config], "Fused_")
    assert made.set_dict(stock.state_dict()) == ([], [])
    made.eval()
    expected = stock(images())
    for model in (made, pfv.fuse(stock)):
        assert any(isinstance(part, pfv.FusedVisionTransformer) for part in model.sublayers(True))
        paddle.utils.map_structure(assert_same, model(images()), expected)
    expected = expected.get("logits", expected.get("Student")) if isinstance(expected, dict) else expected
    paddle.save(stock.state_dict(), str(tmp_path / "a.pdparams"))
    for loaded in (pfv.load(tmp_path, CONFIGS[config]), pfv.load(stock), pfv.load(made)):
        assert_same(loaded(images()), expected)


def test_shitu_checkpoint(tmp_path):
    backbone = {"name": "CLIP_vit_base_patch16_224", "return_embed": True, "return_mean_embed": True}
    head = {"name": "ArcMargin", "embedding_size": 512, "class_num": 30}
    neck = {"name": "FC", "embedding_size": 512, "class_num": 512}
    config = {
        "name": "RecModel",
        "Backbone": backbone,
        "BackboneStopLayer": {"name": "flatten"},
        "Neck": neck,
        "Head": head,
    }
    pfv.register()
    assert isinstance(build(config, "Fused_").backbone, pfv.FusedVisionTransformer)
    stock = randomize(build(config))
    paddle.save(stock.state_dict(), str(tmp_path / "a.pdparams"))
    loaded = pfv.load(tmp_path, config)
    assert_same(loaded(images(1, 224)), stock(images(1, 224))["features"])
    assert loaded.spec.preprocessing is None  # an Arch section does not state it


def test_a_head_put_in_afterwards():
    for options in ({}, {"return_embed": True}, {"return_embed": True, "return_mean_embed": True}):
        stock = small_foundation(**options)
        fused, head = pfv.fuse(stock), paddle.nn.Linear(48, 6)
        for model in (stock, fused):
            delattr(model, "head")  # as add_ml_decoder_head does
            model.head = head
        assert_same(fused(images()), stock(images()))
        assert_same(pfv.load(fused)(images()), stock(images()))


def test_register_before_a_clone_is_imported(tmp_path):
    shutil.copytree(Path(arch.__file__).parents[1], tmp_path / "ppcls")
    (tmp_path / "ppcls/__init__.py").write_text("")
    code = f"""
import sys, paddle_fused_vit as pfv
pfv.register()
assert "paddleclas" not in sys.modules
sys.path.insert(0, sys.argv[1])
from ppcls.arch import build_model
assert type(pfv.fuse(build_model({{"Arch": {TINY}}}))) is pfv.FusedVisionTransformer
print(type(build_model({{"Arch": {{"name": "Fused_DeiT_tiny_patch16_224"}}}})).__name__)
"""
    assert python(code, tmp_path).stdout == "FusedVisionTransformer\n"


def test_code_for_the_fused_vit_branch(tmp_path):
    from paddle_fused_vit import Fused_ViT_small_patch16_224

    stock = randomize(arch.ViT_small_patch16_224(img_size=32))
    expected = stock(images())
    paddle.save(stock.state_dict(), str(tmp_path / "vit.pdparams"))
    paddle.set_default_dtype("float16")
    try:
        pretrained = Fused_ViT_small_patch16_224(pretrained=str(tmp_path / "vit"), img_size=32)
        loaded = Fused_ViT_small_patch16_224(img_size=32)
        loaded.set_state_dict(paddle.load(str(tmp_path / "vit.pdparams")))
        for model in (pretrained, loaded):
            result = model(images().astype("float16"))
            assert result.dtype == paddle.float16
            assert_same(result, expected, atol=0.02)
    finally:
        paddle.set_default_dtype("float32")
    assert Fused_ViT_small_patch16_224(use_weight_only=True, depth=1).kernel[0] == "weight_only_int8"
    assert (
        pfv.FusedVisionTransformer(depth=1, use_weight_only=True, quant_type="weight_only_int4").kernel[0]
        == "weight_only_int4"
    )
    with pytest.raises(TypeError, match="no argument 'num_classes'"):
        Fused_ViT_small_patch16_224(num_classes=5)
