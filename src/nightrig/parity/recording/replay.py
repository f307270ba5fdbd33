"""Runs a replay, shows its progress, and writes its CSV files and summary."""

import csv
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from nightrig.parity.exits import CannotCheckError, ParityExitCode, printable, say
from nightrig.parity.recording.journal import (
    FAILURES,
    INCOMPARABLE,
    NOT_RUN,
    PASSED,
    SKIPPED,
    STATUSES,
    ReplayJournal,
    ReplayResult,
    ReplaySettings,
    open_journal,
)
from nightrig.parity.recording.recorded_calls import RecordedCall, Recording
from nightrig.parity.recording.workers import ReplayChip, WorkerPool


def replay(
    recording: Recording, settings: ReplaySettings, chips: list[ReplayChip], *, resume: bool
) -> ParityExitCode:
    """Checks every call of the recording that has no result yet, and returns the exit code."""
    if not recording.calls:
        raise CannotCheckError("the recording holds no call, so nothing was compared")
    with open_journal(recording, settings, resume=resume) as journal:
        try:
            check_remaining(recording, settings, chips, journal)
        except KeyboardInterrupt:
            say(f"to continue, repeat the command with --resume {settings.out}")
            raise
        finally:
            rows = [
                (call, journal.results.get(at, ReplayResult(NOT_RUN)))
                for at, call in enumerate(recording.calls)
            ]
            write_tables(rows, settings.out)
    print("\n".join(summary(rows)))
    say(f"wrote {settings.out / 'results.csv'} and details.csv")
    if recording.truncated:
        say("the recording reached its limit, so the program's later calls are not in it")
    return exit_code({result.status for _, result in rows}, settings)


def check_remaining(
    recording: Recording, settings: ReplaySettings, chips: list[ReplayChip], journal: ReplayJournal
) -> None:
    remaining = {}
    for index, call in enumerate(recording.calls):
        if index in journal.results:
            continue
        if call.devices() - ({"cpu"} if settings.mixed else set()):
            remaining[index] = call
        else:
            journal.add(index, ReplayResult(SKIPPED, "the program ran it on the CPU"))
    failed = sum(result.status in FAILURES for result in journal.results.values())
    progress = ReplayProgress(len(recording.calls), len(journal.results), failed)
    try:
        with closing(WorkerPool(chips, settings, progress.warn).run(remaining)) as results:
            for index, result in results:
                journal.add(index, result)
                progress.advance(result.status in FAILURES)
    finally:
        progress.clear()


def exit_code(statuses: set[str], settings: ReplaySettings) -> ParityExitCode:
    if statuses.intersection(FAILURES):
        return ParityExitCode.FAILED
    if NOT_RUN in statuses:
        raise CannotCheckError(
            f"no chip is usable. When one works again, continue with --resume {settings.out}"
        )
    if PASSED not in statuses:
        raise CannotCheckError("no call could be compared, so nothing is known about the device")
    return ParityExitCode.PASS


WIDTH = 24


class ReplayProgress:
    """A progress bar on stderr. Without a terminal, it prints a line after every tenth of the calls."""

    def __init__(self, total: int, done: int, failed: int) -> None:
        self.total, self.done, self.failed = total, done, failed
        self.resumed, self.started = done, time.monotonic()
        self.live = sys.stderr.isatty()
        self.draw()

    def advance(self, failed: bool) -> None:
        self.done += 1
        self.failed += failed
        if self.live or self.done * 10 // self.total != (self.done - 1) * 10 // self.total:
            self.draw()

    def draw(self) -> None:
        bar = ("#" * (WIDTH * self.done // self.total)).ljust(WIDTH, "-")
        line = f"[{bar}] {self.done}/{self.total} calls, {self.failed} failed"
        if self.resumed < self.done < self.total:
            left = (time.monotonic() - self.started) / (self.done - self.resumed) * (self.total - self.done)
            line += f", {int(left // 60)}:{int(left % 60):02} left"
        if self.live:
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)

    def warn(self, text: str) -> None:
        self.clear()
        say(text)

    def clear(self) -> None:
        if self.live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


Rows = Sequence[tuple[RecordedCall, ReplayResult]]

RESULT_COLUMNS = ("call", "phase", "status", "operator", "where", "inputs", "values", "chip", "message")
DETAIL_COLUMNS = (
    *("call", "phase", "tensor", "dtype", "shape", "status"),
    *("error", "cpu error", "error / allowed", "wrong elements", "message"),
)
_SHOWN_TENSORS = 8


def write_tables(rows: Rows, folder: Path) -> None:
    results = (
        (
            call.name,
            call.phase,
            result.status,
            call.op,
            call.where,
            *inputs(call),
            result.chip,
            message_of(result),
        )
        for call, result in rows
    )
    write_csv(folder / "results.csv", RESULT_COLUMNS, results)
    details = ((call.name, call.phase, *detail) for call, result in rows for detail in result.details)
    write_csv(folder / "details.csv", DETAIL_COLUMNS, details)


def message_of(result: ReplayResult) -> str:
    """Returns the result's message, which also says if the backend ran the call on the CPU."""
    return "; ".join(filter(None, [result.message, *(f"CPU fallback: {each}" for each in result.fallbacks)]))


def inputs(call: RecordedCall) -> tuple[str, str]:
    """Returns a call's tensors as text, and whether their values are `real` or `drawn`."""
    tensors = call.tensors()
    shown = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors[:_SHOWN_TENSORS]]
    more = [f"and {len(tensors) - len(shown)} more"] if len(tensors) > len(shown) else []
    return " ".join(shown + more), "drawn" if any(tensor.quantiles for tensor in tensors) else "real"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to read UTF-8.
        csv.writer(file).writerows([csv_cell(text) for text in row] for row in (columns, *rows))
    partial.replace(path)


def csv_cell(text: str) -> str:
    """Returns `text` as one line that a spreadsheet does not treat as a formula."""
    line = printable(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def summary(rows: Rows) -> list[str]:
    """Returns the lines that name failed and uncompared operators and CPU fallbacks, then the totals."""
    by_operator: defaultdict[tuple[str, str], list[tuple[RecordedCall, ReplayResult]]] = defaultdict(list)
    for call, result in rows:
        by_operator[call.op, call.phase].append((call, result))
    lines = []
    for (op, phase), checked_calls in by_operator.items():
        for status in FAILURES:
            if failed := [(call, result) for call, result in checked_calls if result.status == status]:
                call, result = failed[0]
                chips = ", ".join(sorted({result.chip for _, result in failed}))
                lines.append(
                    f"{status}: {op} ({phase}), {len(failed)} of {len(checked_calls)} calls, on chip {chips}"
                )
                place = f" at {call.where}" if call.where else ""
                lines.append(f"  first {call.name}{place}: {result.message[:400]}")
    checked = {call.op for call, result in rows if result.status in (PASSED, *FAILURES)}
    if never := {call.op for call, result in rows if result.status == INCOMPARABLE} - checked:
        lines.append(f"never compared: {', '.join(sorted(never))[:1000]}")
    lines += [
        f"fell back to the CPU: {text}"
        for text in sorted({text for _, each in rows for text in each.fallbacks})
    ]
    counts = Counter(result.status for _, result in rows)
    totals = {each: f"{counts[each]} {each}" for each in STATUSES if counts[each]}
    if on_cpu := sum(result.status == PASSED and bool(result.fallbacks) for _, result in rows):
        totals[PASSED] += f" ({on_cpu} with a CPU fallback)"
    lines.append(f"{len(rows)} calls: {', '.join(totals.values())}")
    return [f"  {printable(line)}" if line.startswith(" ") else printable(line) for line in lines]
