"""predict and embed."""

import io
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..predict.finding import find_images
from ..predict.images import UnreadableImageError
from ..predict.predictor import Predictor
from .arguments import stated_processing
from .terminal import printable, progress
from .writers import Record, check_target, save, with_ranks


def _output_kind(arguments: Namespace, default: str, suffixes: tuple[str, ...]) -> str:
    path: Path | None = arguments.output
    if path is None:
        if arguments.format == "npz":
            raise ValueError("The npz format needs a file: pass -o.")
        return arguments.format or default
    if not arguments.format and path.suffix.lower()[1:] not in suffixes:
        raise ValueError(f"The output must end in .{' or .'.join(suffixes)}, or have a --format, but is {path}.")
    if path.is_file() and path.resolve().suffix.lower()[1:] not in suffixes:  # it may be a picture or the model
        raise ValueError(f"{path} exists and is no .{' or .'.join(suffixes)} file, so it is not replaced.")
    return arguments.format or path.suffix.lower()[1:]


def _open_predictor(arguments: Namespace) -> Predictor:
    keys = ("arch", "precision", "provider", "img_size", "prefix", "batch_size", "threads")
    return Predictor(arguments.source, **stated_processing(arguments), **{key: getattr(arguments, key) for key in keys})


def _run(arguments: Namespace, kind: str, results: Callable[[Predictor, list[str], Any], Iterator[Record]]) -> int:
    paths = list(find_images(arguments.images))
    if not any(map(os.path.exists, paths)):
        raise FileNotFoundError(f"There is no file or folder {paths[0] or 'with an empty name'}.")
    if arguments.output:
        check_target(arguments.output, arguments, paths)
    predictor, failures = _open_predictor(arguments), 0

    def skip(error: UnreadableImageError) -> None:
        nonlocal failures
        failures += 1
        print(printable(str(error)), file=sys.stderr)
        bar.advance(task)

    def counted(records: Iterator[Record]) -> Iterator[Record]:
        for record in records:
            yield record
            bar.advance(task)

    records = results(predictor, paths, skip)
    print(printable(str(predictor.processing)), file=sys.stderr)
    print(f"{len(paths)} picture{'s' * (len(paths) != 1)} on {predictor.runs_on}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", newline="")
    with progress(rate=True) as bar:
        task = bar.add_task("", total=len(paths))
        save(kind, arguments.output, counted(records))
    if failures:
        print(f"{failures} of {len(paths)} could not be read.", file=sys.stderr)
    return int(failures > 0)


def predict(arguments: Namespace) -> int:
    kind = _output_kind(arguments, "table", ("jsonl", "csv"))

    def records(predictor: Predictor, paths: list[str], skip: Any) -> Iterator[Record]:
        results = predictor.iter_predict(paths, arguments.topk, skip)
        if kind == "table":  # raw values are no percentages
            return (result | {"raw": predictor.scoring.activation == "none"} for result in results)
        if kind == "jsonl":
            return results
        ranks = min(arguments.topk or predictor.scoring.most_classes(predictor.class_num), predictor.class_num)
        return (with_ranks(result, ranks, bool(predictor.labels)) for result in results)

    return _run(arguments, kind, records)


def embed(arguments: Namespace) -> int:
    def records(predictor: Predictor, paths: list[str], skip: Any) -> Iterator[Record]:
        for name, vector in predictor.iter_embed(paths, arguments.normalize, skip):
            yield {"filename": name, "vector": vector}

    return _run(arguments, _output_kind(arguments, "jsonl", ("npz", "jsonl", "csv")), records)
