"""One job: prepare it, run whatever of its shards is left, then ask the CPU about its new failures."""

import itertools
import os
import time

from msgspec.structs import replace

from nightrig.concurrency import in_parallel
from nightrig.errors import NightrigError, SetupError
from nightrig.flow.executor import Executor
from nightrig.flow.publishing import Publisher
from nightrig.judge.attempts import progress_of, transcripts
from nightrig.judge.baselines.reading import skips_for
from nightrig.judge.control import candidates
from nightrig.judge.outcomes import stands_in
from nightrig.values.attempt import Prepared, Selection, Shard, Skips
from nightrig.values.events import Begin, Check, Crash, Event, Infrastructure
from nightrig.values.lock import Lock
from nightrig.values.plan import Planned
from nightrig.values.result import FAILING, JobResult

ShardPath = tuple[Shard, ...]

CONTROLS_PER_GROUP = 3
EVICTIONS = 3
"""How often an attempt that was taken away is followed by another."""


def retries_left(events: list[Event], path: ShardPath, retries: int) -> dict[str, int]:
    """For each test of the shard whose last try failed, and that may have more."""
    tries: dict[str, list[str]] = {}
    for attempt in transcripts(events):
        for result in attempt.results if attempt.path == path and attempt.begin.purpose == "tests" else ():
            if result.outcome != "not_run" and not stands_in(result.id):
                tries.setdefault(result.id, []).append(result.outcome)
    failed = {test: len(outcomes) for test, outcomes in tries.items() if outcomes[-1] in FAILING}
    return {test: 1 + retries - count for test, count in failed.items() if count <= retries}


class JobRun:
    def __init__(self, job: Planned, executor: Executor, publisher: Publisher) -> None:
        self._job = job
        self._executor = executor
        self._publisher = publisher
        self._plan = publisher.plan
        self._folder = publisher.folder.job(job.id)
        self._root: ShardPath = (self._plan.shard,) if self._plan.shard else ()

    def run(self, control_seconds: float) -> JobResult:
        lock = self._folder.lock()
        rejoined = lock is not None and self._rejoin(lock)
        self._folder.recover()
        prepared = self._run_tests(lock, rejoined) if lock and not self._executor.cancel.is_set() else None
        result = self._publisher.judge(self._job)
        if prepared and control_seconds and self._run_control(prepared, result, control_seconds):
            result = self._publisher.judge(self._job)
        return result

    def _rejoin(self, lock: Lock) -> bool:
        left = self._folder.abandoned()

        def follow(name: str) -> bool:
            return self._executor.rejoin(lock, name, left[name], self._folder, self._plan.id)

        return any(in_parallel(follow, left, len(left)))

    def _run_tests(self, lock: Lock, rejoined: bool) -> Prepared | None:
        try:
            paths = self._unfinished(lock)
            if not paths and not rejoined:  # Else its failures still await the control.
                return None
            self._executor.require(lock.settings)
            prepared = self._executor.prepare(lock)
        except SetupError as error:
            self._folder.record(self._begin(), Check(error.check, str(error), error.log[-20_000:]), error.log)
            return None
        except NightrigError as error:
            self._folder.record(self._begin(), Infrastructure(str(error)))
            return None
        self._folder.write_lock(prepared.lock)
        in_parallel(lambda path: self._run_shard(prepared, path, len(paths)), paths, len(paths))
        return prepared

    def _unfinished(self, lock: Lock) -> list[ShardPath]:
        """A resumed job keeps the split that it began with, whatever chips there are now."""
        progress = progress_of(self._folder.events())
        begun = [path[-1].count for path in progress if len(path) > len(self._root)]
        whole = progress.get(self._root)
        count = begun[0] if begun else 1 if whole and (whole.done or whole.finished) else self._shards(lock)
        paths = (
            [(*self._root, Shard(index + 1, count)) for index in range(count)] if count > 1 else [self._root]
        )
        return [path for path in paths if path not in progress or not progress[path].finished]

    def _shards(self, lock: Lock) -> int:
        if lock.suite.shards != "auto":
            return lock.suite.shards
        if self._executor.runtime.schedules:
            return 1
        if lock.device.type == "cpu":
            return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        return max(1, self._executor.chips(lock.settings) // lock.suite.devices)

    def _run_shard(self, prepared: Prepared, path: ShardPath, peers: int) -> None:
        lock, records = prepared.lock, self._publisher.records(self._job.id)
        durations = self._publisher.folder.durations(self._job.id)
        selection = Selection(shards=path, durations=durations if path else {}, skips=self._skips(lock))
        for _ in range(1 + EVICTIONS):
            events = self._folder.sealed_events()
            progress = progress_of(events).get(path)
            selection = replace(
                selection,
                done=progress.done if progress else (),
                retries_left=retries_left(events, path, lock.suite.retries),
            )
            order = self._executor.order(lock, self._name(path), selection)
            kept = [event for event in events if isinstance(event, Crash) and event.core]
            left = max(0, order.cores.budget - self._folder.core_bytes())
            order = replace(
                order,
                known_signatures=tuple(crash.signature for crash in kept),
                cores=replace(order.cores, budget=left // peers),
            )
            previous = records[-1].tables if records else ()
            ending = self._executor.run(prepared, order, self._folder, self._plan.id, previous=previous)
            if not ending.resumable:
                return
            note = f"{ending.error}; its finished tests were kept"
            self._executor.step(lock.job, note)
            prepared = replace(prepared, notes=(*prepared.notes, note))

    def _skips(self, lock: Lock) -> Skips:
        baseline = self._publisher.baseline(lock)
        skips = skips_for(baseline, lock.settings, self._publisher.today) if baseline else Skips()
        return replace(skips, inverted=self._plan.rerun_disabled)

    def _run_control(self, prepared: Prepared, result: JobResult, seconds: float) -> bool:
        tests = candidates(result, prepared.lock, CONTROLS_PER_GROUP)
        if not tests or self._executor.cancel.is_set():
            return False
        self._executor.step(self._job.id, f"rerunning {len(tests)} of the new failures on the CPU")
        name = self._name(self._root, "control-")
        order = self._executor.order(prepared.lock, name, Selection(only=tests), on_cpu=True)
        order = replace(
            order,
            retries=0,
            timeout=replace(order.timeout, job=seconds),
            cores=replace(order.cores, keep="none"),
        )
        self._executor.run(prepared, order, self._folder, self._plan.id, control=True)
        return True

    def _begin(self) -> Begin:
        return Begin(attempt=self._name(self._root), shards=self._root, time=time.time())

    def _name(self, path: ShardPath, purpose: str = "") -> str:
        """Unique within the job, also among the machines that share it."""
        prefix = purpose + "".join(f"{shard.index}of{shard.count}-" for shard in path)
        used = {event.attempt for event in self._folder.sealed_events() if isinstance(event, Begin)}
        return next(name for number in itertools.count(1) if (name := f"{prefix}{number}") not in used)
