"""Compares two results of a job, and decides what got worse. `diff` and `run --against` both use it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from nightrig.judge.changes import differences, in_detail
from nightrig.judge.control import cpu_id
from nightrig.judge.coverage import left_out_of
from nightrig.judge.outcomes import is_placeholder
from nightrig.judge.signatures import own_error, without_variation
from nightrig.judge.triage import signature
from nightrig.values.diff import ChangedFailure, JobDiff, SlowerTest, SupportChange
from nightrig.values.job import Axes
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX, FAILING, PASSING, JobResult, TestResult, Verdict, Worsening

SLOWER_FACTOR = 2
SLOWER_SECONDS = 0.5
"""A test is slower if its time grew by both this factor and these seconds."""

_SUPPORT_TABLE = "Operator support: "
_SUPPORTED = "passed"
_FALLS_BACK = "passed (CPU fallback)"


class JobSide(NamedTuple):
    """One side of a comparison. Another tool's JUnit file has no lock."""

    result: JobResult
    lock: Lock | None


def passes(test: TestResult) -> bool:
    return test.ran and (test.outcome in PASSING or test.outcome == "flaky")


def _is_skipped(test: TestResult) -> bool:
    return test.outcome == "skipped" or (not test.ran and test.outcome not in FAILING)


def _fails(test: TestResult) -> bool:
    """Returns whether the test ran and failed, even if that was expected."""
    return test.outcome != "not_run" and not passes(test) and not _is_skipped(test)


def worsening(before: TestResult | None, after: TestResult, *, same_device: bool = True) -> Worsening | None:
    """Returns how a test's result got worse, or None if it did not. `before` is None for an added test."""
    if before and passes(before):
        if not passes(after):
            return "skipped" if _is_skipped(after) else "broken"
        # On one device, use that can no longer be observed is not taken on trust.
        has_left = after.used_device is False or (same_device and after.used_device is None)
        return "left_device" if before.used_device and has_left else None
    if before and _fails(before):
        if _became_a_crash(before, after):
            return "crashed"
        if before.outcome in FAILING:
            # A teardown may be shared with other tests, so this test's failure does not explain its error.
            return "broken" if after.teardown and not before.teardown else None
    if before and before.outcome == "not_run":
        return None
    is_unexpected = after.outcome in FAILING and after.outcome != "not_run" and after.status != "known"
    return "broken" if is_unexpected else None


def _became_a_crash(before: TestResult, after: TestResult) -> bool:
    """Returns whether the test newly crashes or hangs. A dead child process or a poisoned device counts."""
    if after.outcome in ("crashed", "timeout"):
        return before.outcome not in ("crashed", after.outcome)
    had_crash = before.crash or before.outcome in ("crashed", "timeout")
    return after.outcome in FAILING and bool(after.crash) and not had_crash


def was_cut_short(job: JobResult) -> bool:
    """Returns whether an error or a failed set-up check kept some of the job's tests from running."""
    return job.interrupted or any(test.id.startswith(CHECK_PREFIX) for test in job.tests)


def _may_lack(job: JobResult) -> Callable[[str], bool]:
    """Returns a function that says whether a test may exist although the job has no result of it."""
    return (lambda _: True) if was_cut_short(job) else left_out_of(job)


def diff_job(before: JobSide | None, after: JobSide) -> JobDiff:
    """Returns what differs between two results. `before` is None for a job that only one side has."""
    first = before or JobSide(JobResult("", after.result.axes, "pass"), None)
    old_job, new_job = first.result, after.result
    old, new = _tests(first, other=after), _tests(after, other=first)
    same_device = old_job.axes.get("device") == new_job.axes.get("device")
    pairs = [(old[key], test) for key, test in new.items() if key in old]
    only_new = [test for key, test in new.items() if key not in old]
    absent = [test for key, test in old.items() if key not in new]
    was_left_out, is_left_out = _may_lack(old_job), _may_lack(new_job)
    added = [test for test in only_new if test.id.startswith(CHECK_PREFIX) or not was_left_out(test.id)]
    gone = [test for test in absent if not is_left_out(test.id)]

    worse: dict[str, Worsening] = {}
    for then, now in [*pairs, *((None, test) for test in _not_inherited(added, gone, old_job, new_job))]:
        if kind := worsening(then, now, same_device=same_device):
            worse[now.id] = kind
    worse |= {test.id: "vanished" for test in gone if passes(test)}

    def worse_by(kind: Worsening) -> tuple[str, ...]:
        return tuple(test for test in worse if worse[test] == kind)

    support = list(_support_changes(old_job, new_job))
    problems = (*_new_reasons(old_job, new_job), *_new_fallbacks(support))
    verdict: Verdict = "error" if new_job.interrupted or new_job.verdict == "error" else "pass"
    fixed = [now.id for then, now in pairs if _fails(then) and passes(now)]
    fixed += [test.id for test in gone if is_placeholder(test.id) and _is_repaired(test, new_job)]
    return JobDiff(
        id=new_job.id,
        before=old_job.id,
        verdict="fail" if worse or (problems and verdict == "pass") else verdict,
        worse=worse,
        problems=problems,
        broken=worse_by("broken"),
        fixed=tuple(fixed),
        skipped=tuple(now.id for then, now in pairs if _is_skipped(now) and (passes(then) or _fails(then))),
        vanished=tuple(test.id for test in gone if not is_placeholder(test.id)),
        added=tuple(test.id for test in added if not is_placeholder(test.id)),
        left_device=worse_by("left_device"),
        crashed=worse_by("crashed"),
        changed=tuple(_changed_failures(pairs, old_job, new_job)),
        slower=tuple(sorted(_slower(pairs), key=lambda test: test.before - test.after)),
        support_gained=tuple(cell for cell in support if cell.after == _SUPPORTED),
        support_lost=tuple(cell for cell in support if cell.before == _SUPPORTED),
        changes=(
            *(in_detail(first.lock, after.lock) if first.lock and after.lock else ()),
            *(differences(_driver(old_job), _driver(new_job)) if before else ()),
        ),
        notes=tuple(_notes(old_job, new_job)),
    )


def diff_missing_job(before: JobResult) -> JobDiff:
    """Returns the differences for a job that the second side no longer has."""
    tests = [test for test in before.tests if not is_placeholder(test.id)]
    return JobDiff(
        id=before.id,
        before=before.id,
        verdict="fail",
        worse={test.id: "vanished" for test in tests if passes(test)},
        problems=("the second run does not have this job",),
        vanished=tuple(test.id for test in tests),
    )


def _tests(side: JobSide, other: JobSide) -> dict[str, TestResult]:
    """Returns the side's results by id. Beside a CPU job, a test has the id that it has on the CPU."""
    cut_short = was_cut_short(side.result)
    tests = [test for test in side.result.tests if not (cut_short and test.outcome == "not_run")]
    if not (side.lock and other.lock and side.lock.device.type != "cpu" == other.lock.device.type):
        return {test.id: test for test in tests}
    only_on_cpu = {test.id for test in other.result.tests} - {test.id for test in tests}
    by_id: dict[str, TestResult] = {}
    for test in tests:
        key = cpu_id(test.id, side.lock.device.type)
        by_id[key if key in only_on_cpu and key not in by_id else test.id] = test
    return by_id


def _not_inherited(
    added: Sequence[TestResult], gone: Sequence[TestResult], before: JobResult, after: JobResult
) -> Iterator[TestResult]:
    """Yields the added tests, except failures that the first side had under another id.

    Those are a renamed test that fails in the same way, and the tests of a file that could not be collected.
    """
    failures = [test for test in gone if test.outcome in FAILING]
    uncollected = {test.id for test in failures if is_placeholder(test.id)}
    renamed = [signature(test, before.crashes) for test in failures if test.id not in uncollected]
    for test in added:
        if test.outcome not in FAILING:
            continue
        if test.id.partition("::")[0] in uncollected and test.outcome not in ("crashed", "timeout"):
            continue
        if renamed and (cause := signature(test, after.crashes)) in renamed:
            renamed.remove(cause)
            continue
        yield test


def _is_repaired(placeholder: TestResult, job: JobResult) -> bool:
    """Returns whether a set-up check, or the collection of a file, failed before and works in this job."""
    if placeholder.outcome not in FAILING:
        return False
    has_tests = any(test.id.startswith(f"{placeholder.id}::") for test in job.tests)
    return has_tests or placeholder.id.startswith(CHECK_PREFIX)


def _new_reasons(before: JobResult, after: JobResult) -> list[str]:
    """Returns the job's own reasons for not passing that the first side did not have. Errors always count."""
    if after.interrupted or after.verdict == "error":
        return list(after.reasons)
    known = set(map(without_variation, before.reasons))
    return [reason for reason in after.reasons if without_variation(reason) not in known]


def _changed_failures(
    pairs: Sequence[tuple[TestResult, TestResult]], before: JobResult, after: JobResult
) -> Iterator[ChangedFailure]:
    for then, now in pairs:
        if then.outcome in FAILING and now.outcome in FAILING:
            same_cause = signature(then, before.crashes) == signature(now, after.crashes)
            if then.outcome != now.outcome or not same_cause:
                yield ChangedFailure(now.id, _failure_line(then), _failure_line(now))


def _failure_line(test: TestResult) -> str:
    return f"{test.outcome}: " + own_error(test).partition("\n")[0]


def _slower(pairs: Sequence[tuple[TestResult, TestResult]]) -> Iterator[SlowerTest]:
    for then, now in pairs:
        least = max(then.duration * SLOWER_FACTOR, then.duration + SLOWER_SECONDS)
        if now.duration >= least and passes(then) and passes(now):
            yield SlowerTest(now.id, round(then.duration, 3), round(now.duration, 3))


def _support_cells(job: JobResult) -> dict[tuple[str, str, str], str]:
    """Returns each filled cell of the job's operator support tables, by operator, dtype and check."""
    return {
        (row[0], dtype, table.title.removeprefix(_SUPPORT_TABLE)): cell
        for table in job.tables
        if table.title.startswith(_SUPPORT_TABLE)
        for row in table.rows
        for dtype, cell in zip(table.columns[1:], row[1:], strict=False)
        if cell
    }


def _support_changes(before: JobResult, after: JobResult) -> Iterator[SupportChange]:
    old = _support_cells(before)
    for key, cell in _support_cells(after).items():
        if old.get(key, cell) != cell:
            yield SupportChange(*key, old[key], cell)


def _new_fallbacks(support: Sequence[SupportChange]) -> Iterator[str]:
    """Names the operators that have left the device. Their tests still pass, so no result shows it."""
    moved = (cell.operator for cell in support if (cell.before, cell.after) == (_SUPPORTED, _FALLS_BACK))
    for operator in dict.fromkeys(moved):
        yield f"the operator {operator} ran on the device, and now falls back to the CPU"


def _driver(job: JobResult) -> dict[str, str]:
    return {"driver": job.facts.get("driver", "")}


def _notes(before: JobResult, after: JobResult) -> Iterator[str]:
    if not before.id:
        yield "the first run does not have this job"
    for side, job in (("first", before), ("second", after)):
        if job.partial or was_cut_short(job):
            yield f"the {side} side ran only part of its tests, so the others are not compared"


def pair_jobs(before: Mapping[str, Axes], after: Mapping[str, Axes]) -> dict[str, str]:
    """Returns the id of the first run's job to compare with each job of the second run that has one.

    A job's id has its torch and toolkit, which often differ between two releases. So jobs that are left
    are paired by fewer and fewer axes, wherever just one job of each run fits.
    """
    partners = {job: job for job in after if job in before}

    def unpaired(jobs: Mapping[str, Axes], taken: set[str], axes: set[str]) -> dict[object, list[str]]:
        groups: dict[object, list[str]] = {}
        for job in (job for job in jobs if job not in taken):
            groups.setdefault(frozenset(x for x in jobs[job].items() if x[0] in axes), []).append(job)
        return groups

    every = {axis for axes in (*before.values(), *after.values()) for axis in axes}
    steps = [every - {"torch"}, {"device", "suite", "torch"}, {"device", "suite"}]
    if {axes.get("device") for axes in before.values()}.isdisjoint(x.get("device") for x in after.values()):
        steps += [{"suite", "torch"}, {"suite"}]
    for axes in steps:
        old = unpaired(before, set(partners.values()), axes)
        for key, jobs in unpaired(after, set(partners), axes).items():
            if len(jobs) == len(old.get(key, ())) == 1:
                partners[jobs[0]] = old[key][0]
    return partners
