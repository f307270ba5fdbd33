import json
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from nightrig.flow.culprits import BisectedTest, Culprits, with_culprits
from nightrig.judge import judge_run
from nightrig.report.relay import callbacks
from nightrig.repro.culprit import Culprit
from nightrig.values.events import Result
from nightrig.values.explanation import Explanation
from nightrig.values.result import JobResult
from support.judging import attempt, judged, lock_of

GOOD, BAD = "a" * 40, "b" * 40
TORCH = Culprit(
    "torch", "2.14.0.dev1", "2.14.0.dev2", f"https://github.com/pytorch/pytorch/compare/{GOOD}...{BAD}"
)
BACKEND = Culprit("backend source", "abc", "def")


def failed(device="npu", culprit=None, proved="tu", kind="", control="", **errors):
    errors = errors or dict.fromkeys("tu", "ValueError: a")
    tests = {test: Result(test, "failed", message=text) for test, text in errors.items()}
    job = judged(attempt({"p": "passed", "s": "skipped", "x": "xfailed", **tests}), lock_of(device))
    by_test = dict.fromkeys(proved, BisectedTest(culprit.summary())) if culprit else {}
    operators = ("add",) if kind == "operator" else ()
    return replace(
        with_culprits(
            replace(job, groups=tuple(replace(group, control=control) for group in job.groups)),
            Culprits(by_test=by_test),
        ),
        explanations=tuple(Explanation(test=test, kind=kind, operators=operators) for test in errors if kind),
    )


def inputs(*jobs):
    return callbacks(judge_run("run", jobs), {job.id: BAD for job in jobs if job.torch})


LOST = JobResult("npu-nightly-lost", {"device": "npu", "torch": "nightly"}, "error", reasons=("lost",))
PASSED = judged(attempt({"t": "passed"}), lock_of("npu"))
VERDICTS = {
    "no experiment": ([failed()], "unknown", "low"),
    "only the CPU control": ([failed(control="fails on CPU too", kind="cpu_too")], "unknown", "low"),
    "torch, and on the CPU too": ([failed(culprit=TORCH, control="fails on CPU too")], "upstream", "high"),
    "torch, on the device": ([failed(culprit=TORCH)], "upstream", "medium"),
    "torch, for one of two tests": ([failed(culprit=TORCH, proved="t")], "unknown", "low"),
    "torch, for one of two causes": ([failed(culprit=TORCH, t="OSError", v="KeyError")], "unknown", "low"),
    "torch calls a wrong kernel": ([failed(culprit=TORCH, kind="operator")], "backend", "high"),
    "the backend's commit": ([failed(culprit=BACKEND)], "backend", "high"),
    "flaky": ([failed(kind="flaky")], "flake", "high"),
    "a job with no lock": ([PASSED, LOST], "infra", "medium"),
}


@pytest.mark.parametrize("case", VERDICTS)
def test_the_verdict_follows_only_from_experiments(case):
    jobs, category, confidence = VERDICTS[case]
    (callback,) = inputs(*jobs)
    verdict = json.loads(callback["triage-verdict"])
    assert (callback["conclusion"], verdict["category"]) == ("failure", category)
    assert verdict["confidence"] == confidence
    assert verdict.get("suspected_upstream", {}).get("commit") == (BAD if category == "upstream" else None)


def test_each_device_has_one_callback_with_the_inputs_that_the_workflow_hands_over():
    release = judged(attempt({"t": "failed"}), lock_of("npu", {"torch": "2.13.0"}))
    cpu, npu = inputs(failed("cpu"), PASSED, release)
    assert json.loads(cpu["test-results"]) == {"passed": 1, "failed": 2, "skipped": 2, "total": 5}
    assert (npu["job-name"], npu["delivery-id"], npu["conclusion"]) == ("npu", BAD, "success")
    workflow = yaml.safe_load((Path(__file__).parents[2] / ".github/workflows/nightly.yml").read_text())
    (step,) = workflow["jobs"]["relay"]["steps"]
    assert step["with"] == {name: f"${{{{ matrix.callback.{name} }}}}" for name in npu}


HUGE = failed(**{f"{n}{'模' * 300}": f"{'E' * n}Error: @pytorch/all {'🙂' * 300}" for n in range(1, 30)})


def test_a_verdict_stays_within_the_relay_s_limit_and_mentions_nobody():
    text = inputs(HUGE)[0]["triage-verdict"]
    assert json.loads(text)["evidence"] and len(text) <= 16 * 1024 and "@" not in text
