"""Results in each format, one at a time, so that whatever was finished can be kept."""

import csv
import json
import re
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import chain, count
from pathlib import Path
from typing import Any, TextIO, TypeAlias

import numpy as np

from ..files import check_output, is_stream, replacing, user_path, write_text
from ..signals import uninterrupted
from .terminal import printable

Record: TypeAlias = dict[str, Any]


def _as_text(cell: str) -> str:
    """A spreadsheet would run these as formulas."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell


def with_ranks(record: Record, ranks: int, labelled: bool) -> Record:
    """For CSV, whose rows are equally long, though a threshold leaves each picture its own number of classes."""
    keys = ("class_ids", "scores", "label_names")[: 2 + labelled]
    return record | {key: record[key] + [""] * (ranks - len(record[key])) for key in keys}


def _cells(record: Record) -> Record:
    cells: Record = {"filename": _as_text(record["filename"])}
    if "vector" in record:
        return cells | {f"v{index}": value for index, value in enumerate(record["vector"])}
    for rank, (class_id, score) in enumerate(zip(record["class_ids"], record["scores"], strict=True), 1):
        label = {f"label_{rank}": _as_text(record["label_names"][rank - 1])} if record["label_names"] else {}
        cells |= {f"class_id_{rank}": class_id, **label, f"score_{rank}": score if score == "" else f"{score:.6g}"}
    return cells


def _write_csv(file: TextIO, record: Record, first: bool) -> None:
    cells = _cells(record)
    csv.writer(file).writerows([cells.keys()] * first + [cells.values()])


def _write_jsonl(file: TextIO, record: Record, first: bool) -> None:
    file.write(json.dumps(record, ensure_ascii=False, default=np.ndarray.tolist) + "\n")


def _write_table(file: TextIO, record: Record, first: bool) -> None:
    names = record["label_names"] or [""] * len(record["scores"])
    rows = zip(record["scores"], record["class_ids"], names, strict=True)
    form = "7.4g" if record.get("raw") else "7.2%"
    lines = [f"  {score:{form}}  {class_id:5}  {printable(name)}".rstrip() for score, class_id, name in rows]
    file.write("\n".join([printable(record["filename"]), *lines, ""]))


def check_target(path: Path, arguments: Namespace, pictures: Iterable[str] = ()) -> None:
    if not path.parent.is_dir():
        raise ValueError(f"The output must be a file in a folder that exists, but is {path}.")
    others = (value for key, value in vars(arguments).items() if key not in ("output", "json"))
    check_output(path, chain(others, pictures))


def check_json_target(arguments: Namespace) -> None:
    """Models have JSON files too, so only a report is replaced."""
    if arguments.json in (None, "-"):
        return
    check_target(path := user_path(arguments.json), arguments)
    if path.is_file():
        with path.open("rb") as file:
            if not re.match(rb'\Z|\{\s*"(command|pictures)":', file.read(20)):
                raise ValueError(f"{path} exists and is no report of bench or eval, so it is not replaced.")


def write_json(target: str | None, document: Record) -> None:
    if target == "-":
        print(json.dumps(document, indent=1))
    elif target:
        write_text(user_path(target), json.dumps(document, indent=1) + "\n")


@contextmanager
def _npz(path: Path) -> Iterator[Callable[[Record], None]]:
    """Vectors wait on disk, since the archive starts with their count."""
    names: list[str] = []
    width = 0
    with tempfile.TemporaryFile(dir=None if is_stream(path) else path.parent) as spool:

        def write(record: Record) -> None:
            nonlocal width
            width = spool.write(record["vector"].tobytes()) // 4
            names.append(record["filename"])

        yield write
        spool.flush()
        if names:
            with path.open("wb") as file:
                np.savez(file, filenames=names, vectors=np.memmap(spool, np.float32, "r", shape=(len(names), width)))


@contextmanager
def _lines(kind: str, path: Path | None) -> Iterator[Callable[[Record], None]]:
    write_record = {"csv": _write_csv, "jsonl": _write_jsonl, "table": _write_table}[kind]
    encoding = "utf-8-sig" if kind == "csv" else "utf-8"  # Excel reads UTF-8 only after a byte order mark
    index = count()
    with (
        path.open("w", encoding=encoding, errors="backslashreplace", newline="")
        if path
        else nullcontext(sys.stdout) as file
    ):

        def write(record: Record) -> None:
            write_record(file, record, next(index) == 0)
            file.flush()

        yield write


def _write_all(kind: str, path: Path | None, records: Iterable[Record], signals: ExitStack) -> BaseException | None:
    """Returns what stopped it early, if anything did. From then on `signals` holds back any further Ctrl-C."""
    with _npz(path) if path and kind == "npz" else _lines(kind, path) as write:
        try:
            for record in records:
                write(record)
        except (KeyboardInterrupt, Exception) as cause:
            return cause
        finally:
            signals.enter_context(uninterrupted())
    return None


def save(kind: str, path: Path | None, records: Iterator[Record]) -> None:
    """If the run is stopped or fails, what is done is kept: beside an older file, and never in its place."""
    if (first := next(records, None)) is None:
        return
    records, has_older = chain([first], records), path is not None and path.is_file()
    with ExitStack() as signals:
        if path is None or not (has_older or kind == "npz"):  # new lines can be followed as they come
            stop = _write_all(kind, path, records, signals)
        else:
            with replacing(path) as unfinished:
                if (stop := _write_all(kind, unfinished, records, signals)) and has_older:
                    partial = unfinished.rename(unfinished.with_suffix(f".partial{unfinished.suffix}"))
                    print(f"{path} stays as it was. What is done is beside it, in {partial.name}.", file=sys.stderr)
    if stop:
        raise stop
