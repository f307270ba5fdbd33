"""Progress on a terminal: one row for each running job, below the lines printed so far."""

import contextlib
from collections.abc import Iterable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from nightrig.report.progress import Progress, Running
from nightrig.report.text import counted, label, plain


class LiveProgress(Progress):
    def __init__(self, job_ids: Iterable[str]) -> None:
        super().__init__(job_ids)
        self._console = Console(stderr=True)

    def _print(self, text: str, style: str = "") -> None:
        with contextlib.suppress(OSError):
            self._console.print(Text(plain(text), style), soft_wrap=True)

    def _table(self) -> Group:
        # Without our lock: rich calls this holding its own, and `_print` takes the two in the other order.
        running = list(self._running.values())
        columns = [Column(no_wrap=True) for _ in range(4)]
        table = Table.grid(*columns, Column(no_wrap=True, ratio=1), padding=(0, 1), expand=True)
        for state in running[: max(1, self._console.height - 4)]:
            doing = Text(label(state.doing, 200), "dim")
            table.add_row(Text(label(state.id), "bold"), _bar(state), state.score, state.age, doing)
        waiting = [Text(f"{counted(len(self._waiting), 'job')} waiting", "dim")] if self._waiting else []
        return Group(table, *waiting)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        if not self._console.is_interactive:
            with super().shown():
                yield
            return
        with Live(console=self._console, get_renderable=self._table, transient=True, redirect_stdout=False):
            yield


def _bar(state: Running) -> ProgressBar:
    colour = "red" if state.failing else "green"
    total = len(state.tests) or None
    return ProgressBar(total, len(state.done), width=16, complete_style=colour, finished_style=colour)
