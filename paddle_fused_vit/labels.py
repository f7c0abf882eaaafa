"""Class names: from a list, a dict by index, or a file."""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from .text import numbered_lines, read_text, unquoted

# In order, or by index. A dict may have gaps, so it is laid out only once the number of classes is known.
Names: TypeAlias = tuple[str, ...] | dict[int, str]

_SEPARATORS = r"[\s,;:]+"
_STRUCTURED = re.compile(r"""\s*(\{\s*["'\d]|\[\s*["'\d]|\[\s*\n|---|-\s.*\n\s*-\s|\w+:\s*\n\s*(-\s|\d+:))""")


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
            raise ValueError(f"There is a label for class {last}, but the model has {class_num} classes, from 0.")
        return tuple(names.get(index, str(index)) for index in range(class_num))
    if len(names) != class_num:
        raise ValueError(f"There are {len(names)} labels, but the model has {class_num} classes.")
    return names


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
    indexed = re.compile(rf'"?(\d+)"?{re.escape(delimiter) if delimiter else _SEPARATORS}(.+)')
    matches = list(filter(None, map(indexed.fullmatch, lines)))
    names = {int(match[1]): unquoted(match[2]) for match in matches}
    if len(matches) < len(lines) or 0 not in names:
        return tuple(lines)
    if missing := set(range(len(lines))) - names.keys():
        raise ValueError(f"{path} has {len(lines)} numbered lines, but none for class {min(missing)}.")
    return tuple(names[index] for index in range(len(lines)))
