"""One engine in a process of its own, which is stopped between its turns so that no idle thread spins."""

import gc
import multiprocessing
import os
import re
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from ..model.arrays import Array
from ..model.spec import ViT
from ..runtime import release_free_memory
from .case import Case
from .engines import Engine
from .unavailable import UnavailableError


class _Served:
    """Lives in the engine's process."""

    def __init__(self, case: Case, engine: Engine) -> None:
        vit = case.vit()
        self.case, self.engine, self.bare = case, engine, ViT(vit.spec, {})
        self.images, self.running = case.inputs(vit), engine.start(case, vit)

    def first_result(self) -> tuple[Array, str, str]:
        result = np.array(self.running.run(self.images), np.float32)
        # Memory is counted from here: what loading left behind is not the engine's need.
        gc.collect()
        release_free_memory()
        Path("/proc/self/clear_refs").write_text("5")
        return result, self.running.precision, self.running.kernel

    def time(self, seconds: float) -> list[float]:
        """Runs that start in the first quarter of the turn only warm up: threads must settle on their cores."""
        marks = [time.perf_counter()]
        while len(marks) < 2 or marks[-1] - marks[0] < seconds:
            self.running.run(self.images)
            marks.append(time.perf_counter())
        warm = [mark for mark in marks if mark - marks[0] >= seconds / 4]
        return np.diff(warm if len(warm) > 1 else marks).tolist()

    def ceiling(self) -> float:
        from ..native import core

        assert self.engine.precision is not None
        return core.measure_ceiling(self.engine.precision)

    def peak_bytes(self) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    def on_pictures(self, paths: list[str]) -> Array:
        batch = np.resize(np.stack([self.case.picture(self.bare, path) for path in paths]), self.images.shape)
        return np.array(self.running.run(batch), np.float32)[: len(paths)]


def _serve(pipe: Connection, case: Case, engine: Engine, log: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with open(log, "w") as file:  # engines are talkative
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if case.isa:
        os.environ["FUSED_VIT_ISA"] = case.isa
    served = None
    while True:
        method, arguments = pipe.recv()
        try:
            served = served or _Served(case, engine)
            pipe.send(getattr(served, method)(*arguments))
        except UnavailableError as error:
            pipe.send(error)
        except Exception as error:
            pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


class Worker:
    def __init__(self, case: Case, engine: Engine, log: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._log = log
        self._process = context.Process(target=_serve, args=(theirs, case, engine, str(log)))
        self._process.start()
        theirs.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """Any method of _Served."""

        def call(*arguments: Any) -> Any:
            assert self._process.pid is not None
            try:
                os.kill(self._process.pid, signal.SIGCONT)
                self._pipe.send((method, arguments))
                reply = self._pipe.recv()
            except (EOFError, OSError) as error:
                said = self._log.read_text(errors="replace")[-500:] if self._log.exists() else ""
                self._process.join(1)
                raise RuntimeError(f"An engine's process ended with status {self._process.exitcode}. {said}") from error
            os.kill(self._process.pid, signal.SIGSTOP)
            if isinstance(reply, Exception):
                raise reply
            return reply

        return call

    def close(self) -> None:
        self._process.kill()
        self._process.join()
