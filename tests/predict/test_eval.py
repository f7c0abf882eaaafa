import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from paddleclas_runs import classification, write
from PIL import Image
from samples import small
from sklearn.metrics import average_precision_score, top_k_accuracy_score

import paddle_fused_vit as pfv
from paddle_fused_vit.cli import evaluate, main
from paddle_fused_vit.model import reference
from paddle_fused_vit.predict.images import prepare

PATHS = [f"some pictures/猫, no. {index} 7.png" for index in range(24)]
CLASSES = np.random.default_rng(1).integers(0, 10, len(PATHS))
LINES = [f"{path} {label}" for path, label in zip(PATHS, CLASSES, strict=True)]


@pytest.fixture
def logits(tmp_path, monkeypatch):
    """Lays out a model, its config and pictures under data/, and gives the reference's logits."""
    monkeypatch.chdir(tmp_path)
    vit, generator = small(), np.random.default_rng(0)
    write(classification(), Path("config.yaml"))
    Path("data/some pictures").mkdir(parents=True)
    for path in PATHS:
        Image.fromarray(generator.integers(0, 256, (3, 4, 3), np.uint8)).resize((60, 45)).save(Path("data", path))
    Path("data/list.txt").write_text("\n".join(LINES), "utf-8")
    settings = replace(vit.spec.preprocessing, resize=40)
    logits = reference.forward(*vit, np.stack([prepare(f"data/{path}", settings) for path in PATHS]))
    # Centred, so that the pictures decide the class and not the random bias.
    Path("model.pdparams").write_bytes(
        pickle.dumps(vit.weights | {"head.bias": vit.weights["head.bias"] - logits.mean(0)})
    )
    return logits - logits.mean(0)


@pytest.fixture
def run(logits, capsys):
    def run(*arguments, source="model", status=0):
        assert main(["eval", source, *arguments]) == status
        return capsys.readouterr()

    return run


def accuracy(record):
    return [record["top1"], record["top5"]]


def expected_accuracy(logits):
    return pytest.approx([top_k_accuracy_score(CLASSES, logits, k=k, labels=range(10)) for k in (1, 5)])


def test_each_precision(run, logits):
    run("data/list.txt", "--precision", "fp32", "--json", "out.json")  # a report may be replaced
    out, err = run("data/list.txt", "--precision", "weight_only_int4", "bf16x3", "--json", "out.json")
    fp32, int4, bf16x3 = json.loads(Path("out.json").read_text())["results"]
    assert accuracy(fp32) == accuracy(bf16x3) == expected_accuracy(logits)
    answers = pfv.Predictor("model", precision="weight_only_int4").predict([f"data/{path}" for path in PATHS])
    agreement = np.mean([result["class_ids"][0] for result in answers] == logits.argmax(1))
    assert (fp32["agreement"], int4["agreement"]) == (1, agreement) and agreement < 1
    (row,) = (line.split() for line in out.splitlines() if line.strip().startswith("weight_only_int4"))
    assert row[-4:] == [*(f"{int4[key]:.2%}" for key in ("top1", "top5", "agreement")), f"{int4['images_per_s']:.1f}"]
    assert "On 24 pictures." in out and "from " in err and "config.yaml" in err


@pytest.mark.parametrize(
    ("text", "root"),
    [
        ("\ufeff" + "\r\n".join(LINES) + "\r\n\r\n", "data"),
        ("\n".join(f"{path}\t{label} " for path, label in zip(PATHS, CLASSES, strict=True)), "data"),
        ("\n".join(f'"{path}",{label},' for path, label in zip(PATHS, CLASSES, strict=True)), "data"),
        ("\n".join(f"data\\{line}".replace("/", "\\") for line in LINES), None),
    ],
    ids=range(4),
)
def test_lists_as_people_save_them(run, logits, text, root):
    Path("val.txt").write_bytes(text.encode())
    out = run("val.txt", *["--root", root] * bool(root), "--precision", "fp32", "--json").out
    assert accuracy(json.loads(out)["results"][0]) == expected_accuracy(logits)


@pytest.mark.parametrize("names", [[str(index) for index in range(10)], list("jihgfedcba")])
def test_a_folder_for_each_class(run, logits, names):
    for path, label in zip(PATHS, CLASSES, strict=True):
        Path("classes", names[label]).mkdir(parents=True, exist_ok=True)
        shutil.copy(Path("data", path), Path("classes", names[label]))
    Path("labels.txt").write_text("".join(f"{name}, another name\n" for name in "jihgfedcba"))
    out = run("classes", "--labels", "labels.txt", "--precision", "fp32", "--json").out
    assert accuracy(json.loads(out)["results"][0]) == expected_accuracy(logits)
    if names[0] == "j":  # their alphabetical order would be a guess
        assert "is named for none of the model's labels" in run("classes", status=1).err


def test_a_multi_label_model(run, logits):
    write(classification(after={"name": "MultiLabelThreshOutput"}, use_multilabel=True), Path("config.yaml"))
    truth = np.random.default_rng(2).integers(0, 2, logits.shape)
    lines = (f"{path}\t{','.join(map(str, row))}" for path, row in zip(PATHS, truth, strict=True))
    Path("data/many.txt").write_text("\n".join(lines), "utf-8")
    (record,) = json.loads(run("data/many.txt", "--precision", "fp32", "--json").out)["results"]
    assert record["mAP"] == pytest.approx(average_precision_score(truth, logits)) and "top1" not in record


def test_an_onnx_file(run, logits):
    pfv.export_onnx("model", "a.onnx")
    (record,) = json.loads(run("data/list.txt", "--json", source="a.onnx").out)["results"]
    assert accuracy(record) == expected_accuracy(logits) and "agreement" not in record


def test_an_unreadable_picture_is_named_and_left_out(run, logits):
    Path("data/broken.jpg").write_text("broken")
    Path("data/list.txt").write_text("\n".join(["broken.jpg 1", *LINES]), "utf-8")
    out, err = run("data/list.txt", "--json", status=1)
    document = json.loads(out)
    assert (document["pictures"], document["unreadable"], err.count("Can't read data/broken.jpg")) == (24, 1, 1)
    assert accuracy(document["results"][0]) == expected_accuracy(logits)


def test_ctrl_c_keeps_the_precisions_that_are_done(run, monkeypatch):
    def interrupted(predictor, judge, paths, title, whole=evaluate._run):
        if title == "int8":
            raise KeyboardInterrupt
        return whole(predictor, judge, paths, title)

    monkeypatch.setattr(evaluate, "_run", interrupted)
    results = json.loads(run("data/list.txt", "--json", status=130).out)["results"]
    assert [record["precision"] for record in results] == ["fp32", "bf16"]


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        (PATHS[0], [], "Line 2 of data/list.txt must be a picture's path and its class's index"),
        (f"{PATHS[0]} -1", [], "Line 2 of data/list.txt must be a picture's path and its class's index"),
        (f"{PATHS[0]} 10", [], "Line 2 of data/list.txt has class 10, but the model has 10 classes, from 0"),
        (f"{PATHS[0]} 0,1", [], "Line 2 of data/list.txt must have one class for this model"),
        ("gone.png 1", [], "Line 2 of data/list.txt names data/gone.png, which is not there"),
        ("", ["--root", "elsewhere"], "Is the root folder elsewhere?"),
        ("", ["--json", "data/list.txt"], "is one of the inputs"),
        ("", ["--json", "config.json"], "so it is not replaced"),
    ],
    ids=range(8),
)
def test_a_bad_list_is_one_line_of_error(run, line, options, message):
    Path("data/list.txt").write_text(f"{LINES[0]}\n{line}\n", "utf-8")
    Path("config.json").write_text('{"model_type": "vit"}')
    (error,) = run("data/list.txt", *options, status=1).err.splitlines()
    assert message in error
