import json
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import paddle
import pytest
from hub_libraries import TIMM_CASES, TRANSFORMERS_CASES, WRAPPED, pictures
from paddleclas_runs import classification, write
from safetensors.numpy import load_file, save_file
from samples import CAT, DINO, TIMM_TINY, VIT_BASE, noise

import paddle_fused_vit as pfv
from paddle_fused_vit import sources
from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.notice import Notice
from paddle_fused_vit.predict.images import prepare
from paddle_fused_vit.sources.hub import download


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """In a process of its own: PyTorch and Paddle each bring an OpenMP runtime."""
    folder = tmp_path_factory.mktemp("hub")
    subprocess.run([sys.executable, Path(__file__).parents[1] / "hub_libraries.py", folder], check=True)
    return folder, json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", [VIT_BASE, DINO, TIMM_TINY])
def test_published_models_match_transformers_and_timm(made, name):
    expected, model = made[1][name], pfv.load(name, precision="fp32")
    cat = paddle.to_tensor(prepare(CAT, model.spec.preprocessing)[None])
    np.testing.assert_allclose(model(cat).numpy()[0, :8], expected["cat"], atol=5e-3)
    wide = paddle.to_tensor(noise(1, (160, 256)))
    for resized in [pfv.load(name, precision="fp32", img_size=(160, 256))] + [model] * (name == DINO):
        np.testing.assert_allclose(resized(wide).numpy()[0, :8], expected["wide noise"], atol=2e-4)
    assert model.spec.labels[281:282] == (() if name == DINO else ("tabby, tabby cat",))


@pytest.mark.filterwarnings("ignore::paddle_fused_vit.notice.Notice")
@pytest.mark.parametrize("name", [*TRANSFORMERS_CASES, *TIMM_CASES, WRAPPED])
def test_a_folder_is_read_as_its_library_reads_it(made, name):
    predictor, expected = pfv.Predictor(made[0] / name), made[1][name]
    for photo, pixels, answer in zip(pictures(), np.load(made[0] / f"{name}.npy"), expected, strict=True):
        levels = np.abs(prepare(photo, predictor.preprocessing) - pixels) * 255 * min(predictor.preprocessing.std)
        assert levels.max() < 0.01
        if isinstance(answer, dict):
            (result,) = predictor.predict(photo, 99)
            names = result["label_names"] or [f"LABEL_{index}" for index in result["class_ids"]]
            assert dict(zip(names, result["scores"], strict=True)) == pytest.approx(answer, abs=2e-3)
        else:
            np.testing.assert_allclose(predictor.embed(photo)[0], answer, atol=5e-3)


def test_the_cases_are_saved_as_they_are_named(made):
    assert len(list((made[0] / "shards").glob("*.safetensors"))) > 2
    assert "vit.layers.0.attention.q_proj.weight" in load_file(made[0] / "keys of version 5/model.safetensors")
    assert "model_args" in json.loads((made[0] / "timm/config.json").read_text())


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0] / "vit", tmp_path / "vit")


def test_the_file_that_was_named_is_the_one_loaded(made, folder):
    tensors = load_file(folder / "model.safetensors")
    for name, value in (("finetuned", 1), ("model_old", 2)):
        save_file(tensors | {"classifier.bias": np.full(3, value, np.float32)}, folder / f"{name}.safetensors")
    assert sources.read(folder / "finetuned.safetensors").weights["head.bias"].tolist() == [1] * 3
    for given in ("", "config.json", "model.safetensors"):
        np.testing.assert_array_equal(sources.read(folder / given).weights["head.bias"], tensors["classifier.bias"])
    sharded = shutil.copytree(made[0] / "shards", folder / "shards")
    shutil.copy(folder / "model_old.safetensors", sharded / "model-old.safetensors")
    assert 2 not in sources.read(sharded).weights["head.bias"]
    with pytest.raises(ValueError, match="is missing|lacks"):
        sources.read(min(sharded.glob("model-0*")))
    with pytest.raises(FileNotFoundError, match="gone.safetensors"):
        sources.read(folder / "gone.safetensors")


def test_adapters_and_tensors_that_would_be_unused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"vit.prompt": noise(1)}, folder / "prompted.safetensors")
    with pytest.raises(ValueError, match="would not use: prompt"):
        sources.read(folder / "prompted.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"holds an adapter \(adapter_config.json\)"):
        sources.read(folder)


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_bytes()) | changes
    (folder / "config.json").write_text(json.dumps(config), "utf-8-sig")  # as Notepad saves it
    return folder


def test_a_class_of_the_users_own(made, folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"norm.weight": np.ones(48, np.float32)}, folder / "own_norm.safetensors")
    with pytest.raises(ValueError, match="no place for both norm.weight and vit.layernorm.weight"):
        sources.read(folder / "own_norm.safetensors")
    with pytest.raises(ValueError, match="Only its own code can run a PoolingClassifier"):
        sources.read(change_config(folder, architectures=["PoolingClassifier"]))
    with pytest.raises(ValueError, match="auto_map=.* is not implemented"):
        sources.read(change_config(folder, auto_map={"AutoModel": "mine.Mine"}))
    with pytest.warns(Notice, match="pooler is not applied"):
        sources.read(made[0] / "backbone")


def test_labels_that_are_left_from_another_model(folder):
    with pytest.warns(Notice, match="The labels in id2label are not used"):
        assert pfv.Predictor(change_config(folder, id2label={"7": "old"}), labels=["a", "b", "c"]).labels[0] == "a"


def test_a_processor_that_is_unknown_or_missing(folder):
    settings, stated = folder / "preprocessor_config.json", {"resize": 32, "mean": 0.5, "std": 0.5}
    with pytest.raises(ValueError, match="states its own layers and preprocessing, so it takes no arch"):
        pfv.Predictor(folder, "DeiT_tiny_patch16_224")
    settings.write_text(json.dumps({"image_processor_type": "PoolFormerImageProcessor", "size": 32}))
    with pytest.raises(ValueError, match="PoolFormerImageProcessor is not implemented"):
        pfv.Predictor(folder)
    assert pfv.Predictor(folder, preprocessing=stated).predict(CAT)
    assert pfv.Predictor(folder, classification()).predict(CAT)
    assert pfv.load(folder).spec.preprocessing is None
    settings.unlink()
    change_config(folder, problem_type="multi_label_classification")
    with pytest.raises(ValueError, match="Pass its config as arch, or its resize, mean and std"):
        pfv.Predictor(folder)
    assert pfv.Predictor(folder, preprocessing=stated).predict(CAT)
    for arch in ("DeiT_tiny_patch16_224", classification()):
        predictor = pfv.Predictor(folder, arch)
        assert (predictor.preprocessing.interpolation, predictor.labels) == ("bicubic", ("cat", "dog", "0°"))
        assert predictor.scoring == pfv.Postprocessing("sigmoid")
    config = str(write(classification(), folder / "mine.yaml"))
    assert Case(config, str(folder), images="pictures").vit().spec.preprocessing.resize == 40


def copy_of(name, folder, **changes):
    for file in download.fetch(name).iterdir():
        if file.suffix == ".json":
            shutil.copyfile(file, folder / file.name)
        elif file.suffix == ".safetensors":
            (folder / file.name).symlink_to(file)
    return change_config(folder, **changes)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (DINO, {"use_swiglu_ffn": True}, "use_swiglu_ffn=True is not implemented"),
        (DINO, {"hidden_act": "gelu_new"}, "hidden_act='gelu_new' is not implemented"),
        (DINO, {"model_type": "dinov2_with_registers"}, "model_type='dinov2_with_registers'"),
        (DINO, {"num_hidden_layers": 11}, r"blocks\.11\..* has no place"),
        (TIMM_TINY, {"global_pool": "avg"}, "global_pool='avg' is not implemented"),
        (TIMM_TINY, {"architecture": "vit_base_patch16_clip_quickgelu_224"}, "architecture='vit_base_patch16_clip"),
    ],
)
def test_options_that_we_lack_are_refused_by_name(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=message):
        sources.read(copy_of(name, tmp_path, **changes))


def test_a_folder_in_bfloat16_and_one_cut_short(tmp_path):
    whole, path = sources.read(copy_of(TIMM_TINY, tmp_path)), tmp_path / "model.safetensors"
    tensors = load_file(path)
    path.unlink()
    save_file({name: array.astype(ml_dtypes.bfloat16) for name, array in tensors.items()}, path)
    narrow = sources.read(path)
    assert narrow.spec == whole.spec
    np.testing.assert_allclose(narrow.weights["head.weight"], whole.weights["head.weight"], rtol=2**-8)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="is cut short or damaged"):
        sources.read(tmp_path)
