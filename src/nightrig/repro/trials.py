"""Attempts at one lock, each judged by itself."""

import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.concurrency import in_parallel
from nightrig.config.project import Project
from nightrig.errors import Cancelled, InfrastructureError, NightrigError, SetupError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.judge import judge_job
from nightrig.judge.triage import load_rules
from nightrig.report.progress import Progress
from nightrig.repro.recorded import Recorded
from nightrig.runtime import open_runtime, runtime_for_repro
from nightrig.values.attempt import Order, Prepared, Selection
from nightrig.values.events import Begin, Check, Crash, Event, Infrastructure, Table, parse_events
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX, JobResult


def open_executor(
    project: Project,
    cache: Cache,
    recorded: Recorded,
    runtime: str,
    progress: Progress,
    cancel: threading.Event,
) -> Executor:
    """The runtime is the recorded one by default. A pod's image runs as well under this host's engine."""
    name = runtime or runtime_for_repro(recorded.runtime)
    try:
        opened = open_runtime(name, project.host(), cache)
    except InfrastructureError as error:
        if runtime:
            raise
        raise InfrastructureError(
            f"the job ran in a container, and {error}\n"
            "With --runtime local it gets the same packages, on this host's system"
        ) from None
    opened.sweep()
    return Executor(project, cache, opened, progress, cancel)


class Trials:
    def __init__(
        self,
        executor: Executor,
        recorded: Recorded,
        lock: Lock,
        folder: JobFolder,
        previous: Sequence[Table] = (),
    ) -> None:
        """`previous` are the tables of the night before the recorded one."""
        self.prepared: Prepared | None = None
        self.keeps_cores = True
        self._executor = executor
        self._recorded = recorded
        self._lock = lock
        self._folder = folder
        self._previous = previous
        self._rules = load_rules(executor.project.root)
        folder.recover()
        folder.write_lock(lock)
        earlier = folder.sealed_events()
        self._names = map(str, itertools.count(1 + sum(isinstance(event, Begin) for event in earlier)))
        self._cored: set[str] = set()

    def prepare(self) -> JobResult | None:
        """The job's result if it does not build or install. Raises Cancelled."""
        event: Event
        try:
            self.prepared = self.prepared or self._executor.prepare(self._lock)
        except Cancelled:
            raise
        except SetupError as error:
            event, log = Check(error.check, str(error), error.log[-20_000:]), error.log
        except NightrigError as error:
            event, log = Infrastructure(str(error)), ""
        else:
            self._folder.write_lock(self.prepared.lock)
            return None
        offset = self._offset()
        self._folder.record(Begin(attempt=next(self._names), time=time.time()), event, log)
        return self._judge(offset, whole=False)

    def of_tests(self, tests: Sequence[str], *, retries: bool) -> JobResult:
        """In this order, in one process unless one crashes. No baseline skips or excuses them."""
        order = self.order(Selection(only=tuple(t for t in tests if not t.startswith(CHECK_PREFIX))))
        return self._run([order if retries else replace(order, retries=0)], 1, whole=False)

    def of_job(self, selections: Sequence[Selection], at_once: int, **judging: Any) -> JobResult:
        """`judging` goes to `judge_job`."""
        return self._run(list(map(self.order, selections)), at_once, **judging)

    def order(self, selection: Selection) -> Order:
        lock = self.prepared.lock if self.prepared else self._lock
        order = self._executor.order(lock, next(self._names), selection)
        budget = max(0, order.cores.budget - self._folder.core_bytes())
        cores = replace(order.cores, budget=budget, keep=order.cores.keep if self.keeps_cores else "none")
        return replace(order, cores=cores, known_signatures=tuple(sorted(self._cored)))

    def _run(self, orders: Sequence[Order], at_once: int, **judging: Any) -> JobResult:
        prepared, offset, run = self.prepared, self._offset(), self._recorded.plan.id
        assert prepared

        def attempt(order: Order) -> None:
            order = replace(order, cores=replace(order.cores, budget=order.cores.budget // len(orders)))
            self._executor.run(prepared, order, self._folder, run, previous=self._previous)

        in_parallel(attempt, orders, at_once)
        return self._judge(offset, **judging)

    def _offset(self) -> int:
        file = self._folder.events_file
        return file.stat().st_size if file.exists() else 0

    def _judge(self, offset: int, **judging: Any) -> JobResult:
        with self._folder.events_file.open("rb") as file:
            file.seek(offset)
            events = list(parse_events(file))
        self._cored |= {event.signature for event in events if isinstance(event, Crash) and event.core}
        lock, day = self._lock, self._recorded.day
        return judge_job(lock.job, lock.axes, lock, events, rules=self._rules, today=day, **judging)
