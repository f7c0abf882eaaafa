"""eval: a model's accuracy and speed on labelled pictures, in each precision."""

import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import sources
from ..model.arrays import Array
from ..predict.dataset import read_samples, true_classes
from ..predict.evaluation import Judge
from ..predict.images import UnreadableImageError
from ..predict.predictor import Predictor, is_onnx
from ..sources.overrides import Overrides
from .arguments import stated_processing
from .terminal import console, printable, progress, table
from .writers import check_json_target, write_json

_COLUMNS = {
    "top1": ("top-1", "{:.2%}"),
    "top5": ("top-5", "{:.2%}"),
    "mAP": ("mAP", "{:.2%}"),
    "agreement": ("same as fp32", "{:.2%}"),
    "images_per_s": ("images/s", "{:.1f}"),
}


def _predictors(arguments: Namespace) -> Iterator[tuple[str, Predictor]]:
    """One at a time, float32 first, from one reading of the source. An ONNX file has only its own precision."""
    stated = stated_processing(arguments)
    place = {key: getattr(arguments, key) for key in ("arch", "img_size", "prefix")}
    options = stated | {key: getattr(arguments, key) for key in ("provider", "batch_size", "threads")}
    if is_onnx(arguments.source):
        for precision in dict.fromkeys(arguments.precision or ["auto"]):
            yield precision, Predictor(arguments.source, precision=precision, **place, **options)
        return
    vit = sources.read(arguments.source, **place, overrides=Overrides.of(**stated))
    for precision in dict.fromkeys(["fp32", *(arguments.precision or ("bf16", "int8"))]):
        yield precision, Predictor(vit, precision=precision, **options)


def _judge_of(predictor: Predictor) -> Judge:
    judge = Judge(predictor.scoring)
    if predictor.class_num == 1 and not judge.multi_label:
        raise ValueError("This model gives one raw value, so it has no top-1 or mAP.")
    return judge


def _run(predictor: Predictor, judge: Judge, paths: list[str], title: str) -> tuple[dict[str | None, Array], float]:
    """The answer for each picture that could be read, and pictures per second, decoding included."""
    answers, count, start = {}, 0, time.perf_counter()
    with progress(rate=True) as bar:
        task = bar.add_task(title, total=len(paths))

        def skip(error: UnreadableImageError) -> None:
            print(printable(str(error)), file=sys.stderr)
            bar.advance(task)

        for path, scores in predictor.iter_scores(paths, skip):
            answers[path], count = judge.answers(scores), count + 1
            bar.advance(task)
    if not answers:
        raise ValueError("None of the pictures could be read.")
    return answers, count / (time.perf_counter() - start)


def evaluate(arguments: Namespace) -> int:
    check_json_target(arguments)
    samples = listed = read_samples(arguments.pictures, arguments.root)
    results: list[dict[str, Any]] = []
    baseline: dict[str | None, Array] = {}
    try:
        for precision, predictor in _predictors(arguments):
            judge = _judge_of(predictor)
            truth = true_classes(samples, predictor.labels, predictor.class_num, judge.multi_label)
            if not results:
                print(printable(str(predictor.processing)), file=sys.stderr)
            by_path, rate = _run(predictor, judge, [sample.path for sample in samples], precision)
            truth = truth[[sample.path in by_path for sample in samples]]
            samples = [sample for sample in samples if sample.path in by_path]
            answers = np.array([by_path[sample.path] for sample in samples])
            record = {"precision": precision, "runs_on": predictor.runs_on, **judge.accuracy(answers, truth)}
            if baseline := baseline or (by_path if precision == "fp32" else {}):
                record["agreement"] = judge.agreement(answers, np.array([baseline[sample.path] for sample in samples]))
            results.append(record | {"images_per_s": rate})
    finally:  # the precisions that were finished are kept, after Ctrl-C too
        if results:
            _report(arguments, results, len(samples), len(listed) - len(samples))
    return int(len(samples) < len(listed))


def _report(arguments: Namespace, results: list[dict[str, Any]], pictures: int, unreadable: int) -> None:
    keys = [key for key in _COLUMNS if key in results[0]]
    shown = table(["precision", "runs on"], [_COLUMNS[key][0] for key in keys])
    for record in results:
        shown.add_row(record["precision"], record["runs_on"], *(_COLUMNS[key][1].format(record[key]) for key in keys))
    out = console(stderr=arguments.json == "-")
    out.print(shown)
    out.print(f"On {pictures} picture{'s' * (pictures != 1)}." + f" {unreadable} could not be read." * bool(unreadable))
    write_json(arguments.json, {"pictures": pictures, "unreadable": unreadable, "results": results})
