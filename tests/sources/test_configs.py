"""PaddleClas's and PaddleX's YAML files."""

import json
import os
import pickle
import random

import numpy as np
import paddleclas_runs as runs
import pytest
from helpers import CAE_OPTIONS, assert_same, images
from paddleclas_runs import SMALL_DEIT, classification, transforms, write
from samples import CAT, PHOTOS, SMALL_SIZES, damaged, small

import paddle_fused_vit as pfv
from paddle_fused_vit import sources
from paddle_fused_vit.model import families
from paddle_fused_vit.notice import Notice
from paddle_fused_vit.predict.images import prepare

NAMES = tuple("abcdefghij")


@pytest.fixture
def weights(tmp_path):
    (tmp_path / "a.pdparams").write_bytes(pickle.dumps(small().weights))
    return tmp_path / "a.pdparams"


@pytest.mark.parametrize(
    "steps",
    [
        transforms({"resize_short": 36}),
        transforms({"resize_short": 36, "interpolation": "bicubic"}),
        transforms({"resize_short": 37, "interpolation": "bilinear", "backend": "pil"}),
        transforms({"size": 32, "interpolation": "BICUBIC", "backend": "PIL"}, None),
        transforms({"size": [48, 40]}),
        transforms({"size": [48, 40], "interpolation": 2}, [32, 24]),
        transforms({"size": [24, 40]}, None, {"to_rgb": False}),
        transforms(scale=0.00392157),
        transforms(scale=1.0, mean=[123.7, 116.3, 103.5], std=[58.4, 57.1, 57.4]),
        transforms(scale="2./255", mean=[1, 1, 1], std=[1, 1, 1]),
        transforms(scale=None, mean=None, std=None),
        [*transforms()[:3], {"ToCHWImage": None}, {"NormalizeImage": runs.IMAGENET | {"order": "chw"}}],
    ],
    ids=range(12),
)
def test_transforms_give_what_paddleclas_operators_give(tmp_path, weights, steps):
    settings = sources.read(weights, write(classification(steps=steps), tmp_path / "a.yaml")).spec.preprocessing
    ours = np.stack([prepare(path, settings) for path in PHOTOS[:3]])
    levels = np.abs(ours - runs.prepared(steps, PHOTOS[:3])) * 255 * np.array(settings.std)[:, None, None]
    assert levels.max() < 1.01 and levels.mean() < 0.01


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([*transforms()[:2], {"Padv2": {"size": 32}}, *transforms()[3:]], "Padv2 is not implemented"),
        ([*transforms(), {"CropImage": {"size": 16}}], "CropImage after CropImage"),
        ([transforms()[index] for index in (0, 2, 1, 3)], "ResizeImage after CropImage"),
        (transforms()[:3], "it has no NormalizeImage"),
        (transforms({"size": 32, "interpolation": "lanczos"}), "interpolation='lanczos' is not implemented"),
        (transforms({"size": 32, "keep_ratio": True}), "ResizeImage has no option keep_ratio"),
        (transforms(crop=None), "resize_short without a CropImage"),
        (transforms(channel_num=4), "channel_num=4 is not implemented"),
        (transforms(scale="__import__('os').mkdir('made')"), "scale must be a positive number or a fraction"),
    ],
    ids=range(9),
)
def test_other_transforms_are_refused_by_name_unless_replaced(tmp_path, weights, steps, message):
    config = write(classification(steps=steps), tmp_path / "a.yaml")
    with pytest.raises(ValueError, match=f"preprocessing in {config}: .*{message}"):
        pfv.Predictor(weights, config)
    stated = {"resize": 40, "mean": 0.5, "std": 0.5}
    assert pfv.Predictor(weights, config, preprocessing=stated).preprocessing.std == (0.5,) * 3


def distillation(**members):
    models = [{name: section} for name, section in members.items()]
    return {"name": "DistillationModel", "class_num": 10, "infer_model_name": "Student", "models": models}


REC_MODEL = {"name": "RecModel", "Backbone": SMALL_DEIT, "Head": {"name": "FC", "embedding_size": 10, "class_num": 4}}
SECTIONS = {
    "use_sync_bn and use_ssld": SMALL_DEIT | {"use_sync_bn": True, "use_ssld": True, "pretrained": False},
    "distilled": SMALL_DEIT | {"name": "DeiT_tiny_distilled_patch16_224"},
    "clip": SMALL_DEIT | {"name": "CLIP_vit_base_patch16_224", "return_embed": False},
    "cae": SMALL_DEIT
    | CAE_OPTIONS
    | {"name": "cae_base_patch16_224", "pretrained": False, "use_rel_pos_bias": True, "use_abs_pos_emb": False},
    "an FC head": REC_MODEL,
    "a Tanh neck": REC_MODEL | {"Neck": {"name": "Tanh"}},
    "a BNNeck": REC_MODEL | {"Neck": {"name": "BNNeck", "num_features": 10}},
    "a ViT teacher": distillation(Teacher=SMALL_DEIT, Student=SMALL_DEIT),
    "a CNN teacher": distillation(Big={"name": "PPLCNet_x0_25", "class_num": 10}, Student=SMALL_DEIT),
    "a RecModel student": distillation(Teacher=SMALL_DEIT, Student=REC_MODEL),
}


@pytest.mark.parametrize("name", SECTIONS)
def test_arch_sections(tmp_path, name):
    config = classification(SECTIONS[name], after={"name": "Topk", "topk": 4})
    model = runs.build(config)
    expected = runs.infer(model, config, PHOTOS[:2])
    for source in (runs.save(model, tmp_path / "a.pdparams"), model):
        results = pfv.Predictor(source, write(config, tmp_path / "a.yaml")).predict(PHOTOS[:2])
        for ours, theirs in zip(results, expected, strict=True):
            assert ours["class_ids"] == theirs["class_ids"]
            assert ours["scores"] == pytest.approx(theirs["scores"], abs=2e-3)


def test_the_students_own_file_goes_with_the_whole_config(tmp_path):
    config = classification(SECTIONS["a ViT teacher"])
    model = runs.build(config)
    loaded = pfv.load(runs.save(model.Student, tmp_path / "best_model_student.pdparams"), config)
    assert_same(loaded(images()), model.Student(images()))


def test_a_config_as_people_type_it(tmp_path, weights):
    text = """# 配置
Global: {use_multilabel: False}
Arch:
  name: Fused_DeiT_tiny_patch16_224
  class_num: &classes 10
  img_size: (32, 32)
  epsilon: 1e-3
  qk_scale: None
  <<: {patch_size: 8, embed_dim: 48, depth: 2, num_heads: 3}
PostProcess:
  Topk: {topk: *classes, label_list: [no, 010, 1e3, null, 0°, 'None', 猫, 1.50, 12:30, 2024-01-01]}
"""
    (tmp_path / "a.yml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    spec = sources.read(weights, str(tmp_path / "a.yml")).spec
    assert (spec.epsilon, spec.scale, spec.postprocessing.topk) == (1e-3, 0.25, 10)
    assert spec.labels == ("no", "010", "1e3", "null", "0°", "None", "猫", "1.50", "12:30", "2024-01-01")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"Arch: !!python/object/apply:os.mkdir [made_by_yaml]", "is not plain YAML"),
        (b"Arch:\n\tname: x", "is not plain YAML.*line 2"),
        ("Arch: {name: 金鱼}".encode("gbk"), "Save it as UTF-8"),
        (b"", "has no Arch or PreProcess section"),
        (b"Arch: {class_num: 3}", "needs a name"),
        (b"Arch: {name: ResNet50}", "'ResNet50' is no plain ViT"),
    ],
)
def test_files_that_are_no_config(tmp_path, monkeypatch, weights, content, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        sources.read(weights, "a.yaml")
    assert sorted(os.listdir()) == ["a.pdparams", "a.yaml"]


@pytest.mark.filterwarnings("ignore::paddle_fused_vit.notice.Notice")
def test_damage_gives_a_clear_error_or_a_model(tmp_path, weights, fuzz_rounds):
    path, chance, refused = tmp_path / "a.yaml", random.Random(0), 0
    whole = write(classification(), path).read_bytes()

    def tables(node):
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return [node] * isinstance(node, dict) + [table for child in children for table in tables(child)]

    for round_ in range(fuzz_rounds):
        config = json.loads(json.dumps(classification()))
        table = chance.choice(list(filter(None, tables(config))))
        table[chance.choice(list(table))] = chance.choice([None, -1, 0, 1.5, "x", [], [[1]], {"x": 1}, [1, 2], True])
        path.write_bytes(damaged(whole, chance)) if round_ % 2 else write(config, path)
        try:
            sources.read(weights, path)
        except (ValueError, TypeError) as error:
            assert any(word in str(error) for word in ("a.yaml", "a.pdparams", "no plain ViT")), path.read_text()
            refused += 1
    assert fuzz_rounds // 4 < refused < fuzz_rounds


@pytest.fixture(scope="module")
def paddlex_output(tmp_path_factory):
    """As PaddleX's training leaves it, for BGR pictures. Its label file was on the machine that trained."""
    folder = tmp_path_factory.mktemp("output")
    (folder / "label_dict.txt").write_text("".join(f"{index} {name}\n" for index, name in enumerate(NAMES)))
    after = {"name": "Topk", "topk": 2, "class_id_map_file": str(folder / "label_dict.txt")}
    config = classification(steps=transforms(decode={"to_rgb": False}), after=after)
    model = runs.build(config)
    runs.save(model, folder / "best_model/best_model.pdparams")
    runs.export(model, config, folder / "best_model/inference")
    (expected,) = runs.infer(model, config, [CAT])
    after["class_id_map_file"] = "/gone/dataset/label.txt"
    write(config, folder / "config.yaml")
    return folder, expected


@pytest.mark.parametrize("given", ["", "best_model", "best_model/best_model.pdparams", "best_model/inference"])
def test_what_paddlex_left_is_used_unasked(paddlex_output, given):
    folder, expected = paddlex_output
    (result,) = pfv.Predictor(folder / given).predict(CAT)
    assert result["label_names"] == expected["label_names"]
    assert result["scores"] == pytest.approx(expected["scores"], abs=2e-3)


def test_a_config_that_is_given_goes_before_one_that_lies_there(paddlex_output, tmp_path):
    given = write(classification(), tmp_path / "a.yaml")
    for source in ("best_model", "best_model/inference"):
        settings = pfv.Predictor(paddlex_output[0] / source, given).preprocessing
        assert (settings.channel_order, settings.origin) == ("rgb", str(given))


def test_a_config_for_another_model_or_program_is_not_used(tmp_path, weights):
    named = {"name": "DeiT_tiny_patch16_224", **SMALL_SIZES}
    for file, content in (
        ("config.yaml", classification({"name": "ResNet50"})),
        ("config.yaml", {"learning_rate": 0.1}),
        ("inference.yml", {"Global": {"model_name": "ResNet50"}, "PreProcess": {"transform_ops": transforms()}}),
    ):
        write(content, tmp_path / file)
        assert sources.read(weights, named).spec.preprocessing == families.preprocessing_of(named["name"], (32, 32))


def test_a_layer_needs_only_the_network(tmp_path, weights):
    (tmp_path / "labels.txt").write_bytes("0 金鱼".encode("gbk"))
    after = {"name": "PersonAttribute", "class_id_map_file": "labels.txt"}
    write(
        classification(steps=transforms({"size": 32, "interpolation": "nearest"}), after=after),
        tmp_path / "config.yaml",
    )
    assert pfv.load(weights).spec.processing == (None, pfv.Postprocessing("none"), ())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"Metric": {"Eval": [{"ATTRMetric": None}]}}, pfv.Postprocessing("sigmoid")),
        ({"Arch": SMALL_DEIT | {"use_multilabel": True}}, pfv.Postprocessing("sigmoid")),
        ({"Arch": SMALL_DEIT | {"infer_add_softmax": False}}, pfv.Postprocessing("none")),
        ({"Global": {"eval_mode": "retrieval"}}, pfv.Postprocessing(normalize=True)),
        ({"Global": {"eval_mode": "retrieval", "feature_normalize": False}}, pfv.Postprocessing()),
        (
            {"Infer": {"PostProcess": {"name": "DistillationPostProcess", "func": "Topk", "topk": 3}}},
            pfv.Postprocessing("softmax", topk=3),
        ),
    ],
)
def test_other_keys_that_state_the_postprocessing(weights, changes, expected):
    assert sources.read(weights, {"Arch": SMALL_DEIT} | changes).spec.postprocessing == expected


def test_the_label_file_is_found_from_where_paddleclas_ran(tmp_path, weights):
    after = {"name": "Topk", "class_id_map_file": "dataset/labels.txt", "delimiter": "|"}
    config = write(classification(after=after), tmp_path / "ppcls/configs/mine.yaml")
    with pytest.warns(Notice, match="names the label file dataset/labels.txt, which is not here"):
        assert sources.read(weights, config).spec.labels == ()
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/labels.txt").write_text("".join(f"{index}|{name}\n" for index, name in enumerate(NAMES)))
    assert sources.read(weights, config).spec.labels == NAMES
    after["class_id_map_file"] = "ppcls/utils/imagenet1k_label_list.txt"
    with pytest.warns(Notice, match="are not used. There are 1000 labels, but the model has 10 classes"):
        assert sources.read(weights, classification(after=after)).spec.labels == ()


def test_a_pickled_predictor_finds_its_config_from_another_folder(tmp_path, monkeypatch, weights):
    monkeypatch.chdir(tmp_path)
    write(classification(after={"name": "MultiLabelThreshOutput"}), tmp_path / "a.yaml")
    original = pfv.Predictor("a.pdparams", "a.yaml")
    pickled = pickle.dumps(original)
    monkeypatch.chdir("/")
    assert pickle.loads(pickled).predict(PHOTOS) == original.predict(PHOTOS)
