"""Checks each engine's answers, then times them in turns."""

import statistics
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..model import reference
from ..model.arrays import Array, relative_error
from ..model.processing import to_scores
from ..model.spec import ViT
from ..predict.dataset import true_classes
from ..predict.evaluation import Judge
from .case import Case
from .engines import STOCK, Engine
from .unavailable import UnavailableError
from .worker import Worker

# Relative L2, for any weights and input: over this an answer is wrong, not just rounded.
_SANE = {
    "fp32": 1e-4,
    "bf16x3": 5e-4,
    "fp16": 2e-2,
    "bf16": 0.1,
    "int16": 2e-2,
    "int8": 0.25,
    "weight_only_int8": 0.25,
    "weight_only_int4": 0.7,
}
_TURN_SECONDS = 0.7


@dataclass
class Result:
    engine: str
    ours: bool
    unavailable: str | None = None
    precision: str = ""
    kernel: str = ""
    error: float | None = None
    top1_agreement: float | None = None
    accuracy: dict[str, float] = field(default_factory=dict)
    peak_mb: float = 0
    seconds: list[float] = field(default_factory=list)
    ceiling_gflops: float | None = None  # of one thread, measured between this engine's turns

    @property
    def best_ms(self) -> float:
        return 1e3 * min(self.seconds)

    @property
    def median_ms(self) -> float:
        return 1e3 * statistics.median(self.seconds)


def _start(case: Case, engine: Engine, log: Path, stack: ExitStack) -> tuple[Result, Worker, Array | None]:
    result, worker = Result(engine.name, engine.ours), stack.enter_context(closing(Worker(case, engine, log)))
    try:
        output, result.precision, result.kernel = worker.first_result()
        return result, worker, output
    except (UnavailableError, RuntimeError) as error:
        if engine.ours:
            raise RuntimeError(f"{engine.name} failed: {error}") from error
        result.unavailable = str(error).strip().partition("\n")[0]
        return result, worker, None


def _check(case: Case, vit: ViT, results: list[Result], outputs: list[Array]) -> None:
    """Against stock PaddleClas where it ran on the CPU, and otherwise the first image against the reference."""
    stock = [output for result, output in zip(results, outputs, strict=True) if result.engine == STOCK.name]
    tokens = None if stock and case.device == "cpu" else reference.forward_tokens(*vit, case.inputs(vit)[:1])
    expected = stock[0] if tokens is None else reference.output(*vit, tokens)
    for result, output in zip(results, outputs, strict=True):
        if result.engine.endswith("(tokens)"):
            output = reference.output(*vit, output)
        result.error = relative_error(output[: len(expected)], expected)
        if result.ours and not result.error <= _SANE[result.precision]:
            raise RuntimeError(f"{result.engine} gives a wrong answer: its relative error is {result.error:.2g}.")


def _check_on_pictures(case: Case, vit: ViT, running: list[tuple[Result, Worker]], step: Callable[[str], None]) -> None:
    """Against our float32, which has been checked and is several times faster than stock."""
    paths, answers = case.pictures(), {}
    for result, worker in running:
        step(f"{result.engine} on {len(paths)} pictures")
        if result.engine != STOCK.name:
            batches = (paths[start : start + case.batch] for start in range(0, len(paths), case.batch))
            answers[result.engine] = np.concatenate([worker.on_pictures(batch) for batch in batches])
    checked = [(result, answers[result.engine]) for result, _ in running if result.engine in answers]
    expected, spec = answers["fused fp32"], vit.spec
    for result, actual in checked:
        result.error = relative_error(actual, expected)
    if not (spec.classifies and spec.postprocessing):
        return
    judge, activation, samples = Judge(spec.postprocessing), spec.postprocessing.activation, case.samples()
    baseline = judge.answers(to_scores(expected, activation))
    truth = true_classes(samples, spec.labels, spec.logits, judge.multi_label)
    for result, actual in checked:
        ours = judge.answers(to_scores(actual, activation))
        result.top1_agreement = judge.agreement(ours, baseline)
        if samples:
            result.accuracy = judge.accuracy(ours, truth)


def measure(case: Case, vit: ViT, engines: Sequence[Engine], rounds: int, step: Callable[[str], None]) -> list[Result]:
    """Calls `step` before each piece of work; count_steps says how often."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        started = []
        for index, engine in enumerate(engines):
            step(f"starting {engine.name}")
            started.append(_start(case, engine, Path(folder, f"{index}.log"), stack))
        running = [(result, worker) for result, worker, output in started if output is not None]
        _check(case, vit, [result for result, _ in running], [output for *_, output in started if output is not None])
        if case.images:
            _check_on_pictures(case, vit, running, step)
        for _ in range(rounds):
            for result, worker in running:
                step(f"timing {result.engine}")
                result.seconds += worker.time(_TURN_SECONDS)
                if result.ours and case.device == "cpu":
                    result.ceiling_gflops = max(result.ceiling_gflops or 0, worker.ceiling())
        for result, worker in running:
            result.peak_mb = worker.peak_bytes() / 1e6
        return [result for result, *_ in started]


def count_steps(case: Case, engines: Sequence[Engine], rounds: int) -> int:
    return len(engines) * (1 + bool(case.images) + rounds)
