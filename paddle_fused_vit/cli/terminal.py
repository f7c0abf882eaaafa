from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text


def console(stderr: bool = False) -> Console:
    """Prints text as it is: a file name in brackets is no markup. Only a terminal limits its width."""
    made = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not made.is_terminal:
        made.width = 200
    return made


def printable(text: str) -> str:
    """With escapes for what would steer a terminal, and for bytes of a file name that are no UTF-8."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def table(texts: Iterable[str], numbers: Iterable[str]) -> Table:
    made = Table(*texts, box=box.SIMPLE_HEAD, pad_edge=False)
    for header in numbers:
        made.add_column(header, justify="right")
    return made


class _Rate(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed or 0:.1f}/s")


def progress(rate: bool = False) -> Progress:
    errors = console(stderr=True)
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), *[_Rate()] * rate]
    hidden = not errors.is_terminal
    return Progress(
        *columns,
        TimeRemainingColumn(),
        console=errors,
        transient=True,
        disable=hidden,
        redirect_stdout=console().is_terminal,
    )
