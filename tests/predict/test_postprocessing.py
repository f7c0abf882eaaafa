"""How logits become an answer, from the source to the Predictor and through an ONNX file."""

import json
import pickle
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
from paddleclas.deploy.python import postprocess
from paddleclas_runs import SMALL_DEIT, classification
from samples import PHOTOS, small
from scipy.special import expit, softmax

import paddle_fused_vit as pfv
from paddle_fused_vit.model import reference
from paddle_fused_vit.predict.images import prepare


@pytest.fixture
def model(tmp_path):
    """Its Predictors from the checkpoint and from ONNX, and its logits."""

    def model(after, class_num=10, **settings):
        vit, path = small(class_num=class_num), tmp_path / "a.pdparams"
        path.write_bytes(pickle.dumps(vit.weights))
        config = classification(SMALL_DEIT | {"class_num": class_num}, after=after, **settings)
        predictors = pfv.Predictor(path, config), pfv.Predictor(pfv.export_onnx(path, tmp_path / "a.onnx", config))
        pixels = np.stack([prepare(photo, predictors[0].preprocessing) for photo in PHOTOS])
        return predictors, reference.forward(*vit, pixels)

    return model


def by_class(result):
    return dict(zip(result["class_ids"], result["scores"], strict=True))


@pytest.mark.parametrize(
    ("name", "options", "class_num", "multilabel", "activation"),
    [
        ("Topk", {}, 10, False, softmax),
        ("Topk", {"topk": 3}, 10, True, expit),
        ("MultiLabelThreshOutput", {}, 10, True, expit),
        ("MultiLabelThreshOutput", {"threshold": 0.7}, 10, False, expit),
        ("MultiLabelThreshOutput", {"threshold": 0.001}, 1, True, expit),
        ("ThreshOutput", {"threshold": 0.001}, 2, False, softmax),
        ("ThreshOutput", {"threshold": 0.999}, 2, False, softmax),
    ],
)
def test_paddleclas_postprocessors(model, name, options, class_num, multilabel, activation):
    predictors, logits = model({"name": name, **options}, class_num, use_multilabel=multilabel)
    expected = getattr(postprocess, name)(**options)(np.array([activation(row) for row in logits]))
    assert any(result["class_ids"] for result in expected)
    for predictor in predictors:
        for ours, theirs in zip(predictor.predict(PHOTOS), expected, strict=True):
            assert by_class(ours) == pytest.approx(by_class(theirs), abs=1e-4)


def test_a_threshold_for_each_class_as_paddlex_writes_them(model):
    predictors, logits = model({"name": "MultiLabelThreshOutput", "threshold": {"default": 1, 3: 0, "7": 0}})
    for predictor in predictors:
        assert by_class(predictor.predict(PHOTOS)[0]) == pytest.approx(
            {3: expit(logits[0, 3]), 7: expit(logits[0, 7])}, abs=1e-4
        )
        assert [len(row) for row in predictor({"path": np.array(PHOTOS)})["class_ids"]] == [2] * len(PHOTOS)


def test_a_raw_score(model):
    predictors, logits = model({"name": "ScoreOutput", "decimal_places": 2}, 1)
    for predictor in predictors:
        np.testing.assert_allclose([result["scores"] for result in predictor.predict(PHOTOS)], logits, atol=1e-4)


def test_one_logit_is_never_a_softmax(model):
    predictors, logits = model({"name": "Topk"}, 1)
    for predictor in (*predictors, pfv.Predictor(small(class_num=1))):
        with pytest.raises(ValueError, match="Nothing states what this model's one logit means"):
            predictor.predict(PHOTOS)
    stated = pfv.Predictor(small(class_num=1), preprocessing=predictors[0].preprocessing, postprocessing="sigmoid")
    np.testing.assert_allclose([result["scores"] for result in stated.predict(PHOTOS)], expit(logits), atol=1e-4)


def test_an_override_keeps_the_fields_that_it_does_not_name():
    vit = small()
    vit = vit._replace(spec=replace(vit.spec, postprocessing=pfv.Postprocessing("sigmoid", 0.7, 3)))
    for given, expected in (
        ({"activation": "sigmoid", "topk": 2}, ("sigmoid", 0.7, 2)),
        ("sigmoid", ("sigmoid", 0.7, 3)),
        ("none", ("none", None, 3)),
        (pfv.Postprocessing("sigmoid"), ("sigmoid", None, None)),
    ):
        assert pfv.Predictor(vit, postprocessing=given).scoring == pfv.Postprocessing(*expected)


def test_another_postprocessor_is_refused_by_name(model, tmp_path):
    with pytest.raises(ValueError, match="The PostProcess PersonAttribute in the config is not implemented"):
        model({"name": "PersonAttribute"})
    with pytest.raises(ValueError, match="ThreshOutput for 10 classes in the config is not implemented"):
        model({"name": "ThreshOutput", "threshold": 0.5})
    config = classification(after={"name": "PersonAttribute"})
    assert pfv.Predictor(tmp_path / "a.pdparams", config, postprocessing="sigmoid").scoring.activation == "sigmoid"


def test_an_onnx_file_carries_what_the_export_was_told(tmp_path, capsys):
    vit = small()
    stated = {
        "labels": [f"{index}° 猫" for index in range(10)],
        "preprocessing": {"resize": (40, 48), "mean": (0.1, 0.2, 0.3), "std": 0.5, "channel_order": "bgr"},
        "postprocessing": {"activation": "sigmoid", "threshold": 0.4},
    }
    bare = vit._replace(spec=vit.spec.computation)
    path = pfv.export_onnx(bare, tmp_path / "a.onnx", outputs=["probabilities"], **stated)
    assert capsys.readouterr().err.startswith(
        "Preprocessing: squeeze to 40x48 (Pillow bilinear), centre crop 32x32, BGR, mean 0.1 0.2 0.3, "
        "std 0.5 0.5 0.5; from the arguments. Scores: sigmoid, from 0.4 up.\n"
    )
    from_file, direct = pfv.Predictor(path), pfv.Predictor(bare, **stated)
    assert from_file.processing == direct.processing
    for ours, theirs in zip(from_file.predict(PHOTOS), direct.predict(PHOTOS), strict=True):
        assert (by_class(ours), ours["label_names"]) == (
            pytest.approx(by_class(theirs), abs=1e-4),
            theirs["label_names"],
        )
    pixels = prepare(PHOTOS[0], direct.preprocessing)[None]
    (probabilities,) = onnxruntime.InferenceSession(path).run(None, {"images": pixels})
    np.testing.assert_allclose(probabilities, expit(reference.forward(*vit, pixels)), atol=1e-5)
    fields = json.loads(onnx.load(path).metadata_props[0].value)
    assert fields["postprocessing"] == {"activation": "sigmoid", "threshold": [0.4], "topk": None, "normalize": False}
    assert "origin" not in fields["preprocessing"]
