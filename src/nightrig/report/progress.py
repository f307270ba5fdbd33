"""Shows what a run is doing, on stderr: a live table on a terminal, and occasional lines in a pipe."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nightrig.report import github
from nightrig.report.findings import job_name, job_tally
from nightrig.report.text import counted, decoded_id, elapsed, headline, label, plain
from nightrig.values.events import Begin, Check, Collected, Event, Infrastructure, Problem, Result, Start
from nightrig.values.result import CHECK_PREFIX, FAILING, JobResult

if TYPE_CHECKING:
    from rich.console import RenderableType

import time
from dataclasses import dataclass, field


@dataclass
class _JobProgress:
    """Holds how far one running job has got."""

    id: str
    started: float = field(default_factory=time.monotonic)
    doing: str = ""
    control: bool = False
    tests: set[str] = field(default_factory=set)
    done: set[str] = field(default_factory=set)
    failing: set[str] = field(default_factory=set)
    announced: int = 0

    @property
    def score(self) -> str:
        if not self.tests:
            return ""
        done = f"{len(self.done):,}/{max(len(self.tests), len(self.done)):,}"
        return f"{done}, {len(self.failing):,} failing" if self.failing else done

    @property
    def age(self) -> str:
        return elapsed(time.monotonic() - self.started)


HEARTBEAT = 60.0
"""Seconds between the lines that tell a pipe's reader that a job is still going."""

_FAILURES = 20
_STYLES = {"pass": "green", "fail": "red", "error": "yellow"}


class Progress:
    """Receives steps and events from any thread, and shows them. An event is cheap: another thread draws."""

    def __init__(self, job_ids: Iterable[str]) -> None:
        self._waiting = set(job_ids)
        self._running: dict[str, _JobProgress] = {}
        self._lock = threading.RLock()
        self._above_table: Callable[[str, str], None] | None = None

    def say(self, text: str) -> None:
        with self._lock:
            self._print(text)

    def step(self, job: str, text: str) -> None:
        with self._lock:
            state = self._state(job)
            if state.doing != text:
                state.doing = text
                self._print(f"{job}: {text}", "dim")

    def event(self, job: str, event: Event) -> None:
        with self._lock:
            state = self._state(job)
            match event:
                case Start():
                    state.doing = decoded_id(event.id)
                case Begin():
                    state.control = event.purpose == "control"
                case _ if state.control:
                    pass
                case Result():
                    self._result(state, event)
                case Collected():
                    state.tests.update(event.tests)
                case Check():
                    self._failure(state, f"ERROR {CHECK_PREFIX}{label(event.name)}", event.message)
                case Problem() | Infrastructure():
                    self._failure(state, "PROBLEM", event.message)

    def finish(self, result: JobResult, log: Path) -> None:
        outcome = f"{job_tally(result)} in {elapsed(result.duration)}"
        line = f"{result.verdict.upper()} {job_name(result)}: {outcome}"
        with self._lock:
            self._waiting.discard(result.id)
            self._running.pop(result.id, None)
            self._print(line, _STYLES[result.verdict])
            if github.active():
                self._write(github.folded_log(result, log))

    def _state(self, job: str) -> _JobProgress:
        if job not in self._running:
            self._waiting.discard(job)
            self._running[job] = _JobProgress(job)
        return self._running[job]

    def _result(self, state: _JobProgress, result: Result) -> None:
        state.done.add(result.id)
        if result.outcome not in FAILING:
            state.failing.discard(result.id)
        elif result.id not in state.failing:
            state.failing.add(result.id)
            self._failure(state, f"{result.outcome.upper()} {label(decoded_id(result.id))}", result.message)

    def _failure(self, state: _JobProgress, what: str, message: str) -> None:
        state.announced += 1
        if state.announced <= _FAILURES:
            self._print(" - ".join(filter(None, [f"{state.id}: {what}", headline(message, 160)])), "red")
        elif state.announced == _FAILURES + 1:
            self._print(f"{state.id}: further failures are shown only in the summary", "dim")

    def _print(self, text: str, style: str = "") -> None:
        if self._above_table:
            self._above_table(plain(text), style)
        else:
            self._write(plain(text) + "\n")

    def _write(self, text: str) -> None:
        # A reader that went away, as `| head` does, must not end the run.
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()

    def _beat(self, stopped: threading.Event) -> None:
        while not stopped.wait(HEARTBEAT):
            with self._lock:
                for state in self._running.values():
                    parts = [f"running for {state.age}", state.score, label(state.doing, 160)]
                    self._print(f"{state.id}: {'; '.join(filter(None, parts))}")

    @contextlib.contextmanager
    def _with_heartbeat(self) -> Iterator[None]:
        stopped = threading.Event()
        heart = threading.Thread(target=self._beat, args=(stopped,), name="heartbeat", daemon=True)
        heart.start()
        try:
            yield
        finally:
            stopped.set()
            heart.join()

    @contextlib.contextmanager
    def _with_table(self) -> Iterator[None]:
        """Shows one row for each running job, below the lines printed so far."""
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        console = Console(stderr=True)

        def draw() -> "RenderableType":
            # This takes no lock: rich calls it with its own lock held, so taking ours could deadlock.
            rows = max(1, console.height - 4)
            return _live_table(list(self._running.values())[:rows], len(self._waiting))

        def print_above(text: str, style: str) -> None:
            with contextlib.suppress(OSError):
                console.print(Text(text, style), soft_wrap=True)

        with Live(console=console, get_renderable=draw, transient=True, redirect_stdout=False):
            self._above_table = print_above
            yield

    def shown(self) -> contextlib.AbstractContextManager[None]:
        terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not github.active()
        return self._with_table() if terminal else self._with_heartbeat()


def _live_table(running: list[_JobProgress], waiting: int) -> "RenderableType":
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(no_wrap=True) for _ in range(4)]
    table = Table.grid(*columns, Column(no_wrap=True, ratio=1), padding=(0, 1), expand=True)
    for job in running:
        colour = "red" if job.failing else "green"
        bar = ProgressBar(
            len(job.tests) or None, len(job.done), 16, complete_style=colour, finished_style=colour
        )
        table.add_row(
            Text(label(job.id), "bold"), bar, job.score, job.age, Text(label(job.doing, 200), "dim")
        )
    return Group(table, Text(f"{counted(waiting, 'job')} waiting", "dim")) if waiting else table


@contextlib.contextmanager
def display(job_ids: Iterable[str]) -> Iterator[Progress]:
    """Shows progress for these jobs while the block runs."""
    progress = Progress(job_ids)
    with progress.shown():
        yield progress


class StepsOnly(Progress):
    """Shows steps, but no test results. It is for commands in which a failure is only an answer."""

    def __init__(self, shown: Progress) -> None:
        super().__init__(())
        self._shown = shown

    def say(self, text: str) -> None:
        self._shown.say(text)

    def step(self, job: str, text: str) -> None:
        self._shown.say(f"      {text}")

    def event(self, job: str, event: Event) -> None:
        pass
