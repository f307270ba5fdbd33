"""Reads one job of a recorded run, and finds the blobs, wheels and history that belong to it."""

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from nightrig import paths
from nightrig.cache import Cache
from nightrig.config.project import Project
from nightrig.errors import ConfigError, NightrigError, suggest
from nightrig.flow.stored_run import StoredRun
from nightrig.flow.stores import history_store
from nightrig.judge import judge_job
from nightrig.store import Store
from nightrig.store.records import read_history
from nightrig.values.base import Say
from nightrig.values.events import Event
from nightrig.values.history import Record
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan, Planned
from nightrig.values.result import FAILING, JobResult
from nightrig.values.rules import Rules

T = TypeVar("T")

_MAX_LISTED = 50


class RecordedJob:
    """One job of a run that has ended. Only its lock and its events are downloaded."""

    def __init__(self, run: StoredRun, plan: Plan, job: str) -> None:
        planned = next((each for each in plan.jobs if each.id == job), None)
        if planned is None:
            hint = "A test goes after --test. " if "::" in job else ""
            jobs = listing([each.id for each in plan.jobs])
            raise ConfigError(f"the run has no job {job!r}. {hint}Its jobs are:{jobs}")
        lock = run.lock(job)
        if lock is None:
            why = planned.error or "it is another tool's JUnit file, or its files were not uploaded"
            raise ConfigError(f"{job} has no lock in {run.url}, so it cannot be run again: {why}")
        self.run = run
        self.plan = plan
        self.lock = lock
        self.day = plan.day_of(planned)
        self.events = list(run.events(job))
        self.result = _judge(run, plan, planned, self.events)
        """The job's result, judged without a baseline or history."""

    @staticmethod
    def choose(run: StoredRun, job: str, is_wanted: Callable[[JobResult], bool]) -> "RecordedJob":
        """Returns `job`. If it is empty, returns the only wanted job, or the only one that failed."""
        plan = run.plan()
        if job or len(plan.jobs) == 1:
            return RecordedJob(run, plan, job or plan.jobs[0].id)
        if judged := run.result():
            results = list(judged.jobs)
        else:
            results = [_judge(run, plan, each, list(run.events(each.id))) for each in plan.jobs]
        wanted = list(filter(is_wanted, results)) or results
        candidates = [result for result in wanted if result.verdict != "pass"] or wanted
        if len(candidates) == 1:
            return RecordedJob(run, plan, candidates[0].id)
        listed = listing([f"{result.id}  ({result.verdict})" for result in candidates])
        raise ConfigError(f"{run.url} has {len(results)} jobs: name one, such as{listed}")

    @property
    def runtime(self) -> str:
        """Returns the runtime that the job ran in. For a job that never started, it is the planned one."""
        return self.result.facts.get("runtime", "").partition(",")[0] or self.plan.runtime or "auto"

    def events_for(self, lock: Lock) -> list[Event]:
        """Returns the events that say which parameters each test id stood for, if that holds for `lock`.

        With another device or source, the parameters may rightly differ, and so it returns none.
        """
        is_same = (lock.device.type, lock.source) == (self.lock.device.type, self.lock.source)
        return self.events if is_same else []

    def require_tests(self, tests: Sequence[str]) -> None:
        """Raises ConfigError, with the nearest ids, if the job lacks one of these tests."""
        ids = [test.id for test in self.result.tests]
        for test in tests:
            if test in ids:
                continue
            if similar := [each for each in ids if test in each]:
                advice = f"give a whole id, such as{listing(similar[:10])}"
            else:
                failed = [each.id for each in self.result.tests if each.outcome in FAILING]
                advice = suggest(test, (failed or ids)[:_MAX_LISTED])
            raise ConfigError(f"{self.lock.job} has no test {test!r}; {advice}")


def has_tests(tests: Sequence[str]) -> Callable[[JobResult], bool]:
    """Returns a function that tells whether a job has all of these tests."""
    return lambda job: set(tests) <= {test.id for test in job.tests}


def listing(lines: Sequence[str]) -> str:
    """Returns the first lines as an indented list, to end an error message."""
    if len(lines) > _MAX_LISTED:
        lines = [*lines[:_MAX_LISTED], "..."]
    return "".join(f"\n  {line}" for line in lines)


def _judge(run: StoredRun, plan: Plan, job: Planned, events: list[Event]) -> JobResult:
    return judge_job(
        job.id,
        job.axes,
        run.lock(job.id),
        events,
        rules=Rules(()),
        today=plan.day_of(job),
        part=plan.shard,
        rerun_disabled=plan.rerun_disabled,
    )


class RunSources:
    """The stores that may hold a recorded run's blobs, kept wheels and history.

    A store that fails is reported and then left out, so that a CI artifact works without keys to the bucket.
    """

    def __init__(self, project: Project, run: StoredRun, plan: Plan, store_url: str, say: Say) -> None:
        self.cache = Cache(paths.cache_folder(), project.host(), self._fetch_blob)
        """This host's cache, which takes a missing blob from these stores."""
        self._project = project
        self._say = say
        self._runs = [run.store]
        in_store = re.fullmatch(rf"(.+)/{re.escape(plan.id)}(-try\d+)?(/parts/[^/]+)?", run.url)
        urls = [url for url in (store_url, in_store[1] if in_store else "", plan.store) if url]
        self._stores: dict[str, Store | None] = dict.fromkeys([*urls, ""])
        """Each store by its URL, once it is open. The empty URL stands for the project's own store."""

    def history(self, job: str, before: str, limit: int) -> list[Record]:
        """Returns the records of the first store that has any. The blobs of those runs become available."""
        for store, records in self._ask_each(lambda store: read_history(store, job, before, limit)):
            self._runs += [store.at(record.run) for record in records]
            return records
        return []

    def add_run(self, run: StoredRun) -> None:
        """Makes another run's blobs available."""
        self._runs.append(run.store)

    def _fetch_blob(self, sha256: str, destination: Path) -> bool:
        def fetch(store: Store) -> bool:
            return store.download(f"blobs/{sha256}", destination)

        own, *others = self._runs
        return fetch(own) or any(self._ask_each(fetch)) or any(map(fetch, reversed(others)))

    def _ask_each(self, question: Callable[[Store], T]) -> Iterator[tuple[Store, T]]:
        """Yields each store whose answer is not empty, with that answer."""
        for url, store in list(self._stores.items()):
            try:
                store = self._stores[url] = store or history_store(self._project, url)
                answer = question(store)
            except NightrigError as error:
                self._stores.pop(url, None)
                self._say(f"continuing without a store: {error}")
                continue
            if answer:
                yield store, answer
