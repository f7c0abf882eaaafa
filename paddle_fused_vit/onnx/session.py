"""Runs an ONNX file on the provider that was asked for, or says why not."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from ..choices import check_choice
from ..model.arrays import Array
from ..notice import notify
from . import options, providers
from .providers import ProviderError, listed_providers

_AUTO = ("cuda", "directml", "cpu")  # TensorRT and OpenVINO compile for long at each start

# One thread at a time may run a DirectML session, and users report clashes between sessions too.
_directml_lock = threading.Lock()
_sessions: weakref.WeakSet["Session"] = weakref.WeakSet()


def _keep_sessions_forever() -> None:
    """A session runs in a forked child, but its destructor there waits for threads that the child lacks."""
    for session in _sessions:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session.native))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_sessions_forever)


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
        check_choice("provider", provider, options.PROVIDERS)
        self._path, self._threads, self._pinned_batch, self._configure = Path(path), threads, pinned_batch, configure
        if not self._path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        providers.runtime("cpu" if provider == "auto" else provider)
        if conflict := providers.wheel_conflict():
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
        runtime, provider = providers.runtime(), providers.PROVIDERS[key]
        if key not in listed_providers():
            raise ProviderError(f"This ONNX Runtime has no {key} provider. {providers.install_advice(key)}")
        settings = runtime.SessionOptions()
        settings.intra_op_num_threads = self._threads or 0
        settings.log_severity_level = 3
        self._lock: AbstractContextManager[Any] = nullcontext()
        if key == "directml":
            settings.enable_mem_pattern = False
            settings.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
            settings.add_free_dimension_override_by_name("batch", self._pinned_batch)
            self._lock = _directml_lock
        if self._configure:
            self._configure(settings)
        try:
            chain = providers.prepare(key, self._path, self._threads)
            with self._lock:
                self.native = runtime.InferenceSession(str(self._path), settings, chain, enable_fallback=0)
        except ProviderError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            if key == "cpu":
                raise ValueError(f"ONNX Runtime can't load {self._path}: {error}") from error
            raise ProviderError(f"The {key} provider did not start: {error}") from error
        _sessions.add(self)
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
