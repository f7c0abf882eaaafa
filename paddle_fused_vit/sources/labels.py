"""Class names: from a list, a dict by index, or a file."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from ..notice import notify
from ..text import numbered_lines, read_text, unquoted

# In order, or by index. A dict may have gaps, so it is laid out only once the number of classes is known.
Names: TypeAlias = tuple[str, ...] | dict[int, str]

_NUMBERS_IN_NAMES = "If that number is part of a name, put the class's index before it."
_SEPARATORS = r"[\s,;:]+"
# How JSON and YAML start: a dict or list in brackets, a list with dashes, a key that holds one, or `name: index`.
_STRUCTURED = re.compile(
    r"""\s*(\{\s*["'\d]|\[\s*["'{\[\n]|---|-\s.*\n\s*-\s|\w+:\s*([\[{]|\n\s*(-\s|\d+:))|.+: 0\s*\n.+: 1\b)"""
)


def to_names(labels: Any, origin: object = "labels") -> Names:
    if not isinstance(labels, Iterable) or isinstance(labels, str | bytes | set | frozenset):
        raise ValueError(f"{origin} must be a list of names or a dict by index, but is a {type(labels).__name__}.")
    if not isinstance(labels, Mapping):
        return tuple(_name(label, origin) for label in labels)
    if strange := [key for key in labels if not str(key).isdecimal()]:
        raise ValueError(f"{origin} must map class indices to names, but has the key {strange[0]!r}.")
    return {int(key): _name(label, origin) for key, label in labels.items()}


def _name(label: Any, origin: object) -> str:
    if label is None or isinstance(label, list | tuple | dict):
        raise ValueError(f"{origin} must have one name for each class, but has {label!r}.")
    return str(label)


def for_classes(names: Names, class_num: int) -> tuple[str, ...]:
    """A class that a dict leaves out is called by its index."""
    if isinstance(names, dict):
        if (last := max(names, default=-1)) >= class_num:
            raise ValueError(
                f"There is a label for class {last}, but the model has {class_num} classes, from 0. "
                + _NUMBERS_IN_NAMES
            )
        return tuple(names.get(index, str(index)) for index in range(class_num))
    if len(names) != class_num:
        raise ValueError(f"There are {len(names)} labels, but the model has {class_num} classes.")
    return names


def if_they_fit(names: Names, class_num: int, origin: object) -> tuple[str, ...]:
    """For a config's own labels. One is often copied with the list of the model that training started from."""
    try:
        return for_classes(names, class_num)
    except ValueError as error:
        notify(f"The labels in {origin} are not used. {error}")
        return ()


def _read_structured(path: Path, text: str) -> Names:
    import yaml

    try:  # BaseLoader keeps `no` and `010` as text
        document = json.loads(text) if path.suffix.lower() == ".json" else yaml.load(text, yaml.BaseLoader)
    except (ValueError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is not valid {path.suffix[1:].upper()}: {' '.join(str(error).split())}") from error
    return to_names(document.get("id2label", document) if isinstance(document, dict) else document, path)


def read_labels(path: Path, delimiter: str | None = None) -> Names:
    """JSON or YAML by the suffix. Otherwise PaddleClas's "index name" lines, or one name a line."""
    text = read_text(path)
    if path.suffix.lower() in (".json", ".yaml", ".yml"):
        return _read_structured(path, text)
    if _STRUCTURED.match(text):
        raise ValueError(f"{path} looks like JSON or YAML. Give it that suffix, or write one name a line.")
    lines = list(numbered_lines(text.replace("\xa0", " ")).values())
    separator = re.escape(delimiter) if delimiter else _SEPARATORS
    matches = [re.fullmatch(rf'"?(\d+)"?(?:{separator}(.+))?', line) for line in lines]
    names = {int(match[1]): unquoted(match[2] or match[1]) for match in matches if match}
    mostly_indexed = 2 * sum(bool(match and match[2]) for match in matches) > len(lines)
    if not mostly_indexed or (None in matches and 0 not in names):
        return tuple(lines)
    if None in matches:
        raise ValueError(
            f"Most lines of {path} start with a class's index, but {lines[matches.index(None)]!r} does not."
        )
    if len(names) < len(lines):
        raise ValueError(f"Two lines of {path} start with the same index. {_NUMBERS_IN_NAMES}")
    return tuple(names[index] for index in sorted(names)) if max(names) < len(names) else names
