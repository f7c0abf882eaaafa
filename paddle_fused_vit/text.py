"""Text files that users type, or save from a spreadsheet."""

import re
from pathlib import Path


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:  # UTF-16 without a byte-order mark can decode
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return text


def unquoted(cell: str) -> str:
    """Without the empty cells that a spreadsheet adds, and the quotes that it puts around a comma."""
    cell = cell.strip().rstrip(",;").strip()
    return cell[1:-1].replace('""', '"').strip() if re.fullmatch(r'"([^"]|"")*"', cell) else cell


def numbered_lines(text: str) -> dict[int, str]:
    """The lines that hold something, by their number in the file."""
    return {number: line for number, line in enumerate(map(unquoted, text.split("\n")), 1) if line}
