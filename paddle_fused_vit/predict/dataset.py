"""Pictures with their true classes: PaddleClas's list file, or a folder for each class."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..files import user_path
from ..model.arrays import Array
from ..text import numbered_lines, read_text, unquoted
from .finding import find_images

# A path, which may have spaces; then a class, or for a multi-label model a 0 or 1 for each class.
_LINE = re.compile(r'(?P<path>.+?)[\s,;]+"?(?P<classes>\d+(?:\s*,\s*\d+)*)"?')


@dataclass(frozen=True)
class Sample:
    path: str
    label: tuple[int, ...] | str  # the numbers on its line, or the name of its class's folder
    place: str  # what stated that, for messages


def read_samples(source: Path, root: Path | None = None) -> list[Sample]:
    """A list's paths start from `root`, which defaults to its own folder."""
    source = user_path(source)
    if not source.exists():
        raise FileNotFoundError(f"There is no list or folder {source}.")
    if not source.is_dir():
        return _read_list(source, source.parent if root is None else user_path(root))
    if root is not None:
        raise ValueError(f"A root folder goes with a list, but {source} is a folder.")
    samples = []
    for path in find_images(source):
        name, *inside = Path(path).relative_to(source).parts
        if not inside:
            raise ValueError(f"{path} is in no class's folder. Pass a folder for each class, or a 'path label' list.")
        samples.append(Sample(path, name, f"The folder {source / name}"))
    return samples


def _read_list(path: Path, root: Path) -> list[Sample]:
    samples = []
    for number, line in numbered_lines(read_text(path)).items():
        place = f"Line {number} of {path}"
        if not (parts := _LINE.fullmatch(line)):
            raise ValueError(f"{place} must be a picture's path and its class's index, but is {line[:100]!r}.")
        name = unquoted(parts["path"])
        spellings = [str(root / name), str(root / name.replace("\\", "/"))]  # the second, for a list from Windows
        if not (picture := next(filter(os.path.isfile, spellings), None)):
            raise FileNotFoundError(f"{place} names {spellings[0]}, which is not there. Is the root folder {root}?")
        samples.append(Sample(picture, tuple(map(int, parts["classes"].split(","))), place))
    if not samples:
        raise ValueError(f"{path} lists no pictures.")
    return samples


def _classes_of_folders(samples: Sequence[Sample], labels: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """A folder is named for a label, or one of its comma-separated names; or else all are named by index."""
    whole, parts = defaultdict(list), defaultdict(list)
    for index, label in enumerate(labels):
        whole[label].append(index)
        for name in set(map(str.strip, label.split(","))):
            parts[name].append(index)
    folders = {sample.label: sample.place for sample in samples if isinstance(sample.label, str)}
    found = {name: whole[name] or parts[name] for name in folders}
    if not all(found.values()) and all(map(str.isdecimal, folders)):
        return {name: (int(name),) for name in folders}
    for name, indices in found.items():
        if len(indices) != 1:
            raise ValueError(
                f"{folders[name]} is named for {len(indices) or 'none'} of the model's labels. "
                "Pass labels with the folders' names in the order of the classes, or name the folders by index."
            )
    return {name: tuple(indices) for name, indices in found.items()}


def true_classes(samples: Sequence[Sample], labels: Sequence[str], class_num: int, multi_label: bool) -> Array:
    """An index for each picture; for a multi-label model, booleans of [pictures, classes]."""
    folders = _classes_of_folders(samples, labels if class_num > 1 else ())
    truth = np.zeros((len(samples), class_num), bool) if multi_label else np.zeros(len(samples), np.int64)
    for row, sample in enumerate(samples):
        numbers = folders[sample.label] if isinstance(sample.label, str) else sample.label
        if multi_label and len(numbers) == class_num and max(numbers) <= 1:
            truth[row] = numbers
        elif len(numbers) > 1:
            wanted = f"a 0 or 1 for each of {class_num} classes" if multi_label else "one class for this model"
            raise ValueError(f"{sample.place} must have {wanted}, but has {len(numbers)} numbers up to {max(numbers)}.")
        elif numbers[0] >= class_num:
            raise ValueError(f"{sample.place} has class {numbers[0]}, but the model has {class_num} classes, from 0.")
        elif multi_label:
            truth[row, numbers[0]] = True
        else:
            truth[row] = numbers[0]
    return truth
