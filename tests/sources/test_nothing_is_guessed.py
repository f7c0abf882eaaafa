"""Models that their tensors' shapes don't describe. Each gives the right answer or an error."""

import numpy as np
import paddle
import paddleclas_runs as runs
import pytest
from helpers import assert_same, images, randomize, small_foundation, small_vit
from paddleclas.ppcls import arch
from paddleclas.ppcls.arch.gears.ml_decoder import MLDecoder
from paddleclas_runs import SMALL_DEIT, build, classification, retrieval, save
from samples import CAT

import paddle_fused_vit as pfv
from paddle_fused_vit import sources
from paddle_fused_vit.model import families

TINY = "DeiT_tiny_patch16_224"


def test_six_heads_in_a_width_of_192(tmp_path):
    section = {"name": TINY, "num_heads": 6}
    model, x = build({"Arch": section}), images(1, 224)
    path = save(model, tmp_path / "best_model.pdparams")
    with pytest.raises(ValueError, match=f"does not say which model it is.*Its shapes fit {TINY}"):
        pfv.load(path)
    assert_same(pfv.load(path, section)(x), model(x))


def test_a_position_table_of_64x256(tmp_path):
    section = {"name": TINY, "depth": 1}
    model, x = randomize(pfv.Fused_DeiT_tiny_patch16_224(depth=1, img_size=(64, 256))), images(1, (64, 256))
    path = save(model, tmp_path / f"{TINY}.pdparams")
    for size in (None, 128, (64, 256)):
        with pytest.raises(ValueError, match="pos_embed has shape.*state img_size in arch"):
            pfv.load(path, section, img_size=size)
    assert_same(pfv.load(path, section | {"img_size": [64, 256]})(x), model(x))


def test_a_backbone_says_nothing_of_its_neck_or_pictures(tmp_path):
    config = retrieval(SMALL_DEIT, Neck={"name": "Tanh"}, Head={"name": "FC", "embedding_size": 10, "class_num": 3})
    model = build(config)
    path, stock = save(model, tmp_path / "a.pdparams"), model(images())
    for given in (None, SMALL_DEIT):
        with pytest.raises(ValueError, match="only a config can say what follows it"):
            pfv.load(path, given)
    assert_same(pfv.load(path, config)(images()), stock["features"])
    assert_same(pfv.load(path, config, prefix="backbone")(images()), stock["backbone"])
    assert sources.read(path, config["Arch"]).spec.preprocessing is None
    alone = pfv.load(path, SMALL_DEIT, prefix="backbone")
    assert alone.spec.preprocessing == families.preprocessing_of(TINY, (32, 32))


def test_a_rec_models_fc_head_is_run(tmp_path):
    section = {
        "name": "RecModel",
        "Backbone": SMALL_DEIT,
        "Neck": {"name": "FC", "embedding_size": 10, "class_num": 6},
        "Head": {"name": "FC", "embedding_size": 6, "class_num": 3},
    }
    model = build({"Arch": section})
    path, stock = save(model, tmp_path / "a.pdparams"), model(images())
    for loaded in (pfv.load(path, section), pfv.load(model)):
        assert_same(loaded(images()), stock["logits"])
        assert_same(loaded.forward_features(images()), stock["features"])
    with pytest.raises(ValueError, match=r"would not use: head\.fc\.weight"):
        pfv.load(path, {key: value for key, value in section.items() if key != "Head"})
    with pytest.raises(ValueError, match="a head beside the neck"):
        pfv.load(path, section | {"head_feature_from": "backbone"})


@pytest.mark.parametrize(
    "extra",
    [
        "classifier.weight",
        "blocks.0.attn.qkv.lora_A",
        "blocks.1.adapter.down.weight",
        "prompt_embeddings",
        "scaler.weight",
        "head.1.weight",
        "patch_embed.norm.weight",
    ],
)
@pytest.mark.parametrize("prefix", ["", "model."])
def test_a_tensor_that_the_model_does_not_use(tmp_path, extra, prefix):
    state = build({"Arch": SMALL_DEIT}).state_dict() | {extra: paddle.ones([48, 4])}
    paddle.save({prefix + name: tensor for name, tensor in state.items()}, str(tmp_path / "a.pdparams"))
    with pytest.raises(ValueError, match=extra):
        sources.read(tmp_path, SMALL_DEIT)


@pytest.mark.parametrize("last", [lambda: paddle.nn.Linear(10, 2), paddle.nn.Tanh])
def test_the_users_own_layer_after_the_vit(tmp_path, last):
    model = paddle.nn.Sequential(("vit", build({"Arch": SMALL_DEIT})), ("classifier", last()))
    for source in (save(model, tmp_path / "a.pdparams"), model):
        with pytest.raises(ValueError, match="For (the|its) ViT alone, pass prefix='vit.'"):
            pfv.load(source, SMALL_DEIT)
        assert_same(pfv.load(source, SMALL_DEIT, prefix="vit")(images()), model.vit(images()))


@pytest.mark.parametrize("head", ["ArcMargin", "CosMargin", "CircleMargin"])
def test_a_margin_head_is_passed_over(tmp_path, head):
    config = retrieval(Head={"name": head, "embedding_size": 512, "class_num": 7, "margin": 0.2, "scale": 30})
    del config["Arch"]["infer_output_key"]
    model = build(config)
    features = model.neck(model.backbone(images()))
    assert_same(pfv.load(save(model, tmp_path / "a.pdparams"), config["Arch"])(images()), features)


@pytest.mark.parametrize("teacher", ["Teacher", "Big"])
def test_a_vit_teacher_with_a_cnn_student(tmp_path, teacher):
    models = [{teacher: SMALL_DEIT}, {"Student": {"name": "PPLCNet_x0_25", "class_num": 10}}]
    section = {"name": "DistillationModel", "models": models}
    model = build({"Arch": section})
    for source in (save(model, tmp_path / "a.pdparams"), model):
        for given in (None, SMALL_DEIT, section):
            with pytest.raises(ValueError, match="prefix"):
                pfv.export_onnx(source, tmp_path / "a.onnx", given)
        assert_same(pfv.load(source, section, prefix=teacher)(images()), getattr(model, teacher)(images()))


def test_a_live_layer_gives_no_preprocessing(tmp_path):
    stock = arch.DeiT_tiny_patch16_224()
    path = save(stock, tmp_path / "a.pdparams")
    for model in (stock, pfv.fuse(stock), pfv.Fused_DeiT_tiny_patch16_224(pretrained=str(path))):
        with pytest.raises(ValueError, match="Nothing states how this model's pictures are prepared"):
            pfv.Predictor(model)
        assert pfv.Predictor(model, TINY).preprocessing == families.preprocessing_of(TINY, (224, 224))
    with pytest.raises(ValueError, match="Nothing states how"):
        pfv.Predictor(pfv.export_onnx(small_vit(), tmp_path / "a.onnx"))


def test_a_name_that_paddleclas_ships_no_config_for(tmp_path):
    section = SMALL_DEIT | {"name": "MAE_vit_base_patch16"}
    with pytest.raises(ValueError, match="Nothing states how"):
        pfv.Predictor(save(build({"Arch": section}), tmp_path / "a.pdparams"), section)


def test_an_ml_decoder_head_is_never_dropped(tmp_path):
    model = small_foundation()
    model.head = MLDecoder(class_num=5, in_channels=48, query_num=2, embed_dim=16, depth=1, num_heads=2)
    model.eval()
    section = SMALL_DEIT | {"name": "CLIP_vit_base_patch32_224"}
    path = save(model, tmp_path / "a.pdparams")
    assert_same(pfv.fuse(model)(images()), model(images()))
    with pytest.raises(ValueError, match="Only Paddle can run an ML-Decoder head"):
        pfv.Predictor(path, classification(section | {"use_ml_decoder": True}))
    with pytest.raises(ValueError, match="head.fc_head.weight is missing"):
        pfv.Predictor(path, section)
    del section["class_num"]
    with pytest.raises(ValueError, match=r"would not use: head\.input_proj"):
        pfv.Predictor(path, section)
    for source in (model, pfv.fuse(model)):
        with pytest.raises(ValueError, match="only Paddle can run this MLDecoder"):
            pfv.export_onnx(source, tmp_path / "a.onnx")
    with pytest.raises(ValueError, match="Can't reproduce .*inference.json from its op"):
        pfv.load(runs.save_graph(model, tmp_path / "exported"))


def test_a_backbone_that_is_stopped_early(tmp_path):
    config = retrieval()
    path = save(build(config), tmp_path / "a.pdparams")
    config["Arch"]["BackboneStopLayer"] = {"name": "norm"}
    with pytest.raises(ValueError, match="BackboneStopLayer 'norm' is not implemented"):
        pfv.load(path, config)


def test_a_foundation_classifier_from_before_2_5_2(tmp_path):
    section = SMALL_DEIT | {"name": "CLIP_vit_base_patch16_224"}
    model = build({"Arch": section})
    del model.proj
    with pytest.raises(ValueError, match="as PaddleClas saved them up to 2.5.1"):
        pfv.load(save(model, tmp_path / "a.pdparams"), section)


def test_a_backbones_name_does_not_describe_an_export_with_a_neck(tmp_path):
    config = retrieval()
    model = build(config)
    runs.save_graph(runs.Deployed(model, config), tmp_path)
    with pytest.raises(ValueError, match="has layers that CLIP_vit_base_patch16_224 lacks"):
        pfv.Predictor(tmp_path, "CLIP_vit_base_patch16_224")
    steps = config["DataLoader"]["Eval"]["Query"]["dataset"]["transform_ops"][1:]
    for given in (config, {"RecPreProcess": {"transform_ops": steps}, "RecPostProcess": None}):
        np.testing.assert_allclose(
            pfv.Predictor(tmp_path, given).embed(CAT), runs.infer(model, config, [CAT]), atol=1e-4
        )
    runs.save_graph(small_vit(), tmp_path)
    assert pfv.Predictor(tmp_path, TINY).class_num == 10


def test_a_crop_of_another_size_than_the_model(tmp_path):
    config = classification(steps=runs.transforms(crop=24))
    path = save(build(config), tmp_path / "a.pdparams")
    with pytest.raises(ValueError, match="takes 3 channels of 32x32, but the preprocessing gives 3 of 24x24"):
        pfv.Predictor(path, config)
    config = classification(SMALL_DEIT | {"name": "CLIP_vit_base_patch16_224"}, runs.transforms({"size": 48}, None))
    model = build(config)  # a foundation model resamples its positions
    (ours,) = pfv.Predictor(save(model, path), config).predict(CAT)
    np.testing.assert_allclose(ours["scores"], runs.infer(model, config, [CAT])[0]["scores"], atol=2e-3)
