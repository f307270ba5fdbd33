"""Shows which suites or models work on which device, as a Markdown table for a README."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal

from nightrig.report.findings import partial_text
from nightrig.report.markup import escape, table
from nightrig.values.result import CHECK_PREFIX, FAILING, JobResult, RunResult, TestResult

_TORCHBENCH = re.compile(r"::TestBenchmark::test_(\w+?)_(?:train|eval|example|check_device)_[a-z0-9]+$")
_TRANSFORMERS = re.compile(r"(?:^|/)models/(\w+)/test_\w+\.py(?:::|$)")
_NOT_A_MODEL = re.compile(r"[\d.]*|True|False|None|cpu|cuda|npu|xpu|b?float\d+|[bf][fp]\d+|train|eval")
_LEGEND = (
    "Tests that pass, of those that ran. Known failures count as failures, "
    "and a test that passed without using the device is left out. "
    "⚠️ marks a job that is incomplete or has a fault of its own."
)


def support_table(run: RunResult, by: Literal["suite", "model"] = "suite") -> str:
    titles = columns(run.jobs)
    cells: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for job in run.jobs:
        doubtful = bool(job.reasons) or job.partial or any(t.id.startswith(CHECK_PREFIX) for t in job.tests)
        for row, counts in _by_suite(job) if by == "suite" else _by_model(job):
            cells[row][titles[job.id]].update(counts, doubtful=doubtful)
    if not cells:
        return "No test of this run names a model: use `--support suite`.\n" if by == "model" else ""
    names = [name for name in dict.fromkeys(titles.values()) if any(name in row for row in cells.values())]
    rows = [
        [escape(row), *(_cell(cells[row].get(name)) for name in names)]
        for row in sorted(cells, key=str.casefold)
    ]
    legend = f"{_LEGEND} {partial}." if (partial := partial_text(run)) else _LEGEND
    return f"{table([by.capitalize(), *map(escape, names)], rows)}\n\n{legend}\n"


def columns(jobs: tuple[JobResult, ...]) -> dict[str, str]:
    """Returns each job's column title: its device, and the axes that vary on that device."""
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for job in jobs:
        for axis, value in job.axes.items():
            values[job.axes.get("device", ""), axis].add(value)

    def column(job: JobResult) -> str:
        device = job.axes.get("device", "")
        varying = [f"{a} {v}" for a, v in job.axes.items() if a != "suite" and len(values[device, a]) > 1]
        return ", ".join([(device or "other") + (" (simulated)" if job.simulated else ""), *varying])

    return {job.id: column(job) for job in jobs}


def _by_suite(job: JobResult) -> Iterator[tuple[str, Mapping[str, int]]]:
    counts = Counter(job.counts)
    for test in job.tests:
        if _passed_without_device(test):
            counts.update({test.outcome: -1, "off_device": 1})
    yield job.axes.get("suite", job.id), counts


def _by_model(job: JobResult) -> Iterator[tuple[str, Mapping[str, int]]]:
    for test in job.tests:
        if model := model_of(test.id, job.axes.get("device", "")):
            yield model, {"off_device" if _passed_without_device(test) else test.outcome: 1}


def _passed_without_device(test: TestResult) -> bool:
    return test.used_device is False and test.outcome in ("passed", "xpassed", "flaky")


def model_of(test: str, device: str = "") -> str:
    """Returns the model that a TorchBench, transformers or timm test id names, or else nothing."""
    if test.startswith(CHECK_PREFIX):
        return ""
    name, _, parameters = test.partition("[")
    if found := _TORCHBENCH.search(name) or _TRANSFORMERS.search(name):
        return found[1]
    if "model" not in name.rpartition("/")[2].lower():
        return ""
    words = parameters.removesuffix("]").split("-")
    return "-".join(word for word in words if word != device and not _NOT_A_MODEL.fullmatch(word))


def _cell(counts: Counter[str] | None) -> str:
    if counts is None:
        return "-"
    passed = counts["passed"] + counts["xpassed"] + counts["flaky"]
    ran = passed + counts["xfailed"] + sum(counts[outcome] for outcome in FAILING)
    if not ran:
        if counts["off_device"]:
            return "not on the device"
        return "⚠️ no result" if counts["doubtful"] else "skipped"
    mark = "⚠️" if counts["doubtful"] else "✅" if passed == ran else "🟡" if passed else "❌"
    return f"{mark} {passed:,}/{ran:,}"
