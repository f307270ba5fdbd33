"""Runs tests of a recorded job as attempts: as they are, on the CPU, without compiling, or watched."""

import contextlib
import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from nightrig.errors import Cancelled, InfrastructureError
from nightrig.flow.executor import Executor
from nightrig.flow.job_folder import JobFolder
from nightrig.flow.job_runner import AttemptChanges
from nightrig.judge.control import cpu_id
from nightrig.paths import remove_tree
from nightrig.repro.recorded import RecordedJob
from nightrig.repro.tries import TryMatch, TryRunner, failures, match_failures
from nightrig.values.base import Value
from nightrig.values.explanation import CallNote, OperatorEvidence, Watch
from nightrig.values.lock import Lock
from nightrig.values.result import PASSING, JobResult, TestResult
from nightrig.values.suite import Command, Env

STALL_SECONDS = 60
"""For a test that timed out, one operator call of this length counts as the hang. That saves the wait."""
WATCHING_SLOWDOWN = 10
"""A watched test gets this many times its time limit, unless its failure is a timeout."""
SCRIPT_SECONDS = 300
_EAGER: Env = {"TORCHDYNAMO_DISABLE": "1", "TORCH_COMPILE_DISABLE": "1"}
_MAX_NOTES = 200_000


class Trial(Value, frozen=True, kw_only=True):
    """One way to run a test. By default it runs alone, on the device, as it is."""

    after: tuple[str, ...] = ()
    """Files to import and tests to run before it."""
    on_cpu: bool = False
    eager: bool = False
    watch: Watch | None = None

    def describe(self) -> str:
        if self.after:
            return f"after {len(self.after):,} of the other files and tests"
        if self.watch and self.watch.on_cpu:
            names = self.watch.on_cpu
            return f"with {', '.join(names) if len(names) <= 4 else f'{len(names)} operators'} on the CPU"
        if self.watch:
            return "watched"
        return "on the CPU" if self.on_cpu else "without torch.compile" if self.eager else "alone"


@dataclass(frozen=True)
class TrialResult:
    kind: Literal["same", "other", "passed", "absent"]
    """As in `TryMatch`."""
    text: str = ""
    notes: Sequence[CallNote] = ()

    @property
    def passed(self) -> bool:
        return self.kind == "passed"


class TrialRunner:
    """Runs the trials of one job. Their events, logs and notes are sealed, and so masked, into `folder`."""

    def __init__(self, executor: Executor, recorded: RecordedJob, lock: Lock, folder: Path) -> None:
        remove_tree(folder)
        self._executor = executor
        self._recorded = recorded
        self._folder = JobFolder(folder, executor.mask)
        history = recorded.run.history(lock.job)
        tables = history.previous.tables if history and history.previous else ()
        self._lock = replace(lock, notes=())
        self._runner = TryRunner(executor, recorded, self._lock, self._folder, tables, keep_cores=False)
        self._signatures = failures(recorded.result)
        self._tests = {test.id: test for test in recorded.result.tests}
        self._numbers = itertools.count(1)
        self._saved_calls: dict[str, Path] = {}

    def run(self, tests: Sequence[str], trial: Trial) -> dict[str, TrialResult]:
        """Runs the tests in one attempt. It may raise InfrastructureError or Cancelled."""
        timed_out = any(self._tests[test].outcome == "timeout" for test in tests)
        limit = self._lock.suite.timeout.test
        watch, env = trial.watch, dict(_EAGER if trial.eager else {})
        if timed_out and limit > STALL_SECONDS and not trial.on_cpu and self._lock.device.type != "cpu":
            watch = replace(watch or Watch(compare="none"), stall=STALL_SECONDS)
        elif watch and not timed_out:
            watch = replace(watch, stall=limit)
        if watch:
            watch = replace(watch, folder=f"watch-{next(self._numbers)}")
            env["NIGHTRIG_AFTER_TORCH"] = "nightrig.parity.watching.autostart"
            env["NIGHTRIG_WATCH"] = msgspec.json.encode(watch).decode()
        changes = AttemptChanges(
            on_cpu=trial.on_cpu,
            env=env,
            test_seconds=limit * WATCHING_SLOWDOWN if watch and not timed_out else None,
        )
        ids = {test: cpu_id(test, self._lock.device.type) if trial.on_cpu else test for test in tests}
        job = self._run([*trial.after, *ids.values()], changes)
        matches = match_failures(job, {ids[test]: self._signatures[test] for test in tests})
        found = {test.id: test for test in job.tests}
        notes = list(self._read_notes(watch.folder)) if watch else []
        results = {}
        for test, own_id in ids.items():
            match = _strict(matches[own_id], found.get(own_id), self._tests[test])
            died = own_id in found and (found[own_id].crash or found[own_id].outcome != "passed")
            own = [
                note
                for note in notes
                if (len(tests) == 1 or note.test == test) and (died or note.kind != "running")
            ]
            results[test] = TrialResult(match.kind, match.text, own)
        return results

    def _run(self, tests: Sequence[str], changes: AttemptChanges) -> JobResult:
        job = self._runner.run_tests(tests, changes=changes)
        if not self._runner.job.prepared:
            reason = job.reasons[0] if job.interrupted else job.tests[0].message
            raise InfrastructureError(f"the job cannot be prepared: {reason}")
        if job.interrupted and not changes.on_cpu and all(test.outcome == "not_run" for test in job.tests):
            raise InfrastructureError(job.reasons[0])
        return job

    def _read_notes(self, name: str) -> Iterator[CallNote]:
        """Yields a trial's notes, and removes their files. Its saved calls stay until `forget_calls`."""
        folder = self._folder.path / "artifacts" / name
        for file in sorted(folder.glob("*")):
            if file.suffix == ".call":
                self._saved_calls.setdefault(file.stem, file)
                continue
            with file.open("rb") as lines:
                for line in itertools.islice(filter(bytes.strip, lines), _MAX_NOTES):
                    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                        yield msgspec.json.decode(line, type=CallNote)
            file.unlink()

    def script_for(self, evidence: OperatorEvidence) -> str:
        """Returns a script that shows the fault, or an empty string. This does not run the test."""
        stem = re.sub(r"\W", ".", evidence.operator)
        saved = self._saved_calls.pop(stem, None) or self._saved_calls.pop(f"{stem}_", None)
        if saved is None:
            return ""
        name = f"script-{next(self._numbers)}.py"
        command = (
            f'python -m nightrig.parity.watching.scripts "$NIGHTRIG_PREVIOUS"/../{shlex.quote(saved.name)} '
            f'{evidence.fault} "$NIGHTRIG_ARTIFACTS/{name}"'
        )
        changes = AttemptChanges(
            commands={"script": Command(command)}, test_seconds=SCRIPT_SECONDS, inputs=(saved,)
        )
        with contextlib.suppress(InfrastructureError, Cancelled, FileNotFoundError):
            self._run(["script"], changes)
            return (self._folder.path / "artifacts" / name).read_text("utf-8", "replace")
        return ""

    def forget_calls(self) -> None:
        """Removes the saved arguments of calls, which can be large."""
        self._saved_calls.clear()
        for folder in self._folder.path.glob("artifacts/watch-*"):
            remove_tree(folder)


def _strict(match: TryMatch, now: TestResult | None, then: TestResult) -> TryMatch:
    """Returns the match for a proof. Only a real pass is one, and any two crashes or hangs are the same."""
    if now and match.kind == "passed" and now.outcome not in PASSING:
        return TryMatch("absent", now.outcome)
    died = ("crashed", "timeout")
    if now and match.kind == "other" and then.outcome in died and now.outcome in died:
        return TryMatch("same")
    return match
