"""ONNX Runtime's providers: which wheel has each, and the options that make it compute in a file's own precision."""

import contextlib
import json
import os
import sys
from dataclasses import dataclass
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from .metadata import KEY


class ProviderError(RuntimeError):
    pass


@dataclass(frozen=True)
class Provider:
    name: str
    wheel: str


PROVIDERS = {
    "cpu": Provider("CPUExecutionProvider", "onnxruntime"),
    "cuda": Provider("CUDAExecutionProvider", "onnxruntime-gpu"),
    "tensorrt": Provider("TensorrtExecutionProvider", "onnxruntime-gpu"),
    "directml": Provider("DmlExecutionProvider", "onnxruntime-directml"),
    "openvino": Provider("OpenVINOExecutionProvider", "onnxruntime-openvino"),
}
_WHEELS = list(dict.fromkeys(provider.wheel for provider in PROVIDERS.values()))


def installed_wheels() -> list[str]:
    return [wheel for wheel in _WHEELS if any(metadata.distributions(name=wheel))]


def wheel_conflict() -> str | None:
    if len(wheels := installed_wheels()) < 2:
        return None
    return (
        f"{' and '.join(wheels)} are both installed, and overwrite each other's files. "
        f"Run pip uninstall -y {' '.join(wheels)}, then install only one."
    )


def install_advice(provider: str) -> str:
    wheel = PROVIDERS[provider].wheel
    rivals = " ".join(installed_wheels())
    return wheel_conflict() or f"Run: {f'pip uninstall -y {rivals} && ' if rivals else ''}pip install {wheel}"


def runtime(provider: str = "cpu") -> Any:
    # Otherwise importing it starts a thread that reports usage, and for which a forked child waits forever at exit.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        return import_module("onnxruntime")
    except ImportError as error:
        raise ProviderError(f"Running an ONNX file needs ONNX Runtime. {install_advice(provider)}") from error


def listed_providers() -> list[str]:
    """Those that the installed wheel has. One can be listed and still fail to start."""
    available = runtime().get_available_providers()
    return [key for key, provider in PROVIDERS.items() if provider.name in available]


def _our_fields(path: Path) -> tuple[dict[str, Any], bool]:
    """The file's metadata if it is ours, and whether it has operators of ONNX Runtime's own."""
    import onnx  # only for providers that start slowly anyway

    model = onnx.load(path, format="protobuf", load_external_data=False)
    ours = next((entry.value for entry in model.metadata_props if entry.key == KEY), "{}")
    return json.loads(ours), any(entry.domain == "com.microsoft" for entry in model.opset_import)


def _openvino_options(path: Path, threads: int | None) -> dict[str, str]:
    options = {"device_type": "CPU", "precision": "FP32"} | ({"num_of_threads": str(threads)} if threads else {})
    fields, has_own_operators = _our_fields(path)
    if fields and has_own_operators:
        raise ProviderError(f"The openvino provider can't read the operators in {path}. Export it as target standard.")
    if fields.get("precision") == "int8":  # that pass spoils older files; see StandardGraph.first_tokens
        options["load_config"] = json.dumps({"CPU": {"LP_TRANSFORMS_MODE": "NO"}})
    return options


def _tensorrt_options(path: Path) -> dict[str, str]:
    """With these off the network is strongly typed. trt_fp16_enable would round an fp16 file's norms and stream too."""
    if _our_fields(path)[0].get("precision") == "int8":
        raise ProviderError(f"TensorRT has no MatMulInteger, which {path} needs. Export it in fp16.")
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")  # the provider has no option for TF32
    return {"trt_fp16_enable": "False", "trt_int8_enable": "False"}


def prepare(key: str, path: Path, threads: int | None) -> list[tuple[str, dict[str, str]]]:
    """Makes the provider ready, and returns the `providers` of a session on it."""
    name = PROVIDERS[key].name
    if key == "tensorrt":
        return [(name, _tensorrt_options(path)), *prepare("cuda", path, threads)]
    if key == "cuda":
        if hasattr(runtime(), "preload_dlls"):  # finds CUDA and cuDNN in pip's nvidia packages
            with contextlib.redirect_stdout(sys.stderr):  # results may be on their way to stdout
                runtime().preload_dlls()
        return [(name, {"use_tf32": "0"})]
    if key == "directml":  # no device_id: adapter 0 is often the slower GPU of a laptop
        return [(name, {"performance_preference": "high_performance"})]
    return [(name, _openvino_options(path, threads) if key == "openvino" else {})]
