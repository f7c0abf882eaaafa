"""Runs an ONNX file on the provider that was asked for, or says why not."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import numpy as np

from ..notice import notify
from ..spec import Array
from . import options


@dataclass(frozen=True)
class _Provider:
    name: str
    wheel: str
    options: dict[str, str] = field(default_factory=dict)


# Each computes in the file's own precision. DirectML gets no device_id: adapter 0 is often the
# slower GPU of a laptop, and without one the fastest is picked.
_PROVIDERS = {
    "cpu": _Provider("CPUExecutionProvider", "onnxruntime"),
    "cuda": _Provider("CUDAExecutionProvider", "onnxruntime-gpu", {"use_tf32": "0"}),
    "tensorrt": _Provider("TensorrtExecutionProvider", "onnxruntime-gpu"),
    "directml": _Provider(
        "DmlExecutionProvider", "onnxruntime-directml", {"performance_preference": "high_performance"}
    ),
    "openvino": _Provider(
        "OpenVINOExecutionProvider", "onnxruntime-openvino", {"device_type": "CPU", "precision": "FP32"}
    ),
}
_AUTO = ("cuda", "directml", "cpu")  # TensorRT and OpenVINO compile for long at each start
_WHEELS = list(dict.fromkeys(provider.wheel for provider in _PROVIDERS.values()))

# One thread at a time may run a DirectML session, and users report clashes between sessions too.
_directml_lock = threading.Lock()


class ProviderError(RuntimeError):
    pass


def installed_wheels() -> list[str]:
    return [wheel for wheel in _WHEELS if any(metadata.distributions(name=wheel))]


def wheel_conflict() -> str | None:
    if len(wheels := installed_wheels()) < 2:
        return None
    return (
        f"{' and '.join(wheels)} are both installed, and overwrite each other's files. "
        f"Run pip uninstall -y {' '.join(wheels)}, then install only one."
    )


def _install_advice(provider: str) -> str:
    wheel = _PROVIDERS[provider].wheel
    rivals = " ".join(installed_wheels())
    return wheel_conflict() or f"Run: {f'pip uninstall -y {rivals} && ' if rivals else ''}pip install {wheel}"


def _runtime(provider: str = "cpu") -> Any:
    try:
        return import_module("onnxruntime")
    except ImportError as error:
        raise ProviderError(f"Running an ONNX file needs ONNX Runtime. {_install_advice(provider)}") from error


def listed_providers() -> list[str]:
    """Those that the installed wheel has. One can be listed and still fail to start."""
    available = _runtime().get_available_providers()
    return [key for key, provider in _PROVIDERS.items() if provider.name in available]


class Session:
    """`provider` is what it really runs on. `pinned_batch` is the batch that DirectML compiles for."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        provider: str = "auto",
        threads: int | None = None,
        pinned_batch: int = 1,
        configure: Callable[[Any], None] | None = None,
    ) -> None:
        options.check_choice("provider", provider, options.PROVIDERS)
        self._path, self._threads, self._pinned_batch, self._configure = Path(path), threads, pinned_batch, configure
        if not self._path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        _runtime("cpu" if provider == "auto" else provider)
        if conflict := wheel_conflict():
            notify(conflict)
        *hopefuls, last = [key for key in _AUTO if key in listed_providers()] if provider == "auto" else [provider]
        for hopeful in hopefuls:
            try:
                self._open(hopeful)
                return
            except ProviderError as error:
                notify(f"{error} Falling back.")
        self._open(last)

    def _open(self, key: str) -> None:
        runtime, provider = _runtime(), _PROVIDERS[key]
        if key not in listed_providers():
            raise ProviderError(f"This ONNX Runtime has no {key} provider. {_install_advice(key)}")
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = self._threads or 0
        settings.log_severity_level = 3
        self._lock: AbstractContextManager[Any] = nullcontext()
        if key == "directml":
            settings.enable_mem_pattern = False
            settings.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
            settings.add_free_dimension_override_by_name("batch", self._pinned_batch)
            self._lock = _directml_lock
        if key in ("cuda", "tensorrt") and hasattr(runtime, "preload_dlls"):
            runtime.preload_dlls()  # finds CUDA and cuDNN in pip's nvidia packages
        if self._configure:
            self._configure(settings)
        chain = [provider, _PROVIDERS["cuda"]] if key == "tensorrt" else [provider]
        try:
            with self._lock:
                self.native = runtime.InferenceSession(
                    str(self._path), settings, [(link.name, link.options) for link in chain], enable_fallback=0
                )
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            if key == "cpu":
                raise ValueError(f"ONNX Runtime can't load {self._path}: {error}") from error
            raise ProviderError(f"The {key} provider did not start: {error}") from error
        self.native.disable_fallback()
        if self.native.get_providers()[0] != provider.name:
            raise ProviderError(
                f"The {key} provider did not start, and ONNX Runtime chose {self.native.get_providers()[0]}. "
                f"Its driver or libraries are missing, or are not the versions that {provider.wheel} needs."
            )
        self.provider = key
        batch = next((entry.shape[0] for entry in self.native.get_inputs() if entry.shape), None)
        pinned = self._pinned_batch if key == "directml" and batch == "batch" else None
        self.fixed_batch: int | None = batch if isinstance(batch, int) else pinned
        self.outputs: list[str] = [entry.name for entry in self.native.get_outputs()]

    def run(self, feeds: Mapping[str, Array], outputs: list[str] | None = None) -> dict[str, Array]:
        with self._lock:
            return dict(zip(outputs or self.outputs, self.native.run(outputs, feeds), strict=True))

    def run_batch(self, feeds: Mapping[str, Array], outputs: list[str] | None = None) -> dict[str, Array]:
        """For any number of images. Where the batch is fixed they are padded, and the results trimmed."""
        if not (size := self.fixed_batch):
            return self.run(feeds, outputs)
        count = len(next(iter(feeds.values())))
        parts = [
            self.run(
                {name: array.take(range(start, start + size), 0, mode="wrap") for name, array in feeds.items()}, outputs
            )
            for start in range(0, count, size)
        ]
        return {name: np.concatenate([part[name] for part in parts])[:count] for name in parts[0]}
