"""Every factory that PaddleClas exports, with its own widths and options, cut to two blocks."""

import numpy as np
import onnxruntime
import openvino
import paddle
import pytest
from helpers import CAE_OPTIONS, ZOO_FILES, assert_same, forced_arguments, images, randomize, zoo_module
from paddleclas.ppcls import arch

import paddle_fused_vit as pfv
from paddle_fused_vit.model import families

# Stock MAE-huge fails by default. The CAE options are those of its config.
OPTIONS = {
    "MAE_vit_huge_patch14": {"return_embed": True},
    "cae_large_patch16_224": {"use_rel_pos_bias": True, "use_abs_pos_emb": False},
}


def build(name):
    options = OPTIONS.get(name, {}) | (CAE_OPTIONS if name.startswith("cae") else {})
    stock = randomize(getattr(arch, name)(pretrained=False, **options))
    if name != families.AESTHETIC:
        return stock, stock, options
    # Stock indexes CLIP's logits as tokens and fails. This is its forward on the class token.
    return (
        stock,
        lambda x: stock.mlp(paddle.nn.functional.normalize(stock.fc_head(stock.model.forward_features(x)))),
        options,
    )


def test_the_zoo_has_all_that_paddleclas_exports():
    exported = {name for file in ZOO_FILES for name in zoo_module(file).MODEL_URLS if hasattr(arch, name)}
    assert families.ZOO.keys() == exported | {families.AESTHETIC}
    for file in ZOO_FILES:
        for name in exported & zoo_module(file).MODEL_URLS.keys():
            assert families.url_of(name) == zoo_module(file).MODEL_URLS[name]


@pytest.mark.parametrize("name", families.ZOO)
def test_factory_fuse_load_and_export(name, tmp_path):
    with forced_arguments(depth=2):
        stock, forward, options = build(name)
    x = images(2, families.spec_of(name).img_size)
    with paddle.no_grad():
        expected = forward(x)

    made = getattr(pfv, f"Fused_{name}")(depth=2, **options)
    assert made.set_state_dict(stock.state_dict()) == ([], [])
    assert_same(made(x), expected)
    if forward is stock:
        assert_same(pfv.fuse(stock)(x), expected)

    paddle.save(stock.state_dict(), str(tmp_path / "model.pdparams"))
    config = {"name": name, "depth": 2, **options} | ({"class_num": 0} if name.startswith("EVA") else {})
    assert_same(pfv.load(tmp_path, config)(x), expected)

    path = pfv.export_onnx(made, tmp_path / "model.onnx")
    assert_same(onnxruntime.InferenceSession(path).run(None, {"images": x.numpy()})[0], expected)
    assert_same(
        np.array(openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x.numpy())[0]), expected
    )


@pytest.mark.parametrize("name", families.ZOO)
def test_depth_of_each_row(name, monkeypatch):
    class ReachedError(Exception):
        pass

    def note(self, *arguments, **options):
        raise ReachedError(options["depth"])

    for file in ZOO_FILES:
        monkeypatch.setattr(zoo_module(file).VisionTransformer, "__init__", note)
    with pytest.raises(ReachedError, match=f"^{families.spec_of(name).depth}$"):
        build(name)
