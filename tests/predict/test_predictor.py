import pickle
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import python, small_vit
from PIL import Image
from samples import CAT, PHOTOS, TIMM_TINY, photo, small

import paddle_fused_vit as pfv
from paddle_fused_vit.model import reference
from paddle_fused_vit.notice import Notice
from paddle_fused_vit.predict.images import UnreadableImageError, prepare

VIT = small()


def expected_for(vit, paths):
    return reference.forward_tokens(*vit, np.stack([prepare(path, vit.spec.preprocessing) for path in paths]))


@pytest.fixture(params=["fused", "onnx", "onnx of a fixed batch"])
def predictor(request, tmp_path):
    if request.param == "fused":
        return pfv.Predictor(VIT, batch_size=3)
    return pfv.Predictor(pfv.export_onnx(VIT, tmp_path / "a.onnx", batch_size=3 if "fixed" in request.param else None))


def test_predict_and_embed(predictor):
    tokens = expected_for(VIT, PHOTOS)
    for result, path, scores in zip(
        predictor.predict(PHOTOS, 3), PHOTOS, reference.softmax(reference.output(*VIT, tokens)), strict=True
    ):
        best = np.argsort(-scores)[:3].tolist()
        assert result == {
            "class_ids": best,
            "scores": pytest.approx(scores[best], abs=1e-4),
            "label_names": [f"class {i}" for i in best],
            "filename": path,
        }
    np.testing.assert_allclose(predictor.embed(PHOTOS), tokens[:, 0], atol=1e-3)
    np.testing.assert_allclose(np.linalg.norm(predictor.embed(PHOTOS, normalize=True), axis=1), 1, rtol=1e-6)
    assert (predictor.predict([]), predictor.embed([]).shape, len(predictor.predict(CAT, 99)[0]["scores"])) == (
        [],
        (0, 48),
        10,
    )


def test_every_kind_of_input():
    pixels = np.asarray(photo())
    vectors = pfv.Predictor(VIT).embed(
        [CAT, Path(CAT), Path(CAT).read_bytes(), photo(), pixels, np.stack([pixels] * 2), iter([CAT])]
    )
    assert vectors.shape == (8, 48)
    assert (vectors == vectors[0]).all()


def test_a_generator_may_reuse_its_buffer_or_close_its_file():
    def frames():
        buffer = np.empty((50, 60, 3), np.uint8)
        for path in PHOTOS:
            buffer[:] = photo(path).resize((60, 50))
            yield buffer
            with Image.open(path) as opened:
                yield opened

    predictor = pfv.Predictor(VIT, labels={index: str(-index) for index in reversed(range(10))})
    np.testing.assert_array_equal(predictor.embed(frames()), [predictor.embed(frame)[0] for frame in frames()])
    assert predictor.labels[:2] == ("0", "-1")


def test_a_pickle_finds_its_file_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pickled = pickle.dumps(pfv.Predictor(pfv.export_onnx(VIT, "a.onnx")))
    without_logits = pickle.dumps(pfv.Predictor(pfv.export_onnx(VIT, "b.onnx", outputs=["features"])))
    monkeypatch.chdir("/")
    assert pickle.loads(pickled).labels == VIT.spec.labels
    assert pickle.loads(without_logits).embed(CAT).shape == (1, 48)


def test_unreadable_pictures(predictor):
    paths = [b"", *PHOTOS[:2], "gone.jpg", b"", b"", b"", *PHOTOS[2:]]
    with pytest.raises(UnreadableImageError):
        predictor.predict(paths)
    errors = []
    results = predictor.predict(paths, on_error=errors.append)
    assert [(r["filename"], r["class_ids"]) for r in results] == [
        (r["filename"], r["class_ids"]) for r in predictor.predict(PHOTOS)
    ]
    assert len(errors) == 5
    with pytest.warns(Notice, match="Can't read"):
        vectors = predictor.embed(paths, on_error="skip")
    assert np.isnan(vectors[:, 0]).tolist() == [path not in PHOTOS for path in paths]


def test_decoding_stays_a_batch_ahead():
    taken = []
    results = pfv.Predictor(VIT, batch_size=4).iter_predict(taken.append(index) or CAT for index in range(10**6))
    next(results)
    assert len(taken) == 8


def test_a_model_without_a_classifier():
    vit = small("CLIP_vit_base_patch16_224", return_embed=True, return_mean_embed=True)
    predictor = pfv.Predictor(vit)
    np.testing.assert_allclose(predictor.embed(PHOTOS), reference.output(*vit, expected_for(vit, PHOTOS)), atol=1e-3)
    with pytest.raises(ValueError, match="no classifier"):
        predictor.predict(CAT)


def test_preprocessing_is_never_guessed_and_can_be_overridden():
    unknown = VIT._replace(spec=VIT.spec.computation)
    with pytest.raises(ValueError, match="Nothing states how this model's pictures are prepared"):
        pfv.Predictor(unknown)
    settings = {"resize": 40, "mean": (0.1, 0.2, 0.3), "std": (1, 1, 1), "interpolation": "bicubic"}
    expected = expected_for(
        VIT._replace(spec=replace(VIT.spec, preprocessing=pfv.Preprocessing(crop=32, **settings))), [CAT]
    )[:, 0]
    for source in (VIT, unknown):
        np.testing.assert_allclose(pfv.Predictor(source, preprocessing=settings).embed(CAT), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["a", "b"]}, "There are 2 labels, but the model has 10 classes"),
        ({"preprocessing": {"crop": 16}}, "takes 3 channels of 32x32, but the preprocessing gives 3 of 16x16"),
        ({"provider": "directml"}, "runs ONNX files. Export the model first"),
        ({"provider": "cuda"}, "can't run on cuda: "),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        pfv.Predictor(VIT, **options)


def test_it_pickles(predictor):
    layer = small_vit()
    from_layer = pfv.Predictor(layer, "DeiT_tiny_patch16_224", labels=list("abcdefghij"))
    layer.set_state_dict(small_vit(1).state_dict())  # neither the Predictor nor its pickle follows
    for original in (predictor, from_layer):
        assert pickle.loads(pickle.dumps(original)).predict(PHOTOS) == original.predict(PHOTOS)


def test_a_real_model_sees_a_cat_without_paddle():
    code = f"import sys, paddle_fused_vit as pfv; (result,) = pfv.Predictor({TIMM_TINY!r}).predict(sys.argv[1], 1)\n"
    code += "print(result['label_names'], 'paddle' in sys.modules)"
    assert python(code, CAT).stdout.endswith(" cat'] False\n")


@pytest.mark.slow
def test_on_ray(tmp_path):
    import ray

    (tmp_path / "in").mkdir()
    for path in PHOTOS:
        shutil.copy(path, tmp_path / "in")
    local = pfv.Predictor(TIMM_TINY)

    @ray.remote(num_cpus=1)
    def threads_of(predictor):
        return predictor.threads

    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    try:
        assert ray.get(threads_of.remote(local)) == 1
        runpy.run_path(str(Path(__file__).parents[2] / "examples/ray_embed.py"))["main"](
            TIMM_TINY, str(tmp_path / "in"), str(tmp_path / "out")
        )
        rows = ray.data.read_parquet(str(tmp_path / "out")).take_all()
    finally:
        ray.shutdown()
    assert len(rows) == len(PHOTOS)
    np.testing.assert_allclose(
        [row["embedding"] for row in rows], local.embed([row["path"] for row in rows]), atol=1e-5
    )
