"""Results as a table and as JSON."""

import platform
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..model.spec import ViTSpec
from ..runtime import info
from .case import Case
from .measure import Result
from .profile import stage_flops


def machine() -> dict[str, Any]:
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    name = (
        "{model name} (family {cpu family}, model {model})".format(**facts) if len(facts) == 3 else platform.machine()
    )
    return {"processor": name} | {key: value for key, value in info().items() if key != "no_cuda_because"}


def rows(case: Case, spec: ViTSpec, results: Sequence[Result]) -> list[dict[str, Any]]:
    """The speed-up is over the first engine that ran."""
    baseline, flops = next(result for result in results if result.seconds), case.batch * sum(stage_flops(spec).values())
    records = []
    for result in results:
        record = {key: value for key, value in asdict(result).items() if key != "seconds" and value not in (None, "")}
        record |= record.pop("accuracy")
        if result.seconds:
            record |= {"best_ms": result.best_ms, "median_ms": result.median_ms, "runs": len(result.seconds)}
            record |= {
                "images_per_s": 1e3 * case.batch / result.median_ms,
                "speedup": baseline.median_ms / result.median_ms,
            }
        if result.ceiling_gflops:
            record["share_of_ceiling"] = flops / result.median_ms / 1e6 / (result.ceiling_gflops * case.threads)
        records.append(
            {key: float(f"{value:.4g}") if isinstance(value, float) else value for key, value in record.items()}
        )
    return records


_COLUMNS = {
    "best_ms": ("best\nms", "{:.1f}"),
    "median_ms": ("median\nms", "{:.1f}"),
    "images_per_s": ("images\n/s", "{:.1f}"),
    "speedup": ("speed\nup", "{:.2f}x"),
    "peak_mb": ("peak\nMB", "{:.0f}"),
    "error": ("error", "{:.1e}"),
    "top1_agreement": ("same\ntop-1", "{:.1%}"),
    "top1": ("top-1", "{:.1%}"),
    "mAP": ("mAP", "{:.1%}"),
    "share_of_ceiling": ("of\nceiling", "{:.0%}"),
}


def show(console: Console, records: Sequence[dict[str, Any]]) -> None:
    timed = [record for record in records if "median_ms" in record]
    keys = [key for key in _COLUMNS if any(key in record for record in timed)]
    table = Table("engine", "runs as", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for key in keys:
        table.add_column(_COLUMNS[key][0], justify="right", no_wrap=True)
    for column in table.columns[:2]:
        column.overflow = "fold"
    for record in timed:
        cells = (_COLUMNS[key][1].format(record[key]) if key in record else "" for key in keys)
        table.add_row(record["engine"], f"{record['precision']} {record.get('kernel', '')}", *cells)
    console.print(table)
    for record in records:
        if "unavailable" in record:
            console.print(f"{record['engine']}: {record['unavailable']}", soft_wrap=True)
    if any(record.get("precision") == "bf16x3" for record in timed):
        console.print("bf16x3 carries about 16 bits, where float32 has 24.")


def show_profile(console: Console, precision: str, stages: Sequence[dict[str, Any]]) -> None:
    table = Table(f"stage ({precision})", "ms", "share", "GFLOP/s", box=box.SIMPLE_HEAD, pad_edge=False)
    for stage in stages:
        table.add_row(
            stage["stage"],
            f"{stage['ms']:.2f}",
            f"{stage['share']:.1%}",
            f"{stage['gflops']:.0f}" if stage["gflops"] else "",
        )
    console.print(table)
