"""The verdict of a whole run."""

from collections import Counter
from collections.abc import Iterable

from nightrig.errors import ExitCode
from nightrig.values.result import JobResult, RunResult, Verdict


def judge_run(
    id: str,
    jobs: Iterable[JobResult],
    *,
    started: str = "",
    cancelled: bool = False,
    location: str = "",
    notes: Iterable[str] = (),
) -> RunResult:
    results = tuple(jobs)
    counts: Counter[str] = Counter()
    for job in results:
        counts.update(job.counts)
    verdicts = {job.verdict for job in results}
    verdict: Verdict = "pass" if verdicts == {"pass"} and not cancelled else "error"
    return RunResult(
        id=id,
        verdict="fail" if "fail" in verdicts else verdict,
        counts=dict(counts),
        started=started,
        cancelled=cancelled,
        location=location,
        notes=tuple(notes) if results else (*notes, "this run has no jobs"),
        jobs=results,
    )


def exit_code(run: RunResult) -> ExitCode:
    if run.cancelled:
        return ExitCode.CANCELLED
    return {"pass": ExitCode.PASS, "fail": ExitCode.TESTS_FAILED, "error": ExitCode.INFRASTRUCTURE}[
        run.verdict
    ]
