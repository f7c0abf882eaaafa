import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from paddle_fused_vit.bench import report
from paddle_fused_vit.bench.case import Case
from paddle_fused_vit.bench.engines import Engine
from paddle_fused_vit.cli import bench
from paddle_fused_vit.cli.terminal import console
from paddle_fused_vit.files import write_text

RESULTS = Path(__file__).parent / "results"


def run_case(title: str, case: Case, engines: Sequence[Engine], rounds: int) -> list[dict[str, Any]]:
    console().print(title)
    return bench.run_case(case, case.vit(), engines, rounds, console())


def save(path: Path, **fields: Any) -> None:
    write_text(path, json.dumps({"machine": report.machine(), **fields}, indent=1) + "\n")
