import csv
import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import python
from paddleclas_runs import classification, write
from samples import CAT, PHOTOS, SMALL_SIZES, TIMM_TINY, small

import paddle_fused_vit as pfv
from paddle_fused_vit.bench import measure
from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.bench.engines import fused
from paddle_fused_vit.cli import main
from paddle_fused_vit.native import core

ARCH = json.dumps({"name": "DeiT_tiny_patch16_224", **SMALL_SIZES})


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("model.pdparams").write_bytes(pickle.dumps(small().weights))
    Path("pictures").mkdir()
    for name, path in zip(("=cat [red].JPG", "咖啡.png", "z\x1b.png"), PHOTOS, strict=False):
        shutil.copy(path, Path("pictures", name))

    def command(*arguments, status=0):
        if arguments[1:2] == ("model",):
            arguments += ("--arch", ARCH)
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()

    return command


def test_predict_table_and_jsonl(command):
    Path("pictures/m.jpg").write_text("broken")
    out, err = command("predict", "model", "pictures", "--topk", 2, status=1)
    assert out.splitlines()[::3] == ["pictures/=cat [red].JPG", "pictures/z\\x1b.png", "pictures/咖啡.png"]
    assert "Can't read pictures/m.jpg" in err and "1 of 4 could not be read" in err
    command("predict", "model", "pictures", "-o", "out.jsonl", status=1)
    records = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert records == pfv.Predictor("model", json.loads(ARCH)).predict("pictures", on_error=id)


def test_csv_cells_stay_text(command):
    Path("labels.txt").write_text("".join(f"=SUM({index})\n" for index in range(10)))
    shutil.copy(CAT, "@cat.png")
    command("predict", "model", "@cat.png", "--labels", "labels.txt", "-o", "out.csv", "--topk", 1)
    (row,) = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert (row["filename"], row["label_1"]) == ("'@cat.png", f"'=SUM({row['class_id_1']})")


def test_each_command_says_which_preprocessing_it_uses(command):
    after = {"name": "MultiLabelThreshOutput", "threshold": 0.6}
    write(classification(after=after, use_multilabel=True), Path("mine.yaml"))
    line = (
        "Preprocessing: short side to 40 (Pillow bicubic), centre crop 32x32, RGB, mean 0.485 0.456 0.406, "
        "std 0.229 0.224 0.225; from {}. Scores: sigmoid, from 0.6 up."
    )
    for name, *rest in (["predict", "pictures"], ["embed", "pictures"], ["export", "-o", "a.onnx"]):
        assert (
            line.format("mine.yaml") in command(name, "model.pdparams", *rest, "--arch", "mine.yaml").err.splitlines()
        )
    assert line.format("a.onnx") in command("predict", "a.onnx", "pictures", "-o", "out.csv").err.splitlines()
    counts = [len(result["scores"]) for result in pfv.Predictor("a.onnx").predict("pictures")]
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert [sum(bool(row[f"score_{rank}"]) for rank in range(1, 11)) for row in rows] == counts
    err = command("predict", "model", "pictures", "--resize", 48).err
    assert "from PaddleClas's stock config for DeiT_tiny_patch16_224, with resize from the arguments." in err


def test_export_takes_labels_and_preprocessing(command):
    Path("labels.txt").write_text("\n".join("abcdefghij"))
    stated = ["--labels", "labels.txt", "--resize", "40x48", "--backend", "cv2", "--postprocessing", "none"]
    command("export", "model", "-o", "a.onnx", *stated)
    before, after, labels = pfv.Predictor("a.onnx").processing
    assert (before.resize, before.antialias, after.activation, labels) == ((40, 48), False, "none", tuple("abcdefghij"))


def test_embed_formats_agree(command):
    for suffix in ("npz", "jsonl", "csv"):
        command("embed", "model", "pictures", "--normalize", "-o", f"out.{suffix}")
    stored = np.load("out.npz")
    np.testing.assert_array_equal(
        stored["vectors"], pfv.Predictor("model", json.loads(ARCH)).embed(stored["filenames"], True)
    )
    np.testing.assert_array_equal(
        np.float32([json.loads(line)["vector"] for line in Path("out.jsonl").read_text().splitlines()]),
        stored["vectors"],
    )
    np.testing.assert_array_equal(
        np.loadtxt("out.csv", np.float32, delimiter=",", skiprows=1, usecols=range(1, 49)), stored["vectors"]
    )


@pytest.mark.parametrize("suffix", ["npz", "jsonl"])
def test_ctrl_c_keeps_what_is_done(command, monkeypatch, suffix):
    calls, features = [], pfv.Predictor._vectors

    def interrupted(*arguments, **options):
        if len(calls) == 2:
            raise KeyboardInterrupt
        return calls.append(1) or features(*arguments, **options)

    monkeypatch.setattr(pfv.Predictor, "_vectors", interrupted)
    command("embed", "model", "pictures", "--batch-size", 1, "-o", f"out.{suffix}", status=130)
    assert len(np.load("out.npz")["vectors"] if suffix == "npz" else Path("out.jsonl").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predict", "model", "nothing"], "There is no file or folder nothing"),
        (["predict", "model", "pictures", "--labels", "old.csv"], "There are 1 labels, but the model has 10 classes"),
        (["predict", "model", "pictures", "--labels", "old.csv", "-o", "old.csv"], "is one of the inputs"),
        (["predict", "gone.pdparams", "pictures", "-o", "old.csv"], "There is no file gone.pdparams"),
        (["embed", "model", "pictures", "-o", "a.txt"], "must end in .npz or .jsonl or .csv"),
        (["predict", "model", "pictures", "-o", "model.pdparams", "--format", "csv"], "so it is not replaced"),
        (["predict", "model", "pictures", "--mean", 123, 116, 103], "Divide them by 255"),
        (["predict", "model.pdparams", "pictures"], "does not say which model it is"),
        (["predict", "model.pdparams", "pictures", "--arch", "gone.yaml"], "There is no config gone.yaml"),
        (["export", "model", "-o", "old.csv"], "ends in .onnx"),
        (["inspect", "model.pdparams"], "is no ONNX file"),
        (["bench", "--model", "ResNet50"], "no plain ViT of PaddleClas"),
    ],
)
def test_a_users_error_is_one_line_and_loses_nothing(command, arguments, message):
    Path("old.csv").write_text("kept")
    (line,) = command(*arguments, status=1).err.splitlines()
    assert line.startswith("error: ") and message in line
    assert Path("old.csv").read_text() == "kept"


def test_export_inspect_and_compare(command):
    script = Path(__file__).parents[2] / "export/export_onnx.py"
    result = subprocess.run(
        [sys.executable, script, "model", "--arch", ARCH, "-o", "a.onnx"], capture_output=True, text=True, check=True
    )
    assert "Relative error on ONNX Runtime: logits" in result.stderr
    out = command("inspect", "a.onnx", "--profile").out
    assert "input  images: float32 [batch, 3, 32, 32]" in out
    assert "output logits: float32 [batch, 10]" in out
    rows = {line.split()[0]: line.split()[1:] for line in out.splitlines() if line.strip()}
    assert rows["Erf"] == ["2"] and rows["LayerNormalization"][0] == "5" and float(rows["Gemm"][2]) > 0
    # GELU's input, its erf and one step between, beside the stream: 1,000 x 17 x (3 x 192 + 48) floats.
    assert "peak live tensors: 42.4 MB" in command("inspect", "a.onnx", "--batch", 1000).out
    assert any(line.split()[::3] == ["cpu", "0.0e+00"] for line in command("compare", "a.onnx").out.splitlines())


def test_doctor(command, monkeypatch):
    assert "ok      Paddle ops:   built and tested" in command("doctor").out
    monkeypatch.setattr("paddle_fused_vit.onnx.providers.installed_wheels", lambda: ["onnxruntime", "onnxruntime-gpu"])
    assert "PROBLEM ONNX Runtime: onnxruntime and onnxruntime-gpu are both installed" in command("doctor", status=1).out


def test_help_imports_nothing_heavy():
    code = "import sys; from paddle_fused_vit.cli import make_parser; make_parser().format_help()\n"
    code += "print({'paddle', 'onnx', 'PIL', 'rich'} & set(sys.modules))"
    assert python(code).stdout == "set()\n"


def test_bench_on_pictures(command):
    Path("pictures/list.txt").write_text("=cat [red].JPG 0\n咖啡.png 967\nz\x1b.png 1\n", "utf-8")
    options = [
        "--weights",
        TIMM_TINY,
        "--images",
        "pictures/list.txt",
        "--batch",
        2,
        "--precision",
        "int8",
        "--rounds",
        1,
        "--profile",
        "--json",
    ]
    (case,) = json.loads(command("bench", *options).out)["cases"]
    stock, fp32, int8 = case["results"]
    assert (stock["engine"], stock["speedup"], fp32["error"]) == ("PaddleClas", 1, 0)
    assert int8["precision"] == core.choose("int8")[0]  # weight-only without VNNI
    assert 0.005 < int8["error"] < 0.06 and int8["top1_agreement"] > 0.6
    assert (fp32["top1"], int8["top5"]) == (0.3333, 0.3333)
    assert sum(stage["share"] for stage in case["profile"]["int8"]) == pytest.approx(1)


def test_bench_refuses_to_time_a_wrong_answer():
    case = Case("DeiT_tiny_patch16_224")
    spec, weights = case.vit()
    with pytest.raises(RuntimeError, match="fused fp32 gives a wrong answer"):
        measure.measure(
            case, pfv.model.spec.ViT(spec, weights | {"norm.bias": weights["norm.bias"] + 0.01}), [fused("fp32")], 1, id
        )
