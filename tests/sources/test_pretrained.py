"""A factory's `pretrained` loads what stock's loads."""

import numpy as np
import paddle
import paddleclas_runs as runs
import pytest
from helpers import CAE_OPTIONS, assert_same, forced_arguments, images
from paddleclas.ppcls import arch
from samples import SMALL_SIZES, small

import paddle_fused_vit as pfv
from paddle_fused_vit import sources
from paddle_fused_vit.notice import Notice

TINY, CLIP = "DeiT_tiny_patch16_224", "CLIP_vit_base_patch16_224"


def both(name, path, message, **options):
    with forced_arguments(**SMALL_SIZES):
        stock = getattr(arch, name)(pretrained=str(path.with_suffix("")), **options)
    with pytest.warns(Notice, match=message):
        fused = getattr(pfv, f"Fused_{name}")(pretrained=str(path), **SMALL_SIZES, **options)
    for model in (stock, fused):
        model.eval()
    return stock, fused


def saved(path, weights):
    paddle.save({name: paddle.to_tensor(array) for name, array in weights.items()}, str(path))
    return path


@pytest.mark.filterwarnings("ignore:Skip loading")
@pytest.mark.parametrize("name", [TINY, "DeiT_tiny_distilled_patch16_224", CLIP])
def test_weights_for_1000_classes_in_a_model_of_7(tmp_path, name):
    path = saved(tmp_path / "a.pdparams", small(name, class_num=1000).weights)
    stock, fused = both(
        name, path, r"starts these weights fresh.*weight has shape \[48, 1000\], not \[48, 7\]", class_num=7
    )
    assert_same(fused.forward_features(images()), stock.forward_features(images()))
    assert fused(images()).shape == [3, 7]
    for source in (fused, paddle.amp.decorate(pfv.fuse(fused), level="O2")):
        with pytest.raises(ValueError, match="never trained or loaded"):
            pfv.export_onnx(source, tmp_path / "a.onnx")
    fused.set_state_dict(small(name, class_num=7).weights)
    assert pfv.export_onnx(fused, tmp_path / "a.onnx").exists()


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_a_foundation_file_without_a_head(tmp_path):
    weights = {name: array for name, array in small(CLIP).weights.items() if not name.startswith(("head", "proj"))}
    path = saved(tmp_path / "a.pdparams", weights)
    stock, fused = both(CLIP, path, "head.fc_head.weight is missing")
    assert_same(fused.forward_features(images()), stock.forward_features(images()))
    _, embedder = both(CLIP, path, "proj is missing", return_embed=True)
    for model in (fused, embedder):
        with pytest.raises(ValueError, match="never trained or loaded"):
            pfv.export_onnx(model, tmp_path / "a.onnx")


def test_a_foundation_file_that_still_has_the_patch_bias(tmp_path):
    path = saved(tmp_path / "a.pdparams", small(CLIP, conv_bias=True).weights)
    stock, fused = both(CLIP, path, "has no place for .*patch_embed.proj.bias", class_num=10)
    assert_same(fused(images()), stock(images()))
    with pytest.raises(ValueError, match="patch_embed.proj.bias, which PaddleClas 2.6 would drop"):
        pfv.load(path, runs.classification({"name": CLIP, **SMALL_SIZES}))


@pytest.mark.filterwarnings("ignore:Skip loading")
def test_cae_starts_from_a_pretraining_checkpoint(tmp_path):
    name, options = "cae_base_patch16_224", {"use_rel_pos_bias": True, "use_abs_pos_emb": False, "class_num": 10}
    before = small(name, use_mean_pooling=False, use_shared_rel_pos_bias=True, class_num=0).weights
    state = {f"encoder.{key}": paddle.to_tensor(array) for key, array in before.items() if key != "pos_embed"}
    paddle.save(
        {"model": state, "model_ema": {key: 2 * tensor for key, tensor in state.items()}}, str(tmp_path / "a.pdparams")
    )
    stock, fused = both(name, tmp_path / "a.pdparams", "head.weight is missing", **options, **CAE_OPTIONS)
    np.testing.assert_allclose(fused.pos_embed.numpy(), stock.pos_embed.numpy(), atol=1e-6)
    assert_same(fused.forward_features(images()), stock.forward_features(images()))


def test_tensors_outside_the_vit_are_named(tmp_path):
    weights = {f"backbone.{name}": array for name, array in small().weights.items()} | {"neck.fc.bias": np.ones(3)}
    with pytest.warns(Notice, match="has no place for .*neck.fc.bias"):
        pfv.Fused_DeiT_tiny_patch16_224(saved(tmp_path / "a.pdparams", weights), class_num=10, **SMALL_SIZES)


def test_positions_for_another_size(tmp_path):
    name, options = "cae_base_patch16_224", SMALL_SIZES | {"img_size": 48, "class_num": 10, "use_abs_pos_emb": True}
    model = getattr(pfv, f"Fused_{name}")(saved(tmp_path / "a.pdparams", small(name).weights), **options)
    np.testing.assert_array_equal(model.pos_embed.numpy(), sources.read(small(name), img_size=48).weights["pos_embed"])
    with pytest.warns(Notice, match="fresh.*pos_embed has shape"):  # only CAE's loader resamples them
        model = pfv.Fused_DeiT_tiny_patch16_224(
            saved(tmp_path / "a.pdparams", small(img_size=16).weights), class_num=10, **SMALL_SIZES
        )
    with pytest.raises(ValueError, match="pos_embed is as it was started"):
        pfv.export_onnx(model, tmp_path / "a.onnx", img_size=64)


def test_a_file_for_another_model(tmp_path):
    path = saved(tmp_path / "a.pdparams", small(embed_dim=24).weights)
    with pytest.raises(ValueError, match="is for another model: none of its blocks fits"):
        pfv.Fused_DeiT_tiny_patch16_224(pretrained=path, **SMALL_SIZES)
