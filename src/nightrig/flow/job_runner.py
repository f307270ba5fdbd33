"""Runs one lock: prepares it, splits it into shards, and goes on after an eviction or an interruption.

`run`, `repro` and `bisect` all use it. It does not judge: its callers give `events()` to the judge.
"""

import contextlib
import itertools
import os
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from nightrig.concurrency import in_parallel
from nightrig.errors import Cancelled, ConfigError, NightrigError, SetupError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.pacing import JobPacer
from nightrig.judge.attempts import attempt_logs, progress_of
from nightrig.judge.outcomes import is_placeholder
from nightrig.judge.shards import as_recorded, done_by_others, taken_by
from nightrig.values.attempt import Order, Pace, Prepared, Selection, Shard, Skips
from nightrig.values.events import Begin, Check, Collected, Crash, Event, Exit, Infrastructure, Table
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX, FAILING
from nightrig.values.suite import Command, Env

ShardPath = tuple[Shard, ...]

MAX_EVICTIONS = 3
"""How many times a shard is started again after its pod was evicted."""


@dataclass(frozen=True, kw_only=True)
class AttemptChanges:
    """Says how the attempts of a try differ from what the lock asks for."""

    on_cpu: bool = False
    env: Env = field(default_factory=dict)
    test_seconds: float | None = None
    commands: dict[str, Command] | None = None
    """Commands to run in place of the suite's tests."""
    inputs: tuple[Path, ...] = ()
    """Files that are moved into the first attempt's input folder."""
    collect_all: bool = False
    """Imports all files of the suite, and not only those of the chosen tests."""

    def applied_to(self, order: Order) -> Order:
        return replace(
            order,
            env=order.env | self.env,
            timeout=replace(order.timeout, test=self.test_seconds or order.timeout.test),
            commands=self.commands or order.commands,
            selection=replace(order.selection, collect_all=self.collect_all),
        )


NO_CHANGES = AttemptChanges()


class JobRunner:
    """Runs attempts at one lock, and seals them into one job folder.

    A try is a series of attempts that are judged together. A new runner continues the try that is in the
    folder, which is how a run resumes. Call `start_try` to run the same tests again.
    """

    def __init__(
        self,
        executor: Executor,
        lock: Lock,
        folder: JobFolder,
        run_id: str,
        *,
        machine_shard: Shard | None = None,
        previous_tables: Sequence[Table] = (),
        keep_cores: bool = True,
        recorded_events: Sequence[Event] = (),
        pacer: JobPacer | None = None,
    ) -> None:
        """`previous_tables` are the last night's tables, which a suite may compare with its own.

        `recorded_events` are those of the run from which the ids for `run_tests` are taken.
        `pacer` applies `-k`, `--budget` and `--fail-fast` to `run_suite`.
        """
        self.lock = lock
        self.prepared: Prepared | None = None
        self.misconfigured = False
        """Whether `prepare` failed because of a mistake in the configuration."""
        self._executor = executor
        self._folder = folder
        self._run_id = run_id
        self._root: ShardPath = (machine_shard,) if machine_shard else ()
        self._previous_tables = previous_tables
        self._keep_cores = keep_cores
        self._recorded_events = recorded_events
        self._pacer = pacer
        self._try_offset = 0
        self._claims = ""

    def recover(self) -> bool:
        """Seals the attempts that a killed nightrig left. Returns True if it rejoined one that still ran."""
        outboxes = self._folder.abandoned()

        def rejoin(name: str) -> bool:
            return self._executor.rejoin(self.lock, name, outboxes[name], self._folder, self._run_id)

        rejoined = any(in_parallel(rejoin, outboxes, len(outboxes)))
        self._folder.recover()
        return rejoined

    def start_try(self) -> None:
        """Begins a new try. Earlier results stay in the folder, but no longer count as done."""
        self._folder.recover()
        self._try_offset = self._folder.events_size()

    def events(self) -> list[Event]:
        """Returns the sealed events of the current try."""
        return self._folder.sealed_events(self._try_offset)

    def prepare(self) -> bool:
        """Builds the image or environment, once. If that fails, records the failure and returns False.

        It raises Cancelled after a cancel.
        """
        if self.prepared:
            return True
        self._folder.write_lock(self.lock)
        try:
            self._executor.require(self.lock.settings)
            self.prepared = self._executor.prepare(self.lock)
        except Cancelled:
            raise
        except NightrigError as error:
            self._record_failure(error)
            return False
        self.lock = self.prepared.lock
        self._folder.write_lock(self.lock)
        return True

    def unfinished_shards(self, count: int = 0) -> list[ShardPath]:
        """Returns the shards that the current try has not finished.

        A try keeps the split that it began with, whatever chips the host has now. A new try is split
        into `count` shards, by default as many as the suite asks for.
        """
        progress = progress_of(self.events())
        begun = [path for path in progress if len(path) > len(self._root)]
        unsplit = progress.get(self._root)
        if begun:
            count = begun[0][-1].count
        elif unsplit and (unsplit.done or unsplit.finished):
            count = 1
        count = count or self._shard_count()
        paths = [self._root]
        if count > 1:
            paths = [(*self._root, Shard(index, count)) for index in range(1, count + 1)]
        return [path for path in paths if path not in progress or not progress[path].finished]

    def run_suite(
        self, skips: Skips, durations: dict[str, float], *, shards: int = 0, at_once: int = 0
    ) -> None:
        """Runs the tests that the current try has not finished, by default with all shards at once.

        A shard that has run its own tests takes those of the others. With `recorded_events`, each shard
        runs what it ran then.
        """
        paths = self.unfinished_shards(shards)

        def run_shard(path: ShardPath) -> None:
            selection = Selection(shards=path, durations=durations if path else {}, skips=skips)
            if self._recorded_events and len(path) > len(self._root):
                selection = as_recorded(selection, self._recorded_events)
            if self._pacer:
                self._run_paced(self._pacer, selection, len(paths))
            else:
                self._run_to_end(selection, self.lock.suite.retries, len(paths))

        may_share = len(paths) > 1 and not (self._executor.runtime.schedules or self._recorded_events)
        with self._sharing_tests() if may_share else contextlib.nullcontext():
            in_parallel(run_shard, paths, at_once or len(paths))

    def record_stop(self, reason: str) -> None:
        """Records that the tests which have no result yet are left out on purpose, for this reason."""
        progress = progress_of(self.events())
        for path in self.unfinished_shards():
            if path not in progress or progress[path].stop_reason not in (reason, "budget"):
                begin = Begin(attempt=self._attempt_name(path), shards=path, time=time.time())
                self._folder.begin(begin)
                self._folder.seal(begin.attempt, Exit(begin.time, stopped=reason))

    def collect(self, keywords: str) -> None:
        """Lists the suite's tests in a `Collected` event, and runs none."""
        self._run_to_end(Selection(keywords=keywords, pace=Pace(collect_only=True)), 0, 1)

    def run_tests(self, tests: Sequence[str], *, retries: bool, changes: AttemptChanges = NO_CHANGES) -> None:
        """Runs these tests in this order, in one process unless one crashes. No baseline skips them."""
        only = tuple(test for test in tests if not test.startswith(CHECK_PREFIX))
        selection = Selection(only=only, parameters=collected_parameters(self._recorded_events))
        self._run_to_end(selection, self.lock.suite.retries if retries else 0, 1, changes)

    def run_control(self, tests: tuple[str, ...], seconds: float) -> None:
        """Runs these tests on the CPU for at most `seconds`. Their results change no test's outcome."""
        assert self.prepared
        name = self._attempt_name(self._root, "control-")
        selection = Selection(only=tests, parameters=collected_parameters(self.events()))
        order = self._executor.order(self.lock, name, selection, on_cpu=True)
        order = replace(
            order,
            retries=0,
            timeout=replace(order.timeout, job=seconds),
            cores=replace(order.cores, keep="none"),
        )
        self._executor.run(self.prepared, order, self._folder, self._run_id, control=True)

    @contextlib.contextmanager
    def _sharing_tests(self) -> Iterator[None]:
        """Gives the attempts that start inside the block one folder in which they claim tests."""
        with tempfile.TemporaryDirectory(prefix="nightrig-claims-", ignore_cleanup_errors=True) as folder:
            self._claims = folder
            try:
                yield
            finally:
                self._claims = ""

    def _shard_count(self) -> int:
        suite = self.lock.suite
        if suite.shards != "auto" and self._pacer and self._pacer.has_budget:
            # A shard that waited for a chip would find the budget used up, and its best tests would not run.
            return min(
                suite.shards, self._executor.chips(self.lock.settings) // suite.devices or suite.shards
            )
        if suite.shards != "auto":
            return suite.shards
        if self._executor.runtime.schedules:
            return 1
        if self.lock.device.type == "cpu":
            return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
        return max(1, self._executor.chips(self.lock.settings) // suite.devices)

    def _run_paced(self, pacer: JobPacer, selection: Selection, shard_count: int) -> None:
        """Runs one shard. After a pause at a failure that is not new, a further attempt goes on."""
        paused = True
        while paused and not pacer.stop.is_set():
            selection = replace(selection, keywords=pacer.keywords, pace=pacer.pace())
            self._run_to_end(selection, self.lock.suite.retries, shard_count, stop=pacer.stop)
            paused = progress_of(self.events())[selection.shards].stop_reason == "failure"
            if paused or shard_count > 1:
                pacer.stop_if_failed()

    def _run_to_end(
        self,
        selection: Selection,
        retries: int,
        shard_count: int,
        changes: AttemptChanges = NO_CHANGES,
        stop: threading.Event | None = None,
    ) -> None:
        """Runs one shard. After an eviction, a further attempt runs the tests that are left."""
        prepared = self.prepared
        assert prepared
        for _ in range(1 + MAX_EVICTIONS):
            order = changes.applied_to(self._next_order(selection, retries, shard_count, changes.on_cpu))
            inputs = list(filter(Path.exists, changes.inputs))
            ending = self._executor.run(
                prepared,
                order,
                self._folder,
                self._run_id,
                previous=self._previous_tables,
                inputs=inputs,
                stop=stop,
                claims=self._claims,
            )
            if not ending.resumable:
                return
            note = f"{ending.error}; its finished tests were kept"
            self._executor.step(self.lock.job, note)
            prepared = replace(prepared, notes=(*prepared.notes, note))

    def _next_order(self, selection: Selection, retries: int, shard_count: int, on_cpu: bool) -> Order:
        """Returns the order for the tests that are left, with this shard's part of the budget for cores."""
        events, path = self.events(), selection.shards
        if len(path) > len(self._root) and not self._executor.runtime.schedules:
            done, taken = done_by_others(events, path), taken_by(events, path)
            selection = replace(selection, done=selection.done + done, taken=selection.taken + taken)
        if progress := progress_of(events).get(path):
            selection = replace(
                selection,
                done=selection.done + progress.done,
                retries_left=retries_left(events, path, retries),
                parameters=selection.parameters | collected_parameters(events),
            )
        order = self._executor.order(self.lock, self._attempt_name(path), selection, on_cpu)
        budget = max(0, order.cores.budget - self._folder.core_bytes()) // shard_count
        cores = replace(order.cores, budget=budget, keep=order.cores.keep if self._keep_cores else "none")
        crashes = (event for event in self._folder.sealed_events() if isinstance(event, Crash))
        with_core = tuple(crash.signature for crash in crashes if crash.core and not crash.child)
        return replace(order, retries=retries, cores=cores, known_signatures=with_core)

    def _record_failure(self, error: NightrigError) -> None:
        begin = Begin(attempt=self._attempt_name(self._root), shards=self._root, time=time.time())
        self.misconfigured = isinstance(error, ConfigError)
        if isinstance(error, SetupError):
            self._folder.record(begin, Check(error.check, str(error), error.log[-20_000:]), error.log)
        else:
            self._folder.record(begin, Infrastructure(str(error)))

    def _attempt_name(self, path: ShardPath, prefix: str = "") -> str:
        """Returns a name that is unique within the job, also among the machines that share the job."""
        prefix += "".join(f"{shard.index}of{shard.count}-" for shard in path)
        used = {event.attempt for event in self._folder.sealed_events() if isinstance(event, Begin)}
        names = (f"{prefix}{number}" for number in itertools.count(1))
        return next(name for name in names if name not in used)


def collected_parameters(events: Sequence[Event]) -> dict[str, str]:
    """Returns the hash of each test's parameters, by which the agent finds a test whose id has changed."""
    collections = (event for event in events if isinstance(event, Collected))
    return {test: value for collected in collections for test, value in collected.parameters.items()}


def retries_left(events: list[Event], path: ShardPath, retries: int) -> dict[str, int]:
    """Returns how many retries remain for each test of the shard whose last try failed."""
    outcomes: dict[str, list[str]] = {}
    for attempt in attempt_logs(events):
        if attempt.path != path or attempt.begin.purpose != "tests":
            continue
        for result in attempt.results:
            if result.outcome != "not_run" and not is_placeholder(result.id):
                outcomes.setdefault(result.id, []).append(result.outcome)
    failed = {test: len(tries) for test, tries in outcomes.items() if tries[-1] in FAILING}
    return {test: 1 + retries - count for test, count in failed.items() if count <= retries}
