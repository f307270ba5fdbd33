"""Makes the inputs of PyTorch's action `cross-repo-ci-relay-callback` for a night, with a triage verdict.

The verdict is public, and may blame someone else. So it follows only from nightrig's experiments, and never
from a rule's guess.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from nightrig import __version__
from nightrig.report import explanations, findings
from nightrig.report.findings import FailureGroup
from nightrig.report.text import counted, decoded_id, headline, without_mentions
from nightrig.values.result import FAILING, PASSING, JobResult, RunResult

_Category = Literal["upstream", "backend", "infra", "flake", "unknown"]
_VERDICT_BYTES = 16 * 1024
"""The relay drops a larger verdict. It measures JSON in which each character outside ASCII is escaped."""
_EVIDENCE = 10
_CULPRIT = re.compile(r"(torch|backend source): last good ")
"""Matches a culprit that was proved for all new failures of its group."""
_FIRST_BAD_COMMIT = re.compile(r"/pytorch/pytorch/compare/[0-9a-f]{40}\.\.\.([0-9a-f]{40})$")


class _Blame(NamedTuple):
    category: _Category
    reason: str
    is_sure: bool = True
    commit: str = ""


def callbacks(run: RunResult, commits: Mapping[str, str]) -> list[dict[str, str]]:
    """Returns the action's inputs for each device and commit. `commits` has torch's commit for each job.

    Only jobs on a nightly torch count. One whose commit is not known counts in each callback of its device.
    """
    nightly = [
        job for job in run.jobs if ".dev" in job.torch or job.axes.get("torch", "").startswith("nightly")
    ]
    found = []
    for device in dict.fromkeys(job.axes.get("device", "") for job in nightly):
        jobs = [job for job in nightly if job.axes.get("device", "") == device]
        tested = list(dict.fromkeys(commits[job.id] for job in jobs if commits.get(job.id)))
        for commit in tested:
            name = device if len(tested) == 1 else f"{device}-{commit[:7]}"
            own = [job for job in jobs if commits.get(job.id, "") in ("", commit)]
            found.append(_callback(name, commit, own))
    return found


def _callback(name: str, commit: str, jobs: Sequence[JobResult]) -> dict[str, str]:
    counts: Counter[str] = Counter()
    for job in jobs:
        counts.update(job.counts)
    passed = sum(counts[outcome] for outcome in (*PASSING, "flaky"))
    failed, total = sum(counts[outcome] for outcome in FAILING), counts.total()
    results = {"passed": passed, "failed": failed, "skipped": total - passed - failed, "total": total}
    red = [job for job in jobs if job.verdict != "pass"]
    return {
        "job-name": name,
        "event-type": "nightly",
        "delivery-id": commit,
        "status": "completed",
        "conclusion": "failure" if red else "success",
        "test-results": json.dumps(results),
        "triage-verdict": _verdict(red) if red else "",
    }


def _verdict(jobs: Sequence[JobResult]) -> str:
    """Returns the verdict as JSON. It names a category only if all failures agree on it."""
    groups = [group for job in jobs for group in findings.view(job).new]
    blames = [*map(_blame_of_group, groups), *filter(None, map(_blame_of_job, jobs))]
    categories = Counter(blame.category for blame in blames)
    category = next(iter(categories)) if len(categories) == 1 else "unknown"
    reasons = Counter((blame.category, blame.reason) for blame in blames)
    summary = " ".join(
        f"{counted(count, 'cause')} ({kind}): {reason}." for (kind, reason), count in reasons.most_common(5)
    )
    is_sure = all(blame.is_sure for blame in blames)
    verdict: dict[str, object] = {
        "schema_version": 1,
        "category": category,
        "confidence": "low" if category == "unknown" else "high" if is_sure else "medium",
        "summary": _text(summary, 1000) or "The job did not pass.",
        "analyzer": {"name": "nightrig", "version": __version__},
    }
    if category == "upstream" and len(suspects := {blame.commit for blame in blames}) == 1 and all(suspects):
        reason = (
            "The commit of the first bad nightly. The cause is one of the commits since the last good one."
        )
        verdict["suspected_upstream"] = {"commit": suspects.pop(), "reason": reason}
    evidence = [_evidence(group) for group in groups[:_EVIDENCE]]
    while len(text := json.dumps(verdict | {"evidence": evidence})) > _VERDICT_BYTES:
        evidence.pop()
    return text


def _blame_of_group(group: FailureGroup) -> _Blame:
    explained = explanations.of_tests(group.job, group.tests)
    kinds = {each.kind for each in explained}
    is_for_all = len(explained) == len(group.tests)
    culprit = _CULPRIT.match(group.group.culprit)
    if kinds == {"operator"}:
        # This comes before a bisection: a new torch may only have begun to call a kernel that was wrong.
        operators = sorted({name for each in explained for name in each.operators})
        return _Blame("backend", f"the tests pass when {', '.join(operators)} runs on the CPU", is_for_all)
    if culprit and "operator" not in kinds:
        reason = f"a bisection found {group.group.culprit}"
        if culprit[1] != "torch":
            return _Blame("backend", reason)
        commit = _FIRST_BAD_COMMIT.search(group.group.culprit)
        needs_no_device = group.job.axes.get("device") == "cpu" or group.control == "fails on CPU too"
        is_sure = needs_no_device or kinds == {"cpu_too"}
        return _Blame("upstream", reason, is_sure, commit[1] if commit else "")
    if kinds == {"flaky"}:
        return _Blame("flake", "the tests pass in some of their reruns", is_for_all)
    control = f" ({group.control})" if group.control else ""
    return _Blame("unknown", f"no experiment has shown what is at fault{control}")


def _blame_of_job(job: JobResult) -> _Blame | None:
    """Returns the blame for what is wrong with a job apart from its failed tests."""
    if job.verdict == "error":
        return _Blame("infra", "a job gave no answer", is_sure=False)
    return _Blame("unknown", "a job failed for another reason than a test") if job.reasons else None


def _evidence(group: FailureGroup) -> dict[str, str]:
    test = group.tests[0]
    fields = {"job": group.job.id, "test": decoded_id(test.id), "excerpt": group.group.signature}
    return {name: text for name, value in fields.items() if (text := _text(value, 200))}


def _text(text: str, limit: int) -> str:
    return without_mentions(headline(text, limit))[:limit].strip()
