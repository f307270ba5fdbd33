"""Opens the page of a run with 200,000 tests in headless Chromium, and searches it.

The peer is the target: two seconds to the first paint of the whole page. Also checks that ten times the
results take ten times as long; `judging.py` times a million of them beside junitparser.
"""

import sys
import tempfile
from pathlib import Path

from judging import with_nightrig, write_inputs
from measure import Seconds, medians, row

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))

from nightrig.judge import judge_run
from nightrig.report import write_reports
from nightrig.values.result import Group, TestResult
from support.browser import chromium
from support.example_runs import job_of

TESTS = 200_000
TRACEBACK = "    result = op(sample.input, *sample.args, **sample.kwargs)\n" * 17


def write_run(folder: Path, every: int) -> None:
    """One test in `every` fails, with 1 kB of text and one of 500 causes."""
    tests = []
    for number in range(TESTS):
        id = f"test/test_ops.py::TestCommonNPU::test_reference_op{number}_npu_float32"
        failed = TestResult(id, "failed", f"RuntimeError: no kernel for [{number}]", 0.012, "new", TRACEBACK)
        tests.append(TestResult(id, "passed", "", 0.012) if number % every else failed)
    failing = [test.id for test in tests if test.status]
    groups = tuple(
        Group("device", tuple(failing[n::500]), f"no kernel {n}", new=len(failing) // 500, id=f"cause{n}")
        for n in range(500)
    )
    write_reports(judge_run("run", [job_of("job", tests, groups=groups)]), folder)


def linearity() -> None:
    with tempfile.TemporaryDirectory() as name:
        small, large = Path(name, "small"), Path(name, "large")
        write_inputs(small, 35_000)
        write_inputs(large, 350_000)
        tenth, whole = medians(lambda: with_nightrig(small), lambda: with_nightrig(large), rounds=3)
    row(
        "judge and report 350,000 results, against ten times 35,000",
        whole,
        Seconds(10 * tenth, 10 * tenth.cpu),
        1.25,
    )


def opening() -> None:
    with tempfile.TemporaryDirectory() as name, chromium("chromium") as page:
        folder = Path(name)
        for every in (50, 2):
            write_run(folder, every)
            (seconds,) = medians(lambda: page.open(folder / "report.html"), rounds=3)
            page.press("/", "/")
            page.call("Input.insertText", text="op199999_")
            assert page.texts("#count") == ["1 of 200,000 tests"]
            row(
                f"open report.html: {TESTS:,} tests, {1 / every:.0%} failing (peer: the target)",
                float(seconds),  # The browser's CPU time is not measured.
                2,
                1,
            )


if __name__ == "__main__":
    opening()
    linearity()
