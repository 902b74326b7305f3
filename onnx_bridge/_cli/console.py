"""Printing. Whatever comes from a model or a file stays text: no markup or control code takes effect."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from onnx_bridge._cli.tools.text import printable


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # in a pipe or a file, a long name stays on one line
    return console


def say(*lines: str) -> None:
    for line in lines:
        _console().print(Text(printable(line)), soft_wrap=True)


def complain(level: str, message: str) -> None:
    text = Text.assemble(
        (f"{level}: ", "bold red" if level == "error" else "yellow"), "\n".join(map(printable, message.split("\n")))
    )
    _console(stderr=True).print(text, soft_wrap=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, numbers_from: int | None = None) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for at, heading in enumerate(headings):
        is_number = numbers_from is not None and at >= numbers_from
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    _console().print(table, "")


class Steps:
    """Progress on standard error: a spinner in a terminal, and otherwise a line for each step."""

    def __init__(self, total: int | None = None) -> None:
        counter = [BarColumn(), MofNCompleteColumn()] if total else []
        columns = [SpinnerColumn(), TextColumn("{task.description}", markup=False), *counter, TimeElapsedColumn()]
        console = _console(stderr=True)
        self._progress = Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self._task = self._progress.add_task("", total=total, completed=-1)

    def __enter__(self) -> "Steps":
        if not self._progress.disable:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def begin(self, description: str) -> None:
        self._progress.update(self._task, description=printable(description), advance=1, refresh=True)
        if self._progress.disable:
            (task,) = self._progress.tasks
            count = f" ({task.completed + 1:.0f} of {task.total:.0f})" if task.total else ""
            self._progress.console.print(Text(f"{printable(description)}{count} ..."))


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def size(count: float) -> str:
    return f"{count / 2**20:,.1f} MiB" if count >= 2**17 else f"{count / 2**10:,.1f} KiB"
