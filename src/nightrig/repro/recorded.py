"""One job of a run that has ended. Only its lock and its events are fetched."""

import datetime
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nightrig.errors import ConfigError, suggest
from nightrig.flow.run_folder import read_plan
from nightrig.judge import judge_job
from nightrig.store import Store
from nightrig.values.base import decode
from nightrig.values.events import Event, parse_events
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan, Planned
from nightrig.values.result import FAILING, JobResult, RunResult
from nightrig.values.rules import Rules

_LISTED = 50


@dataclass(frozen=True)
class Recorded:
    store: Store
    plan: Plan
    lock: Lock
    events: list[Event]
    result: JobResult
    """Judged without a baseline or history."""

    @property
    def day(self) -> datetime.date:
        return _day(self.plan)

    @property
    def runtime(self) -> str:
        """As its attempts name it; a job that never started has only what the run asked for."""
        return self.result.facts.get("runtime", "").partition(",")[0] or self.plan.runtime or "auto"

    def require(self, tests: Sequence[str]) -> None:
        ids = {test.id for test in self.result.tests}
        for test in tests:
            if test not in ids:
                raise ConfigError(f"{self.lock.job} has no test {test!r}; {_nearest(test, self.result)}")


def read_job(store: Store, plan: Plan, job: str) -> Recorded:
    planned = _planned(plan, job)
    lock = read_lock(store, planned.id)
    if lock is None:
        why = planned.error or "it is another tool's JUnit file, or its files were not uploaded"
        raise ConfigError(f"{planned.id} has no lock in {store.url}, so it cannot be run again: {why}")
    events = _events(store, planned.id)
    return Recorded(store, plan, lock, events, _judged(plan, planned, lock, events))


def read_lock(store: Store, job: str) -> Lock | None:
    key = f"jobs/{job}/lock.json"
    data = store.get(key)
    lock = decode(data, Lock, f"{store.url}/{key}") if data is not None else None
    if lock and (lock.job != job or not {"device", "python", "arch"} <= lock.settings.keys()):
        raise ConfigError(f"{store.url}/{key} is damaged: it is not a whole lock of {job}")
    return lock


def open_job(store: Store, job: str, has: Callable[[JobResult], bool] | None = None) -> Recorded:
    """With no `job`: the only one, or the only one that `has` what is wanted, or the only failed one."""
    plan = read_plan(store)
    if job or len(plan.jobs) == 1:
        return read_job(store, plan, job or plan.jobs[0].id)
    results = _results(store, plan)
    fitting = [result for result in results if has and has(result)] or results
    failed = [result for result in fitting if result.verdict != "pass"]
    for jobs in (fitting, failed):
        if len(jobs) == 1:
            return read_job(store, plan, jobs[0].id)
    listed = listing([f"{result.id}  ({result.verdict})" for result in failed or fitting])
    raise ConfigError(f"{store.url} has {len(results)} jobs: name one, such as{listed}")


def has_tests(tests: Sequence[str]) -> Callable[[JobResult], bool] | None:
    return (lambda job: set(tests) <= {test.id for test in job.tests}) if tests else None


def _planned(plan: Plan, job: str) -> Planned:
    for planned in plan.jobs:
        if planned.id == job:
            return planned
    hint = "A test goes after --test. " if "::" in job else ""
    raise ConfigError(f"the run has no job {job!r}. {hint}Its jobs are:{listing([j.id for j in plan.jobs])}")


def _results(store: Store, plan: Plan) -> Sequence[JobResult]:
    """A run that was killed has no run.json."""
    if data := store.get("run.json"):
        return decode(data, RunResult, f"{store.url}/run.json").jobs
    return [_judged(plan, job, read_lock(store, job.id), _events(store, job.id)) for job in plan.jobs]


def _events(store: Store, job: str) -> list[Event]:
    return list(parse_events(io.BytesIO(store.get(f"jobs/{job}/events.jsonl") or b"")))


def _judged(plan: Plan, job: Planned, lock: Lock | None, events: list[Event]) -> JobResult:
    return judge_job(
        job.id,
        job.axes,
        lock,
        events,
        rules=Rules(()),
        today=_day(plan),
        part=plan.shard,
        rerun_disabled=plan.rerun_disabled,
    )


def _day(plan: Plan) -> datetime.date:
    return datetime.datetime.fromisoformat(plan.started).date()


def _nearest(test: str, job: JobResult) -> str:
    if alike := [each.id for each in job.tests if test in each.id]:
        return f"give a whole id, such as{listing(alike[:10])}"
    failed = [each.id for each in job.tests if each.outcome in FAILING]
    return suggest(test, (failed or [each.id for each in job.tests])[:_LISTED])


def listing(lines: Sequence[str]) -> str:
    return "".join(f"\n  {line}" for line in lines[:_LISTED]) + "\n  ..." * (len(lines) > _LISTED)
