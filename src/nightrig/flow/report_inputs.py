"""Finds the runs and JUnit files among the paths that are given to `report`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightrig.errors import ConfigError
from nightrig.flow.run_setup import refuse_repro
from nightrig.flow.stored_run import RUN_MARKERS, StoredRun
from nightrig.flow.unread_results import unread_results
from nightrig.store import open_store
from nightrig.values.base import Say
from nightrig.values.host import Host
from nightrig.values.plan import Plan


@dataclass(frozen=True, eq=False)
class InputRun:
    """A run or a saved plan that is given to `report`."""

    files: StoredRun
    plan: Plan


@dataclass(frozen=True)
class ReportInputs:
    runs: list[InputRun]
    junit_files: list[Path]
    saved_plan: InputRun | None
    """The plan of `--plan`."""

    @property
    def plans_and_runs(self) -> list[InputRun]:
        return [self.saved_plan, *self.runs] if self.saved_plan else self.runs

    @property
    def store(self) -> str:
        """The store that all the inputs name, or nothing. A part that names none follows its saved plan."""
        saved = self.saved_plan.plan if self.saved_plan else None
        named = {
            run.plan.store or (saved.store if saved and saved.id == run.plan.id else "") for run in self.runs
        }
        if saved and not self.runs:
            return saved.store
        return named.pop() if len(named) == 1 else ""


def find_inputs(paths: Sequence[str], saved_plan: str, host: Host, say: Say) -> ReportInputs:
    """With a saved plan, an empty path is no error: the plan's jobs are then reported as missing."""
    saved = _opened(StoredRun.open(saved_plan, host)) if saved_plan else None
    found: dict[str, StoredRun] = {}
    junit_files: dict[Path, Path] = {}
    for path in paths:
        runs, files = _search(path, host)
        for problem in _unread(path, runs, host):
            if not saved:
                raise ConfigError(problem)
            say(problem)  # The plan's jobs that are missing become errors.
        if not (runs or files):
            if not saved:
                raise ConfigError(f"{path}: no run folder or JUnit file there")
            say(f"{path}: no run folder or JUnit file there")
        found |= {run.url: run for run in runs}
        junit_files |= {file.resolve(): file for file in files}
    kept = [run for run in map(_opened, found.values()) if not saved or _belongs_to(saved.plan, run, say)]
    kept += [earlier for run in kept for earlier in _tries_set_aside(run) if earlier.files.url not in found]
    for run in kept:
        refuse_repro(run.plan, run.files.url)
    return ReportInputs(kept, list(junit_files.values()), saved)


def _opened(run: StoredRun) -> InputRun:
    return InputRun(run, run.plan())


def _tries_set_aside(run: InputRun) -> Iterator[InputRun]:
    """Yields the tries of a part that were moved to `earlier/` when it ran again with the same `--out`."""
    if not run.plan.part:
        return
    aside = run.files.store.at("earlier")
    for name in aside.folders():
        if name.startswith(run.plan.id) and aside.at(name).exists("plan.json"):
            earlier = _opened(StoredRun(aside.at(name)))
            if earlier.plan.part == run.plan.part and "" < earlier.plan.try_id < run.plan.try_id:
                yield earlier


def _search(location: str, host: Host) -> tuple[list[StoredRun], list[Path]]:
    """Returns the runs and the JUnit files at or below one path."""
    path = Path(location)
    if path.is_file() and path.suffix != ".zip" and path.name not in RUN_MARKERS:
        return [], [path]
    runs = StoredRun.find(location, host)
    files = sorted(_files_outside_runs(path, {run.url for run in runs}))
    for archive in (file for file in files if file.suffix == ".zip"):
        runs += StoredRun.find(str(archive), host)
    return runs, [file for file in files if file.suffix == ".xml"]


def _unread(location: str, runs: Sequence[StoredRun], host: Host) -> Iterator[str]:
    """Describes the results that `_search` has passed over in a folder or a zip, and in the folder's zips."""
    path = Path(location)
    if not (path.is_dir() or (path.suffix == ".zip" and path.is_file())):
        return
    zips = [file for file in _files_outside_runs(path, {run.url for run in runs}) if file.suffix == ".zip"]
    for each in (path, *zips):
        store = open_store(str(each), host.s3)
        if not any(run.url == store.url for run in runs):
            yield from unread_results(store, runs)


def _files_outside_runs(folder: Path, runs: set[str]) -> Iterator[Path]:
    """Yields the plain files below `folder` that belong to none of these runs."""
    for top, folders, names in os.walk(folder):
        if os.path.abspath(top) in runs:
            folders.clear()
            continue
        for path in (Path(top, name) for name in (*folders, *names)):
            if path.is_symlink():
                _refuse_outward_link(path, folder)
            elif path.is_file():
                yield path


def _refuse_outward_link(link: Path, folder: Path) -> None:
    """Refuses a link that may lead to results elsewhere, because they must not be left out in silence."""
    may_hold_results = link.is_dir() or link.suffix in (".xml", ".zip") or link.name in RUN_MARKERS
    if may_hold_results and not Path(os.path.realpath(link)).is_relative_to(folder.resolve()):
        raise ConfigError(
            f"{link} is a link that leads out of {folder}, and nightrig does not follow it: "
            "remove it, and name its target on the command line if you want that reported"
        )


def _belongs_to(plan: Plan, run: InputRun, say: Say) -> bool:
    """Returns False for last night's run or a repro, which may have the same locks as a part of the plan."""
    if run.plan.id < plan.id:
        say(f"{run.files.url} is left out: its run, {run.plan.id}, is older than the plan {plan.id}")
        return False
    if run.plan.choice.repeats != plan.choice.repeats:
        say(f"{run.files.url} is left out: it is a repro, and no part of the plan {plan.id}")
        return False
    return True
