"""The `repro` command: runs a recorded job, or some of its tests, again, and reports what came back."""

import contextlib
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict, replace

from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, ExitCode
from nightrig.flow.executor import Executor
from nightrig.flow.judging import locked_baseline
from nightrig.flow.publishing import HISTORY_NIGHTS
from nightrig.flow.run_folder import RUNS, RunFolder, new_run
from nightrig.judge import exit_code, judge_run
from nightrig.judge.attempts import preceding, progress_of
from nightrig.judge.baselines.reading import skips_for
from nightrig.judge.control import cpu_id
from nightrig.judge.history import summarise
from nightrig.report import write_job_junit, write_reports
from nightrig.report.progress import Progress, display
from nightrig.report.text import counted, headline, label
from nightrig.repro import lock_changes
from nightrig.repro.debug import InteractiveMode, run_interactive
from nightrig.repro.probes import Answer, answer_for, find_boundary
from nightrig.repro.recorded import RecordedJob, RunSources, has_tests
from nightrig.repro.session import RecordedRequest, Session, difference_lines, differences_inside
from nightrig.repro.tries import TryMatch, TryRunner, failures, match_failures
from nightrig.values.attempt import Skips
from nightrig.values.base import Say, Value
from nightrig.values.lock import Lock
from nightrig.values.plan import Choice, Plan, Planned
from nightrig.values.result import Change, JobResult, RunResult

MAX_NARROWING_SECONDS = 120
"""If the tests that precede a failure take longer than this, `repro` does not search among them."""
_MAX_LISTED = 20


@dataclass(frozen=True, kw_only=True)
class ReproRequest(RecordedRequest):
    """The arguments of `repro`."""

    tests: tuple[str, ...] = ()
    repeat: int = 1
    device: str = ""
    source: Path | None = None
    backend: Path | None = None
    out: Path | None = None


class TryCounts(Value, frozen=True):
    """How often one test ended in each way of `TryMatch`."""

    id: str
    recorded: str
    """The signature of its recorded failure. It is empty if the test did not fail."""
    same: int
    other: int
    passed: int
    absent: int
    detail: str = ""
    """The signature of another failure, or the reason why the test did not run."""
    after: tuple[str, ...] = ()
    """If the test passes alone, the tests that make it fail by running before it."""


class ReproOutcome(Value, frozen=True):
    """The key `repro` in a repro's run.json."""

    run: str
    same_failure: bool
    """True if the recorded job failed, and each failure that was asked for came back at least once."""
    differences: tuple[Change, ...]
    tests: tuple[TryCounts, ...]


class ReproResult(RunResult, frozen=True, kw_only=True):
    repro: ReproOutcome


def repro(project: Project, request: ReproRequest, say: Say) -> tuple[ReproResult, Path, ExitCode]:
    """Runs the job again in a new run folder. Returns the result, that folder and the exit code."""
    session, lock = _open(project, request, say)
    recorded, differences = session.recorded, session.open_runtime(lock)
    run_id, started = new_run()
    choice = Choice(repeats=recorded.plan.id)
    plan = Plan(id=run_id, started=started, jobs=(Planned(lock.job, lock.axes),), choice=choice)
    with on_signals() as cancel, display([lock.job]) as progress:
        executor = session.executor(progress, cancel)
        folder = RunFolder(request.out or RUNS / f"{run_id}-repro", executor.mask)
        if folder.url == recorded.run.url:
            raise ConfigError(f"{folder.path} is the recorded run: choose another --out")
        with folder.held():
            folder.make_room()
            folder.write_plan(replace(plan, runtime=executor.runtime.name))
            work = _Repro(request, recorded, session.sources, lock, executor, folder)
            with contextlib.suppress(Cancelled):
                unless_cancelled(work.run, cancel)
            result = work.report(plan, differences)
    return result, folder.path, exit_code(result)


def interact(project: Project, request: ReproRequest, mode: InteractiveMode) -> ExitCode:
    """Opens a shell or a debugger inside the job."""
    progress = Progress(())
    session, lock = _open(project, request, progress.say)
    session.open_runtime(lock)
    tests = [_id_in(lock, session.recorded, test) for test in request.tests]
    with on_signals() as cancel:
        return run_interactive(session.executor(progress, cancel), session.recorded, lock, mode, tests)


def _open(project: Project, request: ReproRequest, say: Say) -> tuple[Session, Lock]:
    """Returns the session, and the recorded lock with the changes that the request asks for."""
    session = Session(project, request, has_tests(request.tests), say)
    recorded, cache = session.recorded, session.sources.cache
    if not request.source and recorded.result.tests and not recorded.result.interrupted:
        recorded.require_tests(request.tests)
    lock, device = recorded.lock, recorded.lock.settings["device"]
    if request.device == "cpu":
        lock = lock_changes.for_cpu(lock, project, cache, say)
    elif request.device not in ("", device):
        raise ConfigError(f"the job is locked for {device}, so --device must be {device} or cpu")
    lock = lock_changes.with_own_base_image(lock, project.host())
    lock = lock_changes.with_folders(lock, request.source, request.backend, cache, say)
    return session, lock


def _id_in(lock: Lock, recorded: RecordedJob, test: str) -> str:
    """Returns the id that a recorded test has on the lock's device."""
    recorded_device = recorded.lock.device.type
    return test if lock.device.type == recorded_device else cpu_id(test, recorded_device)


class _Repro:
    """Runs the tries of one repro, and reports them."""

    def __init__(
        self,
        request: ReproRequest,
        recorded: RecordedJob,
        sources: RunSources,
        lock: Lock,
        executor: Executor,
        folder: RunFolder,
    ) -> None:
        self._request = request
        self._recorded = recorded
        self._lock = lock
        self._executor = executor
        self._folder = folder
        failed = failures(recorded.result)
        self._wanted = {
            _id_in(lock, recorded, test): failed.get(test, "") for test in request.tests or failed
        }
        """The recorded signature of each test, by its id on this device."""
        self._history = recorded.run.history(lock.job)
        if self._history is None:  # A run of the first release does not hold its history.
            needs_history = not request.tests or recorded.result.tables
            records = sources.history(lock.job, recorded.plan.id, HISTORY_NIGHTS) if needs_history else []
            self._history = summarise(records, lock)
        tables = self._history.previous.tables if self._history.previous else ()
        if request.tests:
            lock = replace(lock, baseline="")  # No baseline excuses a chosen test.
        job_folder = folder.job(lock.job)
        self._runner = TryRunner(executor, recorded, lock, job_folder, tables, whole_job=not request.tests)
        self._results: list[JobResult] = []
        self._in_order: dict[str, tuple[list[str], list[JobResult]]] = {}
        """For each test that depends on order: the tests that ran before it, and those tries."""

    def run(self) -> None:
        job = self._runner.job
        if not job.prepare():
            self._results.append(self._runner.judge(whole=False))
            return
        assert job.prepared
        for note in job.prepared.notes:
            self._executor.progress.say(note)
        for blob in self._lock.blobs:
            self._folder.store.upload(f"blobs/{blob}", self._executor.cache.blob(blob))
        if not self._request.tests:
            self._repeat(self._run_whole_job, self._results)
            return
        self._repeat(lambda: self._run_tests(list(self._wanted)), self._results)
        for test in self._request.tests:
            self._try_after_earlier_tests(test)

    def _repeat(self, run_once: Callable[[], JobResult], results: list[JobResult]) -> None:
        """Appends each try to `results` as it ends, so that a cancel keeps the finished ones."""
        tries = self._request.repeat
        for number in range(1, tries + 1):
            if tries > 1:
                self._executor.step(self._lock.job, f"try {number} of {tries}")
            results.append(run_once())
            if results[-1].interrupted:
                return

    def _run_tests(self, tests: Sequence[str]) -> JobResult:
        return self._runner.run_tests(tests, retries=self._request.repeat == 1)

    def _match(self, result: JobResult, test: str) -> TryMatch:
        return match_failures(result, {test: self._wanted.get(test, "")})[test]

    def _try_after_earlier_tests(self, recorded_id: str) -> None:
        """If a failed test now passes alone, runs it after the tests that preceded it in its process."""
        test = _id_in(self._lock, self._recorded, recorded_id)
        if not self._wanted[test] or any(self._match(each, test).kind != "passed" for each in self._results):
            return
        earlier = preceding(self._recorded.events, recorded_id)
        before = [_id_in(self._lock, self._recorded, each) for each in earlier]
        if not before:
            return
        text = f"{test} passes alone: running it after the {counted(len(before), 'test')} that preceded it"
        self._executor.step(self._lock.job, text)
        results: list[JobResult] = []
        self._repeat(lambda: self._run_tests([*before, test]), results)
        if any(self._match(each, test).kind == "same" for each in results):
            self._in_order[test] = before, results
            if len(results) == 1 and results[0].duration <= MAX_NARROWING_SECONDS:
                self._in_order[test] = self._narrow(before, test), results

    def _narrow(self, before: list[str], test: str) -> list[str]:
        """Returns the shortest end of `before` that makes the test fail, or just its first test."""

        def answer(tests: Sequence[str]) -> Answer:
            return answer_for(self._match(self._run_tests([*tests, test]), test))

        self._executor.step(self._lock.job, "it fails after them: looking for the ones that matter")
        count = find_boundary(len(before) + 1, lambda count: answer(before[-count:])).bad
        needed = before[-count:]
        return needed[:1] if len(needed) > 1 and answer(needed[:1]) == "bad" else needed

    def _run_whole_job(self) -> JobResult:
        """Runs the recorded share of the suite, in as many shards as then, with the baseline of that time."""
        recorded, lock, plan = self._recorded, self._lock, self._recorded.plan
        baseline = locked_baseline(lock, self._executor.cache)
        skips = skips_for(baseline, lock.settings, recorded.day) if baseline else Skips()
        # A shard's path starts with the machine's share, if there is one. The rest is the split over chips.
        splits = (path[1:] if plan.shard else path for path in progress_of(recorded.events))
        shards = max((math.prod(shard.count for shard in split) for split in splits), default=1)
        chips = 0 if lock.device.type == "cpu" else self._executor.chips(lock.settings)
        self._runner.job.start_try()
        self._runner.job.run_suite(
            replace(skips, inverted=plan.rerun_disabled),
            recorded.run.durations(lock.job),
            shards=shards,
            at_once=chips or os.cpu_count() or 1,
        )
        return self._runner.judge(
            baseline=baseline,
            history=self._history if lock.device == recorded.lock.device else (),
            part=plan.shard,
            rerun_disabled=plan.rerun_disabled,
        )

    def report(self, plan: Plan, differences: list[Change]) -> ReproResult:
        """Writes the reports, and returns the content of run.json."""
        folder = self._folder.job(self._lock.job)
        folder.recover(patience=0)
        job, tests = self._worst_try(), self._try_counts()
        differences += differences_inside(self._recorded, folder.events(), differences)
        failed = [test for test in tests if test.recorded]
        # A whole job can also fail for a reason that is no test, such as `min_tests` or a crash at exit.
        then = self._recorded.result
        reasons = set() if self._request.tests or then.interrupted else set(then.reasons)
        same = bool(failed or reasons) and all(test.same for test in failed) and reasons <= set(job.reasons)
        outcome = ReproOutcome(self._recorded.plan.id, same, tuple(differences), tests)
        run = judge_run(plan.id, [job], started=plan.started, cancelled=self._executor.cancel.is_set())
        result = ReproResult(**asdict(run), repro=outcome)
        write_job_junit(job, folder.path / "junit.xml")
        write_reports(result, self._folder.path)
        self._executor.progress.finish(job, folder.log_file)
        return result

    def _worst_try(self) -> JobResult:
        """Returns the try that the reports show. Judged together, a failure and a pass would be green."""

        def rank(job: JobResult) -> tuple[int, int]:
            same = sum(each.kind == "same" for each in match_failures(job, self._wanted).values())
            return ("pass", "error", "fail").index(job.verdict), same

        tries = [*self._results, *(each for _, results in self._in_order.values() for each in results)]
        no_try = JobResult(self._lock.job, self._lock.axes, "error", reasons=("cancelled",), interrupted=True)
        return max(tries, key=rank, default=no_try)

    def _try_counts(self) -> tuple[TryCounts, ...]:
        """Returns the counts of each wanted test, and in a whole job also of each new failure."""
        if not self._results:
            return ()
        wanted = self._wanted
        if not self._request.tests:
            wanted = {test: "" for result in self._results for test in failures(result)} | wanted
        matches = [match_failures(result, wanted) for result in self._results]
        counts = {
            test: _count(test, known, [each[test] for each in matches]) for test, known in wanted.items()
        }
        for test, (before, results) in self._in_order.items():
            counts[test] = _count(test, wanted[test], [self._match(each, test) for each in results], before)
        return tuple(counts.values())


def _count(test: str, recorded: str, tries: Sequence[TryMatch], after: Sequence[str] = ()) -> TryCounts:
    kinds = Counter(each.kind for each in tries)
    detail = next((each.text for kind in ("other", "absent") for each in tries if each.kind == kind), "")
    counts = kinds["same"], kinds["other"], kinds["passed"], kinds["absent"]
    return TryCounts(test, recorded, *counts, detail, tuple(after))


def summary_lines(result: ReproResult) -> Iterator[str]:
    """Yields the text that ends the command's output. Tests whose failure did not come back are first."""
    yield from difference_lines(result.repro.differences)
    yield _conclusion(result)
    tests = sorted(result.repro.tests, key=lambda test: bool(test.same))
    for test in tests[:_MAX_LISTED]:
        yield f"  {label(test.id)}: {_counts_text(test)}"
        yield from (f"    {label(other)}" for other in test.after[-_MAX_LISTED:])
    if len(tests) > _MAX_LISTED:
        yield f"  ... and {len(tests) - _MAX_LISTED:,} more"


def _conclusion(result: ReproResult) -> str:
    run = result.repro.run
    failed = [test for test in result.repro.tests if test.recorded]
    if result.verdict == "error":
        return "No answer: the tests could not run."
    if result.repro.same_failure:
        return f"Reproduced: the same failure as in run {run}."
    if came_back := sum(bool(test.same) for test in failed):
        return f"Partly reproduced: {came_back:,} of the {len(failed):,} failures of run {run} came back."
    if not failed:
        return f"Nothing to compare: none of these tests failed in run {run}."
    return f"Not reproduced: no failure of run {run} came back."


def _counts_text(test: TryCounts) -> str:
    tries, detail = test.same + test.other + test.passed + test.absent, headline(test.detail)
    kinds = {
        "the same failure": test.same,
        f"fails {'differently' if test.recorded else 'now'} ({detail})": test.other,
        "passed": test.passed,
        "did not run" if test.other else f"did not run ({detail})": test.absent,
    }
    text = ", ".join(
        f"{kind} in {count} of {tries} tries ({count / tries:.0%})" if tries > 1 else kind
        for kind, count in kinds.items()
        if count
    )
    if test.after:
        return f"depends on order. It passes alone; {text} after {counted(len(test.after), 'test')}:"
    return text
