"""Providers that can't run here, against a fake that behaves as ONNX Runtime documents them."""

import json
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import python
from samples import FIXTURES, PHOTOS, damaged, noise, small

import paddle_fused_vit as pfv
from paddle_fused_vit.model import reference
from paddle_fused_vit.model.processing import Processing
from paddle_fused_vit.notice import Notice
from paddle_fused_vit.onnx import analysis, providers
from paddle_fused_vit.onnx.metadata import KEY, Metadata
from paddle_fused_vit.onnx.providers import ProviderError
from paddle_fused_vit.onnx.session import Session

CPU, CUDA, DML = "CPUExecutionProvider", "CUDAExecutionProvider", "DmlExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return pfv.export_onnx(small(), tmp_path_factory.mktemp("onnx") / "a.onnx")


@pytest.fixture
def wheel(monkeypatch):
    """Lists a provider that works, that raises on start, or that ONNX Runtime silently swaps for the CPU."""
    real, opened = onnxruntime.InferenceSession, []

    def install(name, behaviour="works"):
        class Fake(real):
            def __init__(self, path, settings, providers, enable_fallback):
                assert not enable_fallback
                (self.provider, self.options), self.settings, self.busy = providers[0], settings, threading.Lock()
                if self.provider == name and behaviour == "raises":
                    raise RuntimeError("no adapter")
                super().__init__(path, settings, [CPU])
                opened.append(self)

            def get_providers(self):
                return [CPU] if behaviour == "swaps" else [self.provider, CPU]

            def run(self, *arguments):
                assert self.busy.acquire(blocking=False), "two threads are in one session"
                time.sleep(0.002)
                self.busy.release()
                return super().run(*arguments)

        monkeypatch.setattr(onnxruntime, "InferenceSession", Fake)
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [name, CPU])
        monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudnn.so"))
        return opened

    return install


def test_a_provider_that_is_not_installed(path):
    with pytest.raises(
        ProviderError, match="no directml provider.*pip uninstall -y onnxruntime && pip install onnxruntime-directml"
    ):
        Session(path, "directml")
    assert Session(path).provider == "cpu"


@pytest.mark.parametrize(("behaviour", "reason"), [("raises", "no adapter"), ("swaps", f"chose {CPU}")])
def test_only_auto_falls_back_and_it_says_so(path, wheel, behaviour, reason):
    wheel(CUDA, behaviour)
    with pytest.raises(ProviderError, match=f"The cuda provider did not start.*{reason}"):
        pfv.Predictor(path, provider="cuda")
    with pytest.warns(Notice, match=f"{reason}.*Falling back"):
        assert pfv.Predictor(path).runs_on == "cpu, fp32 on ONNX Runtime"
    assert [(trial.provider, trial.failure is None) for trial in analysis.compare(path, 1, 0)] == [
        ("cpu", True),
        ("cuda", False),
    ]


def test_cuda_computes_in_the_files_precision(path, wheel):
    opened = wheel(CUDA)
    assert Session(path).provider == "cuda"
    assert opened[0].options == {"use_tf32": "0"}


def test_what_the_loader_of_cuda_prints_stays_out_of_the_results(path, wheel, capsys):
    wheel(CUDA)
    capsys.readouterr()
    Session(path, "cuda")
    assert capsys.readouterr() == ("", "Failed to load libcudnn.so\n")


def test_tensorrt_computes_in_the_files_precision_or_says_that_it_cannot(path, wheel, monkeypatch, tmp_path):
    quantized, opened = pfv.export_onnx(small(), tmp_path / "a.onnx", precision="int8"), wheel(TENSORRT)
    monkeypatch.setattr(os, "environ", {})
    Session(path, "tensorrt")
    assert opened[0].options == {"trt_fp16_enable": "False", "trt_int8_enable": "False"}
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"
    with pytest.raises(ProviderError, match="no MatMulInteger.*Export it in fp16"):
        Session(quantized, "tensorrt")


def test_openvino_leaves_out_the_pass_that_spoils_older_int8_files(tmp_path):
    model = onnx.load(FIXTURES / "format1/model.onnx")
    for precision, spoiled in (("fp32", False), ("int8", True)):
        onnx.helper.set_model_props(model, {KEY: json.dumps({"format": 1, "precision": precision})})
        onnx.save(model, tmp_path / "a.onnx")
        ((_, options),) = providers.prepare("openvino", tmp_path / "a.onnx", None)
        assert ("LP_TRANSFORMS_MODE" in options.get("load_config", "")) == spoiled


def test_a_forked_child_uses_a_predictor_and_exits(path):
    code = """
import os, signal, sys, paddle_fused_vit as pfv
predictor = pfv.Predictor(sys.argv[1], threads=2)
expected = predictor.predict(sys.argv[2])
if not (child := os.fork()):
    signal.alarm(60)
    sys.exit(predictor.predict(sys.argv[2]) != expected)
print(os.waitpid(child, 0)[1])
"""
    without_ours = "import os; os.environ.pop('ORT_DISABLE_TELEMETRY', None)"
    assert python(without_ours + code, path, PHOTOS[0]).stdout == "0\n"


def test_directml(path, wheel):
    opened = wheel(DML)
    running = Session(path, "directml", pinned_batch=4)
    (fake,) = opened
    assert not fake.settings.enable_mem_pattern
    assert fake.settings.execution_mode == onnxruntime.ExecutionMode.ORT_SEQUENTIAL
    assert "device_id" not in fake.options
    assert fake.get_inputs()[0].shape[0] == 4
    with ThreadPoolExecutor(4) as pool:
        for batch, result in enumerate(
            pool.map(lambda batch: running.run_batch({"images": noise(batch)}), range(1, 10)), 1
        ):
            np.testing.assert_allclose(result["logits"], reference.forward(*small(), noise(batch)), atol=1e-4)


def test_rival_wheels_are_named(path, monkeypatch):
    monkeypatch.setattr(providers, "installed_wheels", lambda: ["onnxruntime", "onnxruntime-gpu"])
    cure = "pip uninstall -y onnxruntime onnxruntime-gpu, then install only one"
    with pytest.warns(Notice, match=cure), pytest.raises(ProviderError, match=cure):
        Session(path, "cuda")


def test_a_file_exported_in_format_1():
    stored = np.load(FIXTURES / "format1/expected.npz")
    np.testing.assert_allclose(
        Session(FIXTURES / "format1/model.onnx").run({"images": stored["images"]})["logits"], stored["auto"], atol=1e-4
    )
    predictor = pfv.Predictor(FIXTURES / "format1/model.onnx")
    assert predictor.preprocessing == pfv.Preprocessing(
        32, (32, 32), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "bicubic"
    )
    assert predictor.scoring == pfv.Postprocessing("softmax")
    assert predictor.predict(PHOTOS[0], 1)[0]["label_names"] == [str(stored["cat"])]


def test_damage_to_the_metadata_gives_a_clear_error(fuzz_rounds):
    after, chance = pfv.Postprocessing("sigmoid", 0.5, 2), random.Random(0)
    whole = Metadata("classifier", "fp32", Processing(small().spec.preprocessing, after, ("a", "b"))).to_properties()[
        KEY
    ]
    for _ in range(fuzz_rounds):
        fields = json.loads(whole)
        table = chance.choice([fields, fields["preprocessing"], fields["postprocessing"]])
        table[chance.choice(list(table))] = chance.choice(
            [None, -1, 1e999, 10**400, "x", [], [[1]], {}, [1, 2, 3], [0.5], True]
        )
        for text in (damaged(whole.encode(), chance).decode("latin-1"), json.dumps(fields)):
            try:
                settings = Metadata.from_properties({KEY: text}, "a.onnx").processing.preprocessing
                assert settings is None or min(settings.crop) > 0
            except ValueError as error:
                assert "a.onnx" in str(error)
    with pytest.raises(ValueError, match="is in format 3, but"):
        Metadata.from_properties({KEY: '{"format": 3}'}, "a.onnx")
