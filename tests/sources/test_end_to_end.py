"""From a photograph to the answer, against PaddleClas's own operators, models and postprocessors."""

from pathlib import Path

import numpy as np
import paddleclas
import paddleclas_runs as runs
import pytest
from samples import PHOTOS, TIMM_TINY

import paddle_fused_vit as pfv
from paddle_fused_vit import sources

DEIT = {"name": "DeiT_tiny_patch16_224", "class_num": 1000, "drop_path_rate": 0.1, "drop_rate": 0.0}
LABELS = str(Path(paddleclas.__file__).parent / "ppcls/utils/imagenet1k_label_list.txt")
TOPK = {"name": "Topk", "topk": 5, "class_id_map_file": LABELS}
CLASSIFIERS = {
    "stock DeiT": runs.classification(
        DEIT, runs.transforms({"resize_short": 256, "interpolation": "bicubic", "backend": "pil"}, 224), TOPK
    ),
    "changed resize and statistics": runs.classification(
        DEIT, runs.transforms({"size": 240}, 224, mean=[0.5, 0.45, 0.55], std=[0.5, 0.55, 0.45]), TOPK | {"topk": 3}
    ),
    "multi-label": runs.classification(
        DEIT,
        runs.transforms({"size": 224, "interpolation": "bilinear", "backend": "pil"}, None, mean=[0.5] * 3),
        {"name": "MultiLabelThreshOutput", "threshold": 0.5, "class_id_map_file": LABELS},
        use_multilabel=True,
    ),
}


def predictors(model, config, folder):
    checkpoint = runs.save(model, folder / "output/best_model.pdparams")
    config_file = runs.write(config, folder / "configs/mine.yaml")
    exported = runs.export(model, config, folder / "exported", 224)
    yield pfv.Predictor(checkpoint, config_file)
    yield pfv.Predictor(exported)
    yield pfv.Predictor(pfv.export_onnx(checkpoint, folder / "a.onnx", config_file))
    yield pfv.Predictor(pfv.export_onnx(exported, folder / "b.onnx"))
    yield pfv.Predictor(pfv.fuse(model), config_file)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_with_real_weights(tmp_path, name):
    config = CLASSIFIERS[name]
    model = runs.build(config)
    weights = sources.read(TIMM_TINY).weights
    model.set_state_dict(weights | {"head.bias": weights["head.bias"] - 7})  # so that few sigmoids pass 0.5
    expected = runs.infer(model, config, PHOTOS)
    assert sum(len(result["class_ids"]) for result in expected) > len(PHOTOS)
    for predictor in predictors(model, config, tmp_path):
        for ours, theirs in zip(predictor.predict(PHOTOS), expected, strict=True):
            best_first = np.argsort(theirs["scores"])[::-1]
            assert ours["class_ids"][:1] == [theirs["class_ids"][index] for index in best_first[:1]]
            assert dict(zip(ours["label_names"], ours["scores"], strict=True)) == pytest.approx(
                dict(zip(theirs["label_names"], theirs["scores"], strict=True)), abs=0.01
            )


def test_pp_shitu(tmp_path):
    config = runs.retrieval(runs.SMALL_CLIP | {"img_size": 224, "patch_size": 16}, 224)
    model = runs.build(config)
    expected = runs.infer(model, config, PHOTOS)
    for predictor in predictors(model, config, tmp_path):
        vectors = predictor.embed(PHOTOS)
        np.testing.assert_allclose(vectors, expected, atol=1e-3)
        assert (vectors @ expected.T).argmax(1).tolist() == list(range(len(PHOTOS)))
        with pytest.raises(ValueError, match="can only embed"):
            predictor.predict(PHOTOS)
