"""`bisect`: from a failure to the nightly, dependency or commit that brought it."""

import itertools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from nightrig.cache.network import OutOfReach
from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, InfrastructureError, NightrigError
from nightrig.flow.executor import Executor
from nightrig.flow.run_folder import RunFolder
from nightrig.flow.run_setup import RUNS
from nightrig.flow.stores import open_run
from nightrig.report.progress import Progress
from nightrig.report.text import counted
from nightrig.repro import nights, preview, relock
from nightrig.repro.archive import Archive
from nightrig.repro.culprit import Bisection, Culprit
from nightrig.repro.ends import End, Ends
from nightrig.repro.probes import Probe, Prober
from nightrig.repro.recorded import Recorded, has_tests, open_job
from nightrig.repro.search import Answer, find_turn
from nightrig.repro.sightings import failures
from nightrig.repro.suspects import TREES, TreeName, moved, suspects
from nightrig.repro.trials import open_executor
from nightrig.values.base import digest, encode, write_atomically
from nightrig.values.events import Event
from nightrig.values.lock import Lock

_FORGE = re.compile(r"(https://(?:github\.com|gitee\.com|gitcode\.com)/[\w.-]+/[\w.-]+?)(?:\.git)?/?")


@dataclass(frozen=True)
class Request:
    """The command line of `bisect`."""

    run: str
    test: str
    job: str = ""
    good: str = ""
    bad: str = ""
    repeat: int = 0
    runtime: str = ""
    store: str = ""
    out: Path | None = None


class Quiet(Progress):
    """Passes on the steps, and not the failures: for a probe, a failure is just an answer."""

    def __init__(self, shown: Progress) -> None:
        super().__init__(())
        self._shown = shown

    def say(self, text: str) -> None:
        self._shown.say(text)

    def step(self, job: str, text: str) -> None:
        self._shown.say(f"      {text}")

    def event(self, job: str, event: Event) -> None:
        pass


def bisect(project: Project, request: Request) -> Bisection:
    progress = Quiet(Progress(()))
    recorded = open_job(open_run(request.run, project.host()), request.job, has_tests([request.test]))
    recorded.require([request.test])
    archive = Archive(project, recorded.store, recorded.plan, request.store, progress.say)
    folder = RunFolder(request.out or RUNS / folder_name(recorded, request.test))
    with on_signals() as cancel:
        executor = open_executor(project, archive.cache, recorded, request.runtime, progress, cancel)
        hunt = Hunt(executor, recorded, archive, request, folder.path)
        preview.announce(executor, recorded, recorded.lock)
        with folder.held():
            progress.say(
                f"probes are saved in {folder.path}; after an interruption, the same command goes on"
            )
            return unless_cancelled(hunt.run, cancel)


def folder_name(recorded: Recorded, test: str) -> str:
    return f"{recorded.plan.id}-bisect-{digest([recorded.lock.job, test])[:8]}"


class _Place(NamedTuple):
    name: str
    lock: Callable[[], Lock]


class _Turn(NamedTuple):
    good: int
    bad: int
    untested: tuple[str, ...]


class Hunt:
    def __init__(
        self, executor: Executor, recorded: Recorded, archive: Archive, request: Request, folder: Path
    ) -> None:
        if request.test not in failures(recorded.result):
            raise ConfigError(
                f"{request.test} did not fail in run {recorded.plan.id}: give a run in which it did"
            )
        self._recorded = recorded
        self._request = request
        self._folder = folder
        self._cache = executor.cache
        self._say = executor.progress.say
        self._ends = Ends(recorded, archive, request.test, self._say)
        self._ends.check(request.good)
        self._prober = Prober(executor, recorded, request.test, folder, self._ends.previous_tables())

    def run(self) -> Bisection:
        good, bad = self._verified_ends()
        found = Bisection(
            run=self._recorded.plan.id,
            job=self._recorded.lock.job,
            test=self._request.test,
            culprit=self._culprit(good.lock, bad.lock),
            after=self._prober.before,
            repeats=self._prober.repeats,
            probes=tuple(self._prober.done.values()),
        )
        write_atomically(self._folder / "bisect.json", encode(found))
        return found

    def _verified_ends(self) -> tuple[End, End]:
        request, prober = self._request, self._prober
        bad = self._ends.named(request.bad, self._recorded.lock) if request.bad else self._ends.recorded()
        good = self._ends.named(request.good, bad.lock) if request.good else self._ends.last_good()
        old, new = good.lock.torch, bad.lock.torch
        if nights.torch_named(request.good) and not nights.is_older(old, new):
            raise ConfigError(f"the good end, torch {old}, is not older than the bad one, {new}")
        prober.calibrate(*bad, request.repeat)
        probe = prober.probe(*good)
        if probe.answer == "bad":
            raise ConfigError(
                f"the good end, {good.name}, has the same failure. Give an earlier one with --good. "
                f"If it did pass at the time, the cause is outside the lock: {self._ends.outside_the_lock()}"
            )
        if probe.answer == "skip":
            raise InfrastructureError(
                f"the good end, {good.name}, cannot be verified: {probe.reason}\nGive another with --good"
            )
        # The first bad night differs from the good one in less, if its failure is this one.
        first = None if request.good or request.bad else self._ends.first_bad()
        return good, first if first and prober.probe(*first).answer == "bad" else bad

    def _culprit(self, good: Lock, bad: Lock) -> Culprit:
        """Swapping torch between the ends tells whether it is the cause. One way round may not install."""
        if good.torch == bad.torch or not (good.torch and bad.torch):
            return self._among_the_rest(good, bad)
        for base, donor, side in ((bad, good, "bad"), (good, bad, "good")):
            swap = _Place(
                f"the {side} end with torch {donor.torch}",
                partial(relock.with_torch_of, base, donor, self._cache),
            )
            answer = self._probe(swap).answer
            if answer != "skip":
                ends = (swap.lock(), bad) if base is bad else (good, swap.lock())
                if answer != side:
                    return self._among_nights(*ends, base)
                return self._among_the_rest(*((good, swap.lock()) if base is bad else (swap.lock(), bad)))
        rest = (each for each in suspects(good, bad) if not relock.in_family(each.change.name))
        note = "Neither end works with the other's torch, so torch cannot be told from the other changes."
        untested = tuple(preview.change_text(each.change) for each in rest)
        return Culprit("torch", good.torch, bad.torch, nights.compare_link(good, bad), untested, (note,))

    def _among_nights(self, good: Lock, bad: Lock, base: Lock) -> Culprit:
        available = self._ends.nights
        versions = available.between(good, bad)
        self._say(f"torch is the cause; {counted(len(versions), 'night')} to search")
        places = [
            _Place(f"torch {good.torch}", lambda: good),
            *(_Place(f"torch {version}", partial(available.moved, base, version)) for version in versions),
            _Place(f"torch {bad.torch}", lambda: bad),
        ]
        turn = self._search(places)
        good, bad = places[turn.good].lock(), places[turn.bad].lock()
        notes = nights.remarks(good, bad, len(turn.untested))
        if along := [each.change for each in suspects(good, bad) if each.change.name != "torch"]:
            notes.append(f"These move with torch: {'; '.join(map(preview.change_text, along))}")
        link = nights.compare_link(good, bad)
        return Culprit("torch", good.torch, bad.torch, link, turn.untested, tuple(notes))

    def _among_the_rest(self, good: Lock, bad: Lock) -> Culprit:
        steps = suspects(good, bad)
        if not steps:
            raise ConfigError("the two ends test the same thing, so the test is flaky: raise --repeat")
        self._say(f"torch is not the cause; {counted(len(steps), 'other difference')} to search")
        locks = list(itertools.accumulate(steps, lambda lock, step: step.apply(lock), initial=good))
        names = ["the good end", *(f"up to {preview.change_text(step.change)}" for step in steps)]
        turn = self._search(
            [_Place(name, partial(replace, lock)) for name, lock in zip(names, locks, strict=True)]
        )
        change = steps[turn.bad - 1].change
        if change.name in TREES and not turn.untested:
            found = self._among_commits(change.name, TREES[change.name], locks[turn.good], locks[turn.bad])
            if found:
                return found
        untested = tuple(each.removeprefix("up to ") for each in turn.untested)
        return Culprit(change.name, change.before, change.after, untested=untested)

    def _among_commits(self, name: str, tree: TreeName, good: Lock, bad: Lock) -> Culprit | None:
        """None unless the two trees are commits of one repository, with the same patches."""
        old, new = getattr(good, tree), getattr(bad, tree)
        if not (
            old and new and new.url and new.commit and replace(old, commit=new.commit, ref=new.ref) == new
        ):
            return None
        try:
            commits = [old.commit, *self._cache.commits_between(new.url, old.commit, new.commit)]
        except ConfigError as error:
            return Culprit(name, old.commit, new.commit, notes=(f"Its commits cannot be searched: {error}",))
        self._say(f"the {name} is the cause; {counted(len(commits) - 1, 'commit')} to search")
        turn = self._search([_Place(f"{name} {c[:12]}", partial(moved, bad, tree, c)) for c in commits])
        last_good, first_bad, forge = commits[turn.good], commits[turn.bad], _FORGE.fullmatch(new.url)
        link = f"{forge[1]}/compare/{last_good}...{first_bad}" if forge else ""
        return Culprit(name, last_good, first_bad, link, turn.untested)

    def _search(self, places: Sequence[_Place]) -> _Turn:
        reasons: dict[int, str] = {}

        def answer(place: int) -> Answer:
            probe = self._probe(places[place])
            reasons[place] = probe.reason
            return probe.answer

        good, bad = find_turn(len(places), answer)
        return _Turn(good, bad, tuple(f"{places[at].name} ({reasons[at]})" for at in range(good + 1, bad)))

    def _probe(self, place: _Place) -> Probe:
        try:
            lock = place.lock()
        except NightrigError as error:
            if isinstance(error, Cancelled) or (isinstance(error, OutOfReach) and error.transient):
                raise
            return self._prober.unusable(place.name, str(error))
        return self._prober.probe(place.name, lock)
