import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_fused_vit.bench import report
from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.bench.engines import Engine
from paddle_fused_vit.bench.measure import count_steps, measure
from paddle_fused_vit.cli.terminal import console, progress

RESULTS = Path(__file__).parent / "results"


def run_case(title: str, case: Case, engines: Sequence[Engine], rounds: int) -> list[dict[str, Any]]:
    console().print(title)
    vit = case.vit()
    with progress() as bar:
        task = bar.add_task("", total=count_steps(case, engines, rounds))
        results = measure(case, vit, engines, rounds, lambda what: bar.update(task, description=what, advance=1))
    records = report.rows(case, vit.spec, results)
    report.show(console(), records)
    return records


def save(path: Path, **fields: Any) -> None:
    path.write_text(json.dumps({"machine": report.machine(), **fields}, indent=1) + "\n")
