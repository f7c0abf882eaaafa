"""Class names from a file: PaddleClas's "index name" lines, or one name a line."""

import os
import re
from pathlib import Path

import charset_normalizer

_INDEXED = re.compile(r'"?(\d+)"?[\s,;:]+(.+)')
# What editors and spreadsheets save on Western and Chinese Windows, and everywhere else.
_ENCODINGS = ["utf_8", "utf_16", "gb18030", "cp1252"]


def _unquoted(cell: str) -> str:
    """Without the empty cells that a spreadsheet adds, and the quotes that it puts around a comma."""
    cell = cell.strip().rstrip(",;").strip()
    return cell[1:-1].replace('""', '"').strip() if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def read_labels(path: str | os.PathLike[str]) -> tuple[str, ...]:
    text = charset_normalizer.from_path(Path(path).expanduser(), cp_isolation=_ENCODINGS, threshold=1).best()
    if text is None:
        raise ValueError(f"{path} is not text. Save the labels as UTF-8, one on each line.")
    lines = list(filter(None, map(_unquoted, re.split(r"[\r\n]+", str(text).replace("\xa0", " ")))))
    matches = list(filter(None, map(_INDEXED.fullmatch, lines)))
    names = {int(match[1]): _unquoted(match[2]) for match in matches}
    if len(matches) < len(lines) or 0 not in names:
        return tuple(lines)
    if missing := set(range(len(lines))) - names.keys():
        raise ValueError(f"{path} has {len(lines)} numbered lines, but none for class {min(missing)}.")
    return tuple(names[index] for index in range(len(lines)))
