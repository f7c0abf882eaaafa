"""Times the engines of gpu_engines.py in turns, so that all meet the card at the same temperature."""

import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from gpu_engines import ATTENTION_KERNELS, CHECKED_IMAGES, CompiledEngine, Engine, Fused, Network, capture, timm_engine

from paddle_fused_vit.model.arrays import relative_error

ROUNDS = 3


@dataclass(frozen=True)
class Sweep:
    networks: Sequence[Network]
    batches: Sequence[int]
    fused: Sequence[str]  # precisions, like the next two
    eager: Sequence[str]
    compiled: Sequence[str]


def _compile_all(sweep: Sweep) -> dict[tuple[Network, int, str], CompiledEngine]:
    keys, lock = list(product(sweep.networks, sweep.batches, sweep.compiled)), CompiledEngine.processes.RLock()
    engines = {key: CompiledEngine(*key, max(1, (os.cpu_count() or 1) // len(keys)), lock) for key in keys}
    for engine in engines.values():
        engine.wait()
    return engines


def _fused_models(core: Any, network: Network, precisions: Sequence[str]) -> dict[str, Fused]:
    weights = {name: torch.from_numpy(array).to(network.place) for name, array in network.vit().weights.items()}
    return {precision: Fused(core, network, precision, weights) for precision in precisions}


def time_sweep(core: Any, sweep: Sweep) -> Iterator[list[dict[str, Any]]]:
    """The rows of one model and batch at a time. An error is the logits' relative L2, against timm in float64."""
    compiled = _compile_all(sweep)
    for network in sweep.networks:
        timm, exact, fused = network.timm(), network.timm().double(), _fused_models(core, network, sweep.fused)
        for batch in sweep.batches:
            images = network.images(batch)
            expected = exact(images[CHECKED_IMAGES].double()).cpu().numpy()
            engines: dict[str, Engine | CompiledEngine] = {}
            for precision in sweep.eager:
                for attention in ATTENTION_KERNELS if precision.endswith("16") else ["cudnn"]:
                    name = f"timm {precision}" + f", {attention} attention" * precision.endswith("16")
                    engines[name] = timm_engine(timm, images, precision, attention)
            for precision in sweep.compiled:
                engines[f"torch.compile {precision}"] = compiled[network, batch, precision]
            for precision, model in fused.items():
                run = model.bind(images)
                engines[f"fused {precision}"] = Engine(*capture(run))
                if precision.startswith("fp16"):
                    engines[f"fused {precision}, not captured"] = Engine(run, run())
            rounds = [[engine.time_a_round() for engine in engines.values()] for _ in range(ROUNDS)]
            yield [
                {
                    "model": network.name,
                    "batch": batch,
                    "engine": name,
                    "ms": round(statistics.median(times), 4),
                    "error": float(f"{relative_error(engine.logits, expected):.2g}"),
                }
                for (name, engine), times in zip(engines.items(), zip(*rounds, strict=True), strict=True)
            ]
            for precision in sweep.compiled:
                compiled.pop((network, batch, precision)).close()


def kernel_times(call: Any, calls: int = 5) -> list[tuple[str, int, float]]:
    """Each kernel's name, launches in a call and mean microseconds, the costliest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    return [(event.key, event.count // calls, event.device_time) for event in events if event.device_time_total]


def print_profiles(core: Any, sweep: Sweep) -> None:
    for network in sweep.networks:
        for (precision, model), batch in product(_fused_models(core, network, sweep.fused).items(), sweep.batches):
            print(f"{network.name}, batch {batch}, {precision}")
            for name, launches, microseconds in kernel_times(capture(model.bind(network.images(batch)))[0]):
                short = name.replace("fused_vit::cuda::", "").replace("(anonymous namespace)::", "")
                print(f"{launches:5} x {microseconds:8.1f} us  {short.removeprefix('void ')[:100]}")
