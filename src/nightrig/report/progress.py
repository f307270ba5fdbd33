"""What a run is doing, on stderr: a live table on a terminal, sparse lines in a pipe."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from nightrig.report import github
from nightrig.report.findings import job_name, job_tally
from nightrig.report.running import Running
from nightrig.report.text import elapsed, headline, label, plain
from nightrig.values.events import Begin, Check, Collected, Event, Infrastructure, Problem, Result, Start
from nightrig.values.result import CHECK_PREFIX, FAILING, JobResult

HEARTBEAT = 60.0
"""Seconds between the lines that tell a pipe's reader that a job is still going."""

_FAILURES = 20
_STYLES = {"pass": "green", "fail": "red", "error": "yellow"}


class Progress:
    """Any thread may call it. An event costs a few set operations: drawing has its own thread."""

    def __init__(self, job_ids: Iterable[str]) -> None:
        self._waiting = set(job_ids)
        self._running: dict[str, Running] = {}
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
                    state.doing = event.id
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

    def _state(self, job: str) -> Running:
        if job not in self._running:
            self._waiting.discard(job)
            self._running[job] = Running(job)
        return self._running[job]

    def _result(self, state: Running, result: Result) -> None:
        state.done.add(result.id)
        if result.outcome not in FAILING:
            state.failing.discard(result.id)
        elif result.id not in state.failing:
            state.failing.add(result.id)
            self._failure(state, f"{result.outcome.upper()} {label(result.id)}", result.message)

    def _failure(self, state: Running, what: str, message: str) -> None:
        state.announced += 1
        if state.announced <= _FAILURES:
            self._print(" - ".join(filter(None, [f"{state.id}: {what}", headline(message, 160)])), "red")
        elif state.announced == _FAILURES + 1:
            self._print(f"{state.id}: further failures are left for the summary", "dim")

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
        from nightrig.report.live import live_table

        with live_table(self._running, self._waiting) as self._above_table:
            yield

    def shown(self) -> contextlib.AbstractContextManager[None]:
        terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not github.active()
        return self._with_table() if terminal else self._with_heartbeat()


@contextlib.contextmanager
def display(job_ids: Iterable[str]) -> Iterator[Progress]:
    progress = Progress(job_ids)
    with progress.shown():
        yield progress
