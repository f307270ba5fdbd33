"""The `bisect` command: finds the nightly, dependency or commit that made a test fail."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from nightrig import resolve
from nightrig.cache.network import OutOfReach
from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, InfrastructureError, NightrigError
from nightrig.flow.executor import Executor
from nightrig.flow.run_folder import RUNS, RunFolder
from nightrig.report.findings import change_text
from nightrig.report.progress import Progress, StepsOnly
from nightrig.report.text import counted, label
from nightrig.repro.commits import Commit, commit_range
from nightrig.repro.culprit import Bisection, Culprit
from nightrig.repro.endpoints import Endpoint, Endpoints, public_version, torch_named
from nightrig.repro.lock_changes import (
    TREE_FIELDS,
    steps_between,
    with_own_base_image,
    with_torch_of,
    with_tree,
)
from nightrig.repro.probes import Answer, FlakyTest, Probe, Prober, find_boundary
from nightrig.repro.recorded import RecordedJob, RunSources, has_tests
from nightrig.repro.session import RecordedRequest, Session
from nightrig.repro.tries import failures
from nightrig.values.base import digest, encode, write_atomically
from nightrig.values.lock import Lock
from nightrig.values.result import Change

_PYTORCH = "https://github.com/pytorch/pytorch"
_HOSTED_REPOSITORY = re.compile(r"(https://(?:github|gitee|gitcode)\.com/[\w.-]+/[\w.-]+?)(?:\.git)?/?")


@dataclass(frozen=True, kw_only=True)
class BisectRequest(RecordedRequest):
    """The arguments of `bisect`."""

    test: str
    good: str = ""
    bad: str = ""
    repeat: int = 0
    out: Path | None = None

    def locations(self) -> list[str]:
        return [each for each in (self.run, self.good, self.bad) if each]


def bisect(project: Project, request: BisectRequest) -> Bisection:
    progress = StepsOnly(Progress(()))
    session = Session(project, request, has_tests([request.test]), progress.say)
    recorded = session.recorded
    recorded.require_tests([request.test])
    folder = RunFolder(request.out or RUNS / folder_name(recorded, request.test))
    session.open_runtime(with_own_base_image(recorded.lock, project.host()))
    with on_signals() as cancel:
        bisector = Bisector(
            session.executor(progress, cancel), recorded, session.sources, request, folder.path
        )
        with folder.held():
            progress.say(f"probes are saved in {folder.path}; to continue later, give the same command")
            return unless_cancelled(bisector.run, cancel)


def folder_name(recorded: RecordedJob, test: str) -> str:
    """Returns the name of the bisection's folder, which is the same each time so that it can be continued."""
    return f"{recorded.plan.id}-bisect-{digest([recorded.lock.job, test])[:8]}"


class _Candidate(NamedTuple):
    """One place of a search. Its lock is made only if it is probed."""

    name: str
    make_lock: Callable[[], Lock]


class Bisector:
    """Runs one bisection: it verifies the ends, tests whether torch is the cause, and then searches."""

    def __init__(
        self,
        executor: Executor,
        recorded: RecordedJob,
        sources: RunSources,
        request: BisectRequest,
        folder: Path,
    ) -> None:
        if request.test not in failures(recorded.result):
            raise ConfigError(
                f"{request.test} did not fail in run {recorded.plan.id}: give a run in which it did"
            )
        self._recorded = recorded
        self._request = request
        self._folder = folder
        self._cache = executor.cache
        self._project = executor.project
        self._boundary: tuple[_Candidate, _Candidate] | None = None
        """The last good and the first bad place of the latest search."""
        self._say = executor.progress.say
        self._ends = Endpoints(recorded, sources, request.test)
        if not request.good:
            self._ends.last_good()  # If there is none, fail before anything is installed.
        self._prober = Prober(executor, recorded, request.test, folder, self._ends.previous_tables)

    def run(self) -> Bisection:
        good, bad = self._choose_ends()
        self._prober.calibrate(*bad, self._request.repeat)
        culprit = self._find_culprit(good.lock, self._verify_good_end(good, bad).lock)
        if not self._is_confirmed():
            culprit = self._find_culprit(good.lock, self._verify_good_end(good, bad).lock)
        found = Bisection(
            run=self._recorded.plan.id,
            job=self._recorded.lock.job,
            test=self._request.test,
            culprit=culprit,
            after=self._prober.earlier_tests,
            repeats=self._prober.repeats,
            probes=tuple(self._prober.probes.values()),
        )
        write_atomically(self._folder / "bisect.json", encode(found))
        return found

    def share_culprit(self, tests: Sequence[str]) -> list[str]:
        """Returns those of the job's other failures that begin at the very place which `run` found."""
        if not (self._boundary and tests):
            return []
        self._say(f"trying {counted(len(tests), 'other test')} on both sides of the culprit")
        good, bad = self._boundary
        return self._prober.with_same_boundary(good.make_lock(), bad.make_lock(), tests)

    def _is_confirmed(self) -> bool:
        """Returns False if the last good place fails when it is tried again. `--repeat` turns this off."""
        if self._request.repeat or not self._boundary:
            return True
        return self._prober.stays_good(self._boundary[0].name, self._boundary[0].make_lock())

    def _choose_ends(self) -> tuple[Endpoint, Endpoint]:
        request = self._request
        bad = self._ends.named(request.bad, self._recorded.lock) if request.bad else self._ends.recorded()
        good = self._ends.named(request.good, bad.lock) if request.good else self._ends.last_good()
        old, new = good.lock.torch, bad.lock.torch
        if torch_named(request.good) and public_version(old) >= public_version(new):
            raise ConfigError(f"the good end, torch {old}, is not older than the bad one, {new}")
        return good, bad

    def _verify_good_end(self, good: Endpoint, bad: Endpoint) -> Endpoint:
        """Checks that the test passes at the good end, and returns the nearest end at which it fails."""
        request, prober = self._request, self._prober
        probe = prober.probe(*good)
        if probe.answer == "bad":
            prober.require_steady(*good)
            raise ConfigError(
                f"the good end, {good.name}, has the same failure. Give an earlier one with --good. "
                f"If it passed at the time, the cause is outside the lock: {self._ends.cause_outside_lock()}"
            )
        if probe.answer == "skip":
            raise InfrastructureError(
                f"the good end, {good.name}, cannot be verified: {probe.reason}\nGive another with --good"
            )
        # If the first bad night has the same failure, it is the better end: fewer things changed until then.
        first = None if request.good or request.bad else self._ends.first_bad()
        if first and prober.probe(*first).answer == "bad":
            return first
        return bad

    def _find_culprit(self, good: Lock, bad: Lock) -> Culprit:
        """Gives one end the other end's torch, which tells whether torch is the cause, and searches on."""
        if good.torch == bad.torch or not (good.torch and bad.torch):
            return self._search_other_changes(good, bad)
        swap = partial(with_torch_of, bad, good, self._cache)
        answer = self._probe(_Candidate(f"the bad end with torch {good.torch}", swap)).answer
        if answer == "good":
            return self._search_nightlies(swap(), bad, base=bad)
        if answer == "bad":
            return self._search_other_changes(good, swap())
        swap = partial(with_torch_of, good, bad, self._cache)
        answer = self._probe(_Candidate(f"the good end with torch {bad.torch}", swap)).answer
        if answer == "bad":
            return self._search_nightlies(good, swap(), base=good)
        if answer == "good":
            return self._search_other_changes(swap(), bad)
        changes = (step.change for step in steps_between(good, bad))
        untested = tuple(change_text(each) for each in changes if not resolve.comes_with_torch(each.name))
        note = "Neither end works with the other's torch, so the cause may be torch or another change."
        return Culprit("torch", good.torch, bad.torch, _torch_link(good, bad), untested, (note,))

    def _search_nightlies(self, good: Lock, bad: Lock, base: Lock) -> Culprit:
        """Searches the nightlies between the ends, with everything but torch as in `base`."""
        versions = self._ends.nightlies_between(good, bad, self._say)
        self._say(f"torch is the cause; {counted(len(versions), 'night')} to search")
        candidates = [
            _Candidate(f"torch {good.torch}", lambda: good),
            *(_Candidate(f"torch {each}", partial(self._ends.with_torch, base, each)) for each in versions),
            _Candidate(f"torch {bad.torch}", lambda: bad),
        ]
        last_good, first_bad, untested = self._search(candidates)
        good, bad = candidates[last_good].make_lock(), candidates[first_bad].make_lock()
        notes = tuple(_torch_notes(good, bad, len(untested)))
        return Culprit("torch", good.torch, bad.torch, _torch_link(good, bad), untested, notes)

    def _search_other_changes(self, good: Lock, bad: Lock) -> Culprit:
        """Applies the differences one after another, and searches for the first one that fails."""
        steps = steps_between(good, bad)
        if not steps:
            raise FlakyTest("the two ends test the same thing, so the test is flaky: raise --repeat")
        self._say(f"torch is not the cause; {counted(len(steps), 'other difference')} to search")
        locks = list(itertools.accumulate(steps, lambda lock, step: step.apply(lock), initial=good))
        names = ["the good end", *(f"up to {change_text(step.change)}" for step in steps)]
        candidates = [_Candidate(name, partial(locks.__getitem__, at)) for at, name in enumerate(names)]
        last_good, first_bad, untested = self._search(candidates)
        change = steps[first_bad - 1].change
        if change.name in TREE_FIELDS and not untested:
            culprit = self._search_commits(change, locks[last_good], locks[first_bad])
            if culprit:
                return culprit
        if not untested and (culprit := self._search_releases(change, locks[last_good], locks[first_bad])):
            return culprit
        untested = tuple(each.removeprefix("up to ") for each in untested)
        return Culprit(change.name, change.before, change.after, untested=untested)

    def _search_releases(self, change: Change, good: Lock, bad: Lock) -> Culprit | None:
        """Searches a package's releases. Returns None if the change is not one from a version to another."""
        name, before, after = change.name, change.before, change.after
        if (good.packages.get(name), bad.packages.get(name)) != (before, after):
            return None
        try:
            between = resolve.releases_between(bad, name, before, after, self._cache)
        except OutOfReach as error:
            return Culprit(name, before, after, notes=(f"Its releases cannot be searched: {error}",))
        if between:
            self._say(f"{name} is the cause; {counted(len(between), 'release')} to search")
        with_release = partial(resolve.with_release, bad, name, cache=self._cache)
        last_good, first_bad, untested = self._search(
            [
                _Candidate(f"{name} {before}", lambda: good),
                *(_Candidate(f"{name} {each}", partial(with_release, each)) for each in between),
                _Candidate(f"{name} {after}", lambda: bad),
            ]
        )
        versions = [before, *between, after]
        before, after = versions[last_good], versions[first_bad]
        notes = (f"The good release is the newer one, so {before} has the fix.",)
        return Culprit(name, before, after, "", untested, notes if Version(before) > Version(after) else ())

    def _search_commits(self, change: Change, good: Lock, bad: Lock) -> Culprit | None:
        """Searches a source's commits. Returns None if the two trees differ in more than their commits."""
        name, field = change.name, TREE_FIELDS[change.name]
        try:
            found = commit_range(field, good, bad, self._project, self._cache)
        except ConfigError as error:
            return Culprit(
                name, change.before, change.after, notes=(f"Its commits cannot be searched: {error}",)
            )
        if not found:
            return None

        def candidate(commit: Commit) -> _Candidate:
            title = f"{name} {commit.id[:12]} {label(commit.subject, 72)}"
            return _Candidate(title, lambda: with_tree(bad, field, found.tree_at(commit.id)))

        self._say(f"the {name} is the cause; {counted(len(found.commits) - 1, 'commit')} to search")
        commits, inner = found.commits, found.commits[1:-1]
        if not found.is_exact:
            inner = commits
            commits = [Commit(f"{commits[0].id} with uncommitted changes", ""), *inner]
            commits.append(Commit(f"{inner[-1].id} with uncommitted changes", ""))
        ends = _Candidate(f"the good {name}", lambda: good), _Candidate(f"the bad {name}", lambda: bad)
        last_good, first_bad, untested = self._search([ends[0], *map(candidate, inner), ends[1]])
        before, after = commits[last_good], commits[first_bad]
        site = _HOSTED_REPOSITORY.fullmatch(getattr(bad, field).url)
        link = f"{site[1]}/compare/{before.id}...{after.id}" if site else ""
        return Culprit(name, before.id, after.id, link, untested, subject=after.subject)

    def _search(self, candidates: Sequence[_Candidate]) -> tuple[int, int, tuple[str, ...]]:
        """Returns the last good place, the first bad place, and a line for each skipped one between them."""
        reasons: dict[int, str] = {}

        def answer(place: int) -> Answer:
            probe = self._probe(candidates[place])
            reasons[place] = probe.reason
            return probe.answer

        good, bad = find_boundary(len(candidates), answer)
        self._boundary = candidates[good], candidates[bad]
        return good, bad, tuple(f"{candidates[at].name} ({reasons[at]})" for at in range(good + 1, bad))

    def _probe(self, candidate: _Candidate) -> Probe:
        try:
            lock = candidate.make_lock()
        except NightrigError as error:
            if isinstance(error, Cancelled) or (isinstance(error, OutOfReach) and error.transient):
                raise
            return self._prober.skip(candidate.name, str(error))
        return self._prober.probe(candidate.name, lock)


def _torch_link(good: Lock, bad: Lock) -> str:
    if not (good.torch_commit and bad.torch_commit):
        return ""
    return f"{_PYTORCH}/compare/{good.torch_commit}...{bad.torch_commit}"


def _torch_notes(good: Lock, bad: Lock, untested: int) -> Iterator[str]:
    """Yields what the user should know about the last good torch and the first bad one."""
    first, last = resolve.day_of(Version(good.torch)), resolve.day_of(Version(bad.torch))
    if first and last:
        if (missing := (last - first).days - 1 - untested) > 0:
            days = counted(missing, "day")
            yield f"Neither the index nor history has a nightly for {days} between the two."
        if _torch_link(good, bad):
            yield "Both commits are on PyTorch's nightly branch; each one's subject names its commit of main."
    if others := [step.change for step in steps_between(good, bad) if step.change.name != "torch"]:
        yield f"These change together with torch: {'; '.join(map(change_text, others))}"
