"""Judged runs for the reports' tests."""

from collections import Counter

from nightrig.values.events import Crash, Result, Table
from nightrig.values.result import (
    FAILING,
    Change,
    Comparison,
    Group,
    JobResult,
    Night,
    RunResult,
    TestResult,
)

HOSTILE = (
    "</script><script>document.title='owned'</script>",
    "<img src=x onerror=\"document.title='owned'\">",
    "<!--<script>",
    "]]>&amp;&#27;\"'",
    "::error::owned",
    "a\n  ::add-mask::owned\r::stop-commands::x",
    "a ##[error]owned ###[group]",
    "\x1b[2J\x1b]0;owned\x07\x9b31m\x7f",
    "a\0b\ufffe\uffff\u2028\u202e\u200b",
    "```\n# heading\n| a | b |\n[link](http://example.invalid) ![i](x) @someone `",
    "[bold red]x[/] :smile: {{ 7 * 7 }} $(echo owned) `echo owned` !! \\",
    "--help",
    "测试 é 🙂",
)


def job_of(id, tests, **fields):
    failing = [test for test in tests if test.outcome in FAILING]
    red = any(test.status != "known" for test in failing)
    defaults = {
        "axes": {"device": "cpu", "torch": "2.13.0", "suite": id},
        "verdict": "fail" if red else "pass",
        "counts": dict(Counter(test.outcome for test in tests)),
    }
    return JobResult(id, tests=tuple(tests), **defaults | fields)


def run_of(*jobs, **fields):
    verdicts = {job.verdict for job in jobs}
    verdict = next((verdict for verdict in ("fail", "error") if verdict in verdicts), "pass")
    counts = dict(sum((Counter(job.counts) for job in jobs), Counter()))
    defaults = {"id": "20260105-020000-ab12", "verdict": verdict, "started": "2026-01-05T02:00:00Z"}
    return RunResult(counts=counts, jobs=jobs, **defaults | fields)


def passing(number):
    return [TestResult(f"test_ops.py::test_add[{n}]", "passed", "", 0.01) for n in range(number)]


def night():
    """One of everything that a report shows."""
    tests = [
        *passing(20),
        TestResult(
            "test_ops.py::test_old", "failed", "no fft", status="known", reason="FFT is not written yet"
        ),
        TestResult(
            "test_ops.py::TestNorm::test_layer_norm[a b]",
            "failed",
            "AssertionError: Tensor-likes are not close!\nMismatched elements: 3",
            0.5,
            "new",
            detail="Traceback: layer_norm differs",
            output="printed by layer_norm",
            since="20260104-020000-aa11",
        ),
        TestResult("test_ops.py::test_conv", "crashed", "SIGSEGV", 1.5, "new", crash="1-001"),
        TestResult("test_ops.py::test_mended", "passed", "", status="fixed", reason="wrong stride"),
        TestResult(
            "test_ops.py::test_race",
            "flaky",
            "",
            status="flaky",
            earlier=(Result("test_ops.py::test_race", "failed", 0.1, "lost the race", "Traceback: race"),),
        ),
        TestResult("test_ops.py::test_two_chips", "skipped", "needs two chips"),
    ]
    groups = (
        Group("device", (tests[20].id,), "no fft", "unsupported operator"),
        Group(
            "numerics",
            (tests[21].id,),
            "not close",
            "accuracy",
            "Compare the kernel.",
            1,
            "only on the device",
        ),
        Group("crash", (tests[22].id,), "SIGSEGV in conv_kernel", new=1, culprit="torch 2.14.0.dev20260104"),
    )
    crash = Crash(
        "1-001", "SIGSEGV", "conv", tests[22].id, False, "in test_conv", "#0 conv_kernel", "core.zst"
    )
    comparison = Comparison(
        "20260104-020000-aa11",
        (Change("torch", "2.14.0.dev20260104", "2.14.0.dev20260105"),),
        ("test_ops.py::test_gone",),
        ("test_ops.py::test_two_chips",),
        tuple(
            Night(f"2026010{n}-020000-aa11", "pass", f"2.14.0.dev2026010{n}", 25, n % 2) for n in range(1, 5)
        ),
    )
    broken = job_of(
        "sim-nightly-ops",
        tests,
        axes={"device": "sim", "torch": "nightly", "suite": "ops"},
        torch="2.14.0.dev20260105",
        simulated=True,
        duration=75,
        groups=groups,
        crashes=(crash,),
        comparison=comparison,
        tables=(Table("Speed", ("model", "speed-up"), (("resnet18", "3.1x"), ("bert", "0.9x"))),),
        notes=("isolates packages, not the machine",),
    )
    green = job_of("cpu-2.13.0-ops", passing(5), axes={"device": "cpu", "torch": "2.13.0", "suite": "ops"})
    lost = job_of(
        "npu-nightly-timm",
        [],
        axes={"device": "npu", "torch": "nightly", "suite": "timm"},
        verdict="error",
        reasons=("never reported",),
        reproducible=False,
    )
    return run_of(green, lost, broken, location="s3://bucket/nightly/20260105-020000-ab12")


def saturated(text):
    """A run with `text` wherever a job or a user can put text."""
    tests = [
        TestResult(text, "crashed", text, 1, "new", text, text, text, text, text),
        TestResult(f"{text}::known", "failed", text, status="known", reason=text),
        TestResult(f"a.py::fixed[{text}]", "passed", text, status="fixed", reason=text),
        TestResult(f"{text}flaky", "flaky", text, earlier=(Result(text, "failed", 0, text, text, text),)),
    ]
    trend = (Night(text, "fail", text, 1, 1),)
    job = job_of(
        "job",
        tests,
        axes={"device": text, "suite": text, f"x{text}": text},
        reasons=(text,),
        notes=(text,),
        torch=text,
        facts={text: text},
        groups=(Group("crash", (text,), text, text, text, 1, "", text),),
        crashes=(
            Crash(text, text, text, text, False, text, text, text, text),
            Crash("stray", text, text, text),
        ),
        tables=(Table(text, (text, text), ((text, text), (text,))),),
        comparison=Comparison(text, (Change(text, text, text),), (text,), (text,), trend),
    )
    return run_of(job, job_of(f"other{text}", passing(1)), notes=(text,), location=f"runs/{text}")
