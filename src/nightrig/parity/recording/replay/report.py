"""A replay's two CSV files and its summary."""

import csv
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from nightrig.parity.exits import printable
from nightrig.parity.recording.calls import Call
from nightrig.parity.recording.replay.results import FAILURES, INCOMPARABLE, PASSED, STATUSES, Result

Rows = Sequence[tuple[Call, Result]]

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
            result.message,
        )
        for call, result in rows
    )
    write_csv(folder / "results.csv", RESULT_COLUMNS, results)
    details = ((call.name, call.phase, *detail) for call, result in rows for detail in result.details)
    write_csv(folder / "details.csv", DETAIL_COLUMNS, details)


def inputs(call: Call) -> tuple[str, str]:
    tensors = call.tensors()
    shown = [f"{tensor.dtype}{list(tensor.shape)}" for tensor in tensors[:_SHOWN_TENSORS]]
    more = [f"and {len(tensors) - len(shown)} more"] if len(tensors) > len(shown) else []
    return " ".join(shown + more), "drawn" if any(tensor.quantiles for tensor in tensors) else "real"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w", encoding="utf-8-sig", newline="") as file:  # Excel needs the BOM to read UTF-8.
        csv.writer(file).writerows([cell(text) for text in row] for row in (columns, *rows))
    partial.replace(path)


def cell(text: str) -> str:
    line = printable(text)
    return f"'{line}" if line.startswith(("=", "+", "-", "@")) else line


def summary(rows: Rows) -> list[str]:
    by_operator: defaultdict[tuple[str, str], list[tuple[Call, Result]]] = defaultdict(list)
    for call, result in rows:
        by_operator[call.op, call.phase].append((call, result))
    lines = []
    for (op, phase), own in by_operator.items():
        for status in FAILURES:
            if failed := [(call, result) for call, result in own if result.status == status]:
                call, result = failed[0]
                chips = ", ".join(sorted({result.chip for _, result in failed}))
                lines.append(f"{status}: {op} ({phase}), {len(failed)} of {len(own)} calls, on chip {chips}")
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
    lines.append(
        f"{len(rows)} calls: " + ", ".join(f"{counts[each]} {each}" for each in STATUSES if counts[each])
    )
    return ["  " * line.startswith(" ") + printable(line) for line in lines]
