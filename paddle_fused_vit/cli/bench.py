import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.console import Console

from ..bench import engines, report
from ..bench.case import DEFAULT_MODEL, Case
from ..bench.measure import count_steps, measure
from ..bench.profile import gemm_plans, profile
from ..model.precision import PRECISIONS
from ..model.spec import ViT
from ..native import core
from .terminal import console, progress
from .writers import check_json_target, write_json


def run_case(
    case: Case, vit: ViT, contenders: Sequence[engines.Engine], rounds: int, out: Console
) -> list[dict[str, Any]]:
    with progress() as bar:
        task = bar.add_task("", total=count_steps(case, contenders, rounds))
        results = measure(case, vit, contenders, rounds, lambda what: bar.update(task, description=what, advance=1))
    records = report.rows(case, vit.spec, results)
    report.show(out, records)
    return records


def bench(arguments: Namespace, peers: Sequence[engines.Engine] = ()) -> None:
    if arguments.images and not arguments.weights:
        raise ValueError("--images needs --weights: random weights say nothing about pictures.")
    if arguments.profile and arguments.device != "cpu":
        raise ValueError("--profile times the CPU's stages, so it can't go with --device gpu.")
    check_json_target(arguments)
    precisions = arguments.precision or (PRECISIONS[1:] if arguments.images else ("auto", "bf16", "int8"))
    precisions = list(dict.fromkeys(["fp32"] * bool(arguments.images) + list(precisions)))
    interfaces = ("eager", "static") if arguments.static else ("eager",)
    contenders = [
        engines.STOCK,
        *peers,
        *(engines.fused(precision, way) for precision in precisions for way in interfaces),
    ]
    case = Case(
        arguments.model,
        arguments.weights,
        1,
        arguments.threads or core.num_threads(),
        arguments.device,
        images=arguments.images,
        root=arguments.root,
    )
    vit, out = case.vit(), console(stderr=arguments.json == "-")
    case.inputs(vit)
    document: dict[str, Any] = {
        "command": shlex.join([Path(sys.executable).name, *sys.orig_argv[1:]]),
        "machine": report.machine(),
        "cases": [],
    }
    title = arguments.weights or f"{arguments.model or DEFAULT_MODEL} with RANDOM weights"
    for batch in arguments.batch:
        case = replace(case, batch=batch)
        where = "the GPU" if case.device == "gpu" else f"{case.threads} threads of {document['machine']['processor']}"
        out.print(f"{title}, batch {batch}, on {where}")
        record: dict[str, Any] = asdict(case) | {"results": run_case(case, vit, contenders, arguments.rounds, out)}
        if arguments.profile:
            record["profile"] = {precision: profile(case, vit, precision) for precision in precisions}
            for precision, stages in record["profile"].items():
                report.show_profile(out, precision, stages)
                for name, plan in gemm_plans(case, vit.spec, precision).items():
                    out.print(f"{name}: {plan}", soft_wrap=True)
        document["cases"].append(record)
    stock_ran = "median_ms" in record["results"][0] and case.device == "cpu"
    against = "fused fp32 over the pictures" if case.images else "PaddleClas" if stock_ran else "the NumPy reference"
    out.print(f"Error is relative L2, against {against}. Peak is the whole process's host memory while timed.")
    out.print(f"To repeat: {document['command']}", soft_wrap=True)
    write_json(arguments.json, document)
