"""`repro`: a recorded job, or some of its tests, once more."""

import contextlib
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, ExitCode
from nightrig.flow.executor import Executor, effective_suite
from nightrig.flow.publishing import HISTORY_NIGHTS
from nightrig.flow.run_folder import RunFolder, new_run
from nightrig.flow.run_setup import RUNS
from nightrig.flow.stores import open_run
from nightrig.judge import exit_code, judge_run
from nightrig.judge.attempts import preceding, progress_of
from nightrig.judge.baselines.reading import parse_baseline, skips_for
from nightrig.judge.control import cpu_id
from nightrig.report import write_job_junit, write_reports
from nightrig.report.progress import Progress, display
from nightrig.report.text import counted
from nightrig.repro import preview, relock
from nightrig.repro.archive import Archive
from nightrig.repro.interactive import Mode, hand_over
from nightrig.repro.outcome import Comparison, Outcome, ReproResult, compared
from nightrig.repro.recorded import Recorded, has_tests, open_job
from nightrig.repro.search import Answer, find_turn
from nightrig.repro.sightings import ANSWERS, failures, sight
from nightrig.repro.trials import Trials, open_executor
from nightrig.values.attempt import Selection, Shard, Skips
from nightrig.values.base import Say
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice, Plan, Planned
from nightrig.values.result import Change, JobResult

NARROWED_SECONDS = 120
"""Tests that take longer than this to run in order are not run again and again to find the guilty one."""


@dataclass(frozen=True)
class Request:
    """The command line of `repro`."""

    run: str
    job: str = ""
    tests: tuple[str, ...] = ()
    repeat: int = 1
    device: str = ""
    source: Path | None = None
    backend: Path | None = None
    runtime: str = ""
    store: str = ""
    out: Path | None = None


def interact(project: Project, request: Request, mode: Mode) -> ExitCode:
    progress = Progress(())
    recorded, archive, lock = _open(project, request, progress.say)
    with on_signals() as cancel:
        executor = open_executor(project, archive.cache, recorded, request.runtime, progress, cancel)
        preview.announce(executor, recorded, lock)
        tests = [_id_in(lock, recorded, test) for test in request.tests]
        return hand_over(executor, recorded.plan.id, lock, mode, tests)


def repro(project: Project, request: Request, say: Say) -> tuple[ReproResult, Path, ExitCode]:
    recorded, archive, lock = _open(project, request, say)
    run, started = new_run()
    choice = Choice(repeats=recorded.plan.id)
    plan = Plan(id=run, started=started, jobs=(Planned(lock.job, lock.axes),), choice=choice)
    with on_signals() as cancel, display([lock.job]) as progress:
        executor = open_executor(project, archive.cache, recorded, request.runtime, progress, cancel)
        differences = preview.announce(executor, recorded, lock)
        folder = RunFolder(request.out or RUNS / f"{run}-repro", executor.mask)
        if str(folder.path) == recorded.store.url:
            raise ConfigError(f"{folder.path} is the recorded run: choose another --out")
        with folder.held():
            folder.make_room()
            folder.write_plan(replace(plan, runtime=executor.runtime.name))
            work = _Work(request, recorded, archive, lock, executor, folder)
            with contextlib.suppress(Cancelled):
                unless_cancelled(work.run, cancel)
            result = work.report(plan, differences, cancel)
    return result, folder.path, exit_code(result)


def _open(project: Project, request: Request, say: Say) -> tuple[Recorded, Archive, Lock]:
    recorded = open_job(open_run(request.run, project.host()), request.job, has_tests(request.tests))
    if not request.source and recorded.result.tests and not recorded.result.interrupted:
        recorded.require(request.tests)
    archive = Archive(project, recorded.store, recorded.plan, request.store, say)
    lock, device = recorded.lock, recorded.lock.settings["device"]
    if request.device == "cpu":
        lock = relock.for_cpu(lock, project, archive.cache, say)
    elif request.device not in ("", device):
        raise ConfigError(f"the job is locked for {device}, so --device can be that or cpu")
    if not lock.base_digest and not lock.image:  # No engine saw the job, so this host's choice stands.
        lock = replace(
            lock, base_image=project.host().base_images.get(lock.settings["device"], lock.base_image)
        )
    return recorded, archive, relock.with_folders(lock, request.source, request.backend, archive.cache)


def _id_in(lock: Lock, recorded: Recorded, test: str) -> str:
    was = recorded.lock.device.type
    return test if lock.device.type == was else cpu_id(test, was)


class _Work:
    def __init__(
        self,
        request: Request,
        recorded: Recorded,
        archive: Archive,
        lock: Lock,
        executor: Executor,
        folder: RunFolder,
    ) -> None:
        self._request = request
        self._recorded = recorded
        self._lock = lock
        self._executor = executor
        self._folder = folder
        self._ids = {
            test: _id_in(lock, recorded, test) for test in request.tests or failures(recorded.result)
        }
        """From the recorded id to the one on this device."""
        failed = failures(recorded.result)
        self._wanted = {here: failed.get(test, "") for test, here in self._ids.items()}
        # Chosen tests need no history, unless they compare their tables with the last night's.
        nights = min(1, len(recorded.result.tables)) if request.tests else HISTORY_NIGHTS
        self._history = archive.history(lock.job, recorded.plan.id, nights) if nights else []
        previous = self._history[-1].tables if self._history else ()
        if request.tests:  # So that a later `report` of this folder excuses none of them either.
            lock = replace(lock, baseline="")
        self._trials = Trials(executor, recorded, lock, folder.job(lock.job), previous)
        self._results: list[JobResult] = []
        self._ordered: dict[str, tuple[list[str], list[JobResult]]] = {}
        """For a test that depends on order: what ran before it, and those tries."""

    def run(self) -> None:
        if failure := self._trials.prepare():
            self._results.append(failure)
            return
        assert self._trials.prepared
        for note in self._trials.prepared.notes:
            self._executor.progress.say(note)
        for blob in self._lock.blobs:
            self._folder.store.upload(f"blobs/{blob}", self._executor.cache.blob(blob))
        if not self._request.tests:
            self._repeat(self._whole_job, self._results)
            return
        self._repeat(lambda: self._tests(list(self._wanted)), self._results)
        for test, here in self._ids.items():
            if self._wanted[here] and all(self._kind(each, here) == "passed" for each in self._results):
                self._in_order(test, here)

    def _repeat(self, once: Callable[[], JobResult], results: list[JobResult]) -> None:
        tries = self._request.repeat
        for number in range(1, tries + 1):
            if tries > 1:
                self._executor.step(self._lock.job, f"try {number} of {tries}")
            results.append(once())
            if self._executor.cancel.is_set():
                raise Cancelled
            if results[-1].interrupted:
                return

    def _tests(self, tests: Sequence[str]) -> JobResult:
        return self._trials.of_tests(tests, retries=self._request.repeat == 1)

    def _kind(self, result: JobResult, test: str) -> str:
        return sight(result, {test: self._wanted[test]})[test].kind

    def _in_order(self, test: str, here: str) -> None:
        before = [_id_in(self._lock, self._recorded, each) for each in preceding(self._recorded.events, test)]
        if not before:
            return
        text = f"{here} passes alone: running it after the {counted(len(before), 'test')} that preceded it"
        self._executor.step(self._lock.job, text)
        results: list[JobResult] = []
        self._repeat(lambda: self._tests([*before, here]), results)
        if any(self._kind(each, here) == "same" for each in results):
            self._ordered[here] = before, results
            if len(results) == 1 and results[0].duration <= NARROWED_SECONDS:
                self._ordered[here] = self._narrowed(before, here), results

    def _narrowed(self, before: list[str], test: str) -> list[str]:
        """The shortest end of the list that still brings the failure; or its first test, if that does."""

        def answer(tests: Sequence[str]) -> Answer:
            kind = self._kind(self._tests([*tests, test]), test)
            if self._executor.cancel.is_set():
                raise Cancelled
            return ANSWERS.get(kind, "skip")

        self._executor.step(self._lock.job, "it fails after them: looking for the ones that matter")
        needed = before[-find_turn(len(before) + 1, lambda count: answer(before[-count:])).bad :]
        return needed[:1] if len(needed) > 1 and answer(needed[:1]) == "bad" else needed

    def _whole_job(self) -> JobResult:
        """The recorded share of the suite, in as many shards, by the baseline as it then was."""
        recorded, lock, plan = self._recorded, self._lock, self._recorded.plan
        text = self._executor.cache.blob(lock.baseline).read_bytes() if lock.baseline else None
        baseline = None if text is None else parse_baseline(text, effective_suite(lock).baseline)
        skips = skips_for(baseline, lock.settings, recorded.day) if baseline else Skips()
        root = (plan.shard,) if plan.shard else ()
        splits = (
            math.prod(each.count for each in path[len(root) :]) for path in progress_of(recorded.events)
        )
        count = max(splits, default=1)
        paths = [(*root, Shard(index + 1, count)) for index in range(count)] if count > 1 else [root]
        split_by = f"jobs/{lock.job}/durations.json"
        recorded.store.download(split_by, self._folder.path / split_by)
        skips, durations = replace(skips, inverted=plan.rerun_disabled), self._folder.durations(lock.job)
        chips = 0 if lock.device.type == "cpu" else self._executor.chips(lock.settings)
        return self._trials.of_job(
            [Selection(shards=path, durations=durations, skips=skips) for path in paths],
            chips or os.cpu_count() or 1,
            baseline=baseline,
            history=self._history if lock.device == recorded.lock.device else (),
            part=plan.shard,
            rerun_disabled=plan.rerun_disabled,
        )

    def report(self, plan: Plan, differences: list[Change], cancel: threading.Event) -> ReproResult:
        folder = self._folder.job(self._lock.job)
        folder.recover(patience=0)
        job, tests = self._most_telling(), self._comparisons()
        differences += preview.found_inside(self._recorded, folder.events(), differences)
        failed = [test for test in tests if test.recorded]
        reasons = self._recorded_reasons()
        same = bool(failed or reasons) and all(test.same for test in failed) and reasons <= set(job.reasons)
        outcome = Outcome(self._recorded.plan.id, same, tuple(differences), tests)
        run = judge_run(plan.id, [job], started=plan.started, cancelled=cancel.is_set())
        result = ReproResult(**msgspec.structs.asdict(run), repro=outcome)
        write_job_junit(job, folder.path / "junit.xml")
        write_reports(result, self._folder.path)
        self._executor.progress.finish(job, folder.log_file)
        return result

    def _recorded_reasons(self) -> set[str]:
        """Why the job failed besides its tests, such as `min_tests` or a crash at exit."""
        was = self._recorded.result
        return set() if self._request.tests or was.interrupted else set(was.reasons)

    def _most_telling(self) -> JobResult:
        """Folded together, a failed try and a later pass would read as one green, flaky test."""

        def rank(job: JobResult) -> tuple[int, int]:
            same = sum(each.kind == "same" for each in sight(job, self._wanted).values())
            return ("pass", "error", "fail").index(job.verdict), same

        tries = [*self._results, *(each for _, results in self._ordered.values() for each in results)]
        never = JobResult(self._lock.job, self._lock.axes, "error", reasons=("cancelled",), interrupted=True)
        return max(tries, key=rank, default=never)

    def _comparisons(self) -> tuple[Comparison, ...]:
        fresh = (test for result in self._results for test in failures(result) if not self._request.tests)
        wanted = dict.fromkeys(fresh, "") | self._wanted
        seen = [sight(result, wanted) for result in self._results]
        tests = {test: compared(test, known, [each[test] for each in seen]) for test, known in wanted.items()}
        for test, (before, results) in self._ordered.items():
            tests[test] = compared(
                test, wanted[test], [sight(each, wanted)[test] for each in results], before
            )
        return tuple(tests.values()) if seen else ()
