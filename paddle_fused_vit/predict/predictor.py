"""From pictures to classes or vectors."""

import operator
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from .. import sources
from ..choices import check_choice
from ..files import user_path
from ..model.arrays import Array
from ..model.positions import at_picture_size
from ..model.precision import check_precision
from ..model.processing import Postprocessing
from ..notice import notify
from ..onnx import options
from ..runtime import release_free_memory
from ..sources.overrides import (
    UNKNOWN_POSTPROCESSING,
    UNKNOWN_PREPROCESSING,
    LabelsArgument,
    Overrides,
    PostprocessingArgument,
    PreprocessingArgument,
)
from . import backends
from .decode_pool import DecodePool
from .finding import find_images, name_of
from .images import UnreadableImageError

# "raise"; "skip", with a warning; or a function that is given the error, after which the picture is skipped.
OnError: TypeAlias = str | Callable[[UnreadableImageError], None]


def _ray_share() -> int | None:
    """The cores of the Ray task or actor that this is, if it is one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized() or ray.get_runtime_context().get_task_id() is None:
        return None
    return max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))


def is_onnx(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".onnx"


class Predictor:
    """`source` is whatever `load` takes, a Paddle layer, or an .onnx file of ours.

    Pictures are a path, a folder, bytes, an open file, a PIL image, an RGB array, or any list of these.
    `preprocessing` and `postprocessing` replace the model's own, or as dicts some of their fields.
    """

    def __init__(
        self,
        source: Any,
        arch: sources.Arch = None,
        precision: str = "auto",
        provider: str = "auto",
        *,
        labels: LabelsArgument = None,
        preprocessing: PreprocessingArgument = None,
        postprocessing: PostprocessingArgument = None,
        img_size: int | tuple[int, int] | None = None,
        prefix: str | None = None,
        batch_size: int | None = None,
        threads: int | None = None,
    ) -> None:
        check_precision(precision)
        check_choice("provider", provider, options.PROVIDERS)
        for name, value in (("batch_size", batch_size), ("threads", threads)):
            if value is not None and not 1 <= value <= 1 << 16:
                raise ValueError(f"{name} must be 1 to 65536, but is {value}.")
        overrides = Overrides.of(labels, preprocessing, postprocessing)
        self.threads = threads or _ray_share()
        named = isinstance(source, str | os.PathLike)
        self._backend: backends.Backend
        if is_onnx(source):
            if not (arch is None and img_size is None and prefix is None):
                raise ValueError("An ONNX file takes no arch, img_size or prefix. Pass them when exporting it.")
            self._backend = backends.OnnxBackend(user_path(source), precision, provider, self.threads, batch_size)
        else:
            vit = at_picture_size(sources.read(source, arch, img_size, prefix, overrides))
            self._backend = backends.fused_backend(vit, precision, provider, self.threads)
            if not named:  # the layer may change, so a pickle gets the weights as they are now
                source, arch, img_size, prefix = vit, None, None, None
            del vit
            release_free_memory()
        self.class_num = self._backend.class_num
        self.processing = overrides.apply(self._backend.processing, self._backend.input_shape, self.class_num)
        if self.processing.preprocessing is None:
            raise ValueError(UNKNOWN_PREPROCESSING)
        self.preprocessing, self.labels = self.processing.preprocessing, self.processing.labels
        self.batch_size = batch_size or self._backend.batch_size
        if named and not sources.is_name(os.fspath(source)):
            source = user_path(source).absolute()
        if isinstance(arch, str | os.PathLike) and user_path(arch).is_file():
            arch = user_path(arch).absolute()
        self._source = {"source": source, "arch": arch, "img_size": img_size, "prefix": prefix}
        self._settings = {"precision": precision, "provider": provider, "batch_size": batch_size, "threads": threads}

    @property
    def scoring(self) -> Postprocessing:
        """How logits become scores. Raises if the model has none, or nothing states that."""
        if not self.class_num:
            raise ValueError("This model has no classifier that its source states, so it can only embed.")
        if self.processing.postprocessing is None:
            raise ValueError(UNKNOWN_POSTPROCESSING)
        return self.processing.postprocessing

    @property
    def runs_on(self) -> str:
        """The device or provider, precision and kernels that are really in use."""
        return self._backend.description

    def __reduce__(self) -> tuple[Any, ...]:
        """A file or name is read again where this is unpickled. A layer's weights travel with it."""
        stated = self.processing._asdict() | {"labels": self.labels if self.labels and self.class_num else None}
        return partial(type(self), **self._source, **self._settings, **stated), ()  # type: ignore[arg-type]

    def predict(self, images: Any, topk: int | None = None, on_error: OnError = "raise") -> list[dict[str, Any]]:
        """For each picture: class_ids, scores, label_names and filename. Skipped pictures are left out.

        Classes come best first: those that reach the model's threshold if it has one, or else its topk, or five.
        """
        return list(self.iter_predict(images, topk, on_error))

    def embed(self, images: Any, normalize: bool | None = None, on_error: OnError = "raise") -> Array:
        """float32 [pictures, dim], in the order of find_images. A skipped picture's row is NaN."""
        rows = [row for _, row in self._stream(images, partial(self._vectors, normalize=normalize), on_error)]
        model = next((row for row in rows if row is not None), None)
        if model is None:
            model = self._vectors(np.zeros((1, *self._backend.input_shape), np.float32), False)[0]
        return np.array([model * np.nan if row is None else row for row in rows], np.float32).reshape(
            len(rows), len(model)
        )

    def iter_predict(
        self, images: Any, topk: int | None = None, on_error: OnError = "raise"
    ) -> Iterator[dict[str, Any]]:
        scoring = self.scoring if topk is None else replace(self.scoring, topk=operator.index(topk))
        return (self._report(name, scores, scoring) for name, scores in self.iter_scores(images, on_error))

    def iter_scores(self, images: Any, on_error: OnError = "raise") -> Iterator[tuple[str | None, Array]]:
        """Each picture's file name and its score for every class. Skipped pictures are left out."""
        results = self._stream(images, partial(self._backend.scores, activation=self.scoring.activation), on_error)
        return ((name, scores) for name, scores in results if scores is not None)

    def iter_embed(
        self, images: Any, normalize: bool | None = None, on_error: OnError = "raise"
    ) -> Iterator[tuple[str | None, Array]]:
        """Each picture's file name and vector. Skipped pictures are left out."""
        results = self._stream(images, partial(self._vectors, normalize=normalize), on_error)
        return ((name, vector) for name, vector in results if vector is not None)

    def __call__(self, batch: Mapping[str, Array], task: str = "predict", topk: int | None = None) -> dict[str, Array]:
        """For Ray Data's map_batches. Reads the column image, bytes or path, and passes on the others."""
        check_choice("task", task, ("predict", "embed"))
        column = next((name for name in ("image", "bytes", "path") if name in batch), None)
        if column is None:
            raise ValueError(f"A batch needs a column image, bytes or path, but has {', '.join(batch)}.")
        others = {name: values for name, values in batch.items() if name not in ("image", "bytes")}
        if task == "embed":
            return others | {"embedding": self.embed(list(batch[column]))}
        results = self.predict(list(batch[column]), topk)
        keys = ("class_ids", "scores", "label_names")[: 3 if self.labels else 2]
        columns = {key: [result[key] for result in results] for key in keys}
        if self.scoring.threshold:  # pictures differ in their number of classes
            return others | {key: np.fromiter(map(np.array, rows), object, len(rows)) for key, rows in columns.items()}
        return others | {key: np.array(rows) for key, rows in columns.items()}

    def _report(self, name: str | None, scores: Array, scoring: Postprocessing) -> dict[str, Any]:
        if scores.ndim != 1:
            raise ValueError("This model scores each token, not each picture. Call it as a layer.")
        order = np.argsort(-scores, kind="stable")
        if scoring.threshold:
            order = order[(scores >= scoring.threshold)[order]]
        best = order[: scoring.most_classes(self.class_num)].tolist()
        names = [self.labels[index] for index in best] if self.labels else []
        return {"class_ids": best, "scores": scores[best].tolist(), "label_names": names, "filename": name}

    def _vectors(self, images: Array, normalize: bool | None) -> Array:
        if normalize is None:
            normalize = bool(self.processing.postprocessing and self.processing.postprocessing.normalize)
        features = self._backend.features(images)
        vectors = features.mean(1) if features.ndim == 3 else features.reshape(len(images), -1)
        return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12) if normalize else vectors

    def _stream(
        self, images: Any, run: Callable[[Array], Array], on_error: OnError
    ) -> Iterator[tuple[str | None, Array | None]]:
        """Decodes one batch ahead of the model, so memory stays flat."""
        if not callable(on_error):
            check_choice("on_error", on_error, ("raise", "skip"))
        waiting = find_images(images)
        ahead: deque[tuple[str | None, Future[Array]]] = deque()
        pool = DecodePool(self.preprocessing, self.threads or min(os.cpu_count() or 1, 16))
        try:
            while True:
                for image in islice(waiting, 2 * self.batch_size - len(ahead)):
                    ahead.append((name_of(image), pool.submit(image)))
                if not ahead:
                    return
                batch = [ahead.popleft() for _ in range(min(self.batch_size, len(ahead)))]
                pixels = [_outcome(future, on_error) for _, future in batch]
                readable = [array for array in pixels if array is not None]
                results = iter(run(np.stack(readable)) if readable else ())
                for (name, _), array in zip(batch, pixels, strict=True):
                    yield name, None if array is None else next(results)
        finally:
            pool.close()


def _outcome(future: Future[Array], on_error: OnError) -> Array | None:
    try:
        return future.result()
    except UnreadableImageError as error:
        if on_error == "raise":
            raise
        on_error(error) if callable(on_error) else notify(str(error))
        return None
