"""Progress on a terminal: one row for each running job, below the lines printed so far."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sized

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from nightrig.report.running import Running
from nightrig.report.text import counted, label


@contextlib.contextmanager
def live_table(running: Mapping[str, Running], waiting: Sized) -> Iterator[Callable[[str, str], None]]:
    """Yields a function that prints a line, in a style, above the table."""
    console = Console(stderr=True)

    def draw() -> Group:
        # No lock: rich calls this holding its own, and a printing thread takes the two the other way round.
        return _table(list(running.values())[: max(1, console.height - 4)], len(waiting))

    def print_above(text: str, style: str) -> None:
        with contextlib.suppress(OSError):
            console.print(Text(text, style), soft_wrap=True)

    with Live(console=console, get_renderable=draw, transient=True, redirect_stdout=False):
        yield print_above


def _table(running: list[Running], waiting: int) -> Group:
    columns = [Column(no_wrap=True) for _ in range(4)]
    table = Table.grid(*columns, Column(no_wrap=True, ratio=1), padding=(0, 1), expand=True)
    for state in running:
        doing = Text(label(state.doing, 200), "dim")
        table.add_row(Text(label(state.id), "bold"), _bar(state), state.score, state.age, doing)
    return Group(table, Text(f"{counted(waiting, 'job')} waiting", "dim")) if waiting else Group(table)


def _bar(state: Running) -> ProgressBar:
    colour = "red" if state.failing else "green"
    total = len(state.tests) or None
    return ProgressBar(total, len(state.done), width=16, complete_style=colour, finished_style=colour)
