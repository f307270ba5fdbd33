"""Turns the jobs of a run into locks. This is the main path of resolving.

Which siblings of torch (torchvision, torchaudio) a job needs is known only when its requirements are
solved, and the siblings decide which nightly all jobs can share. So torch is chosen and the jobs are
solved in rounds, until no job needs another sibling.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from msgspec.structs import astuple, replace
from packaging.requirements import Requirement
from packaging.version import Version

from nightrig.cache import Cache, archives
from nightrig.cache.network import OutOfReach
from nightrig.cache.urls import portable, scrub
from nightrig.cache.uv import BLOB, FileLink, Unsolvable
from nightrig.concurrency import in_background
from nightrig.errors import ConfigError, NightrigError
from nightrig.resolve.backend_wheels import backend_wheel
from nightrig.resolve.memo import HOUR, Answer, Memo, for_each_job, local_files
from nightrig.resolve.packages import PackageResolver
from nightrig.resolve.requirements import PyProject, parse
from nightrig.resolve.solver import NOT_CHOSEN, Solver, SolveRequest
from nightrig.resolve.sources import SourceResolver
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import (
    SIBLINGS,
    IncompleteTorch,
    TorchIndex,
    TorchWheels,
    accepts,
    comes_with_torch,
)
from nightrig.resolve.torch_versions import NightlyCandidates, PinnedTorch, choose_nightlies
from nightrig.resolve.wheel_metadata import built_from, lock_file
from nightrig.templates import suite_for
from nightrig.values.base import Say, digest
from nightrig.values.device import Access, Device
from nightrig.values.job import Axes, Indexes, Job
from nightrig.values.lock import Lock, Tree, Wheel
from nightrig.values.suite import Suite

T = TypeVar("T")

MAX_ROUNDS = 8
CRASH_TOOLS = ("pystack", "py-spy", "zstandard")
CRASH_TOOLS_LIFETIME = 30 * 24 * HOUR
"""They are updated rarely, because they are not under test and each change rebuilds images."""


def resolve(
    jobs: Sequence[Job], cache: Cache, say: Say, refresh: bool = False
) -> dict[str, Lock | NightrigError]:
    """Returns each job's lock, or the error that stopped that job. `refresh` ignores stored answers."""
    memo = Memo(cache, say, refresh)
    outcomes: dict[str, Lock | NightrigError] = {}

    def succeeded(results: dict[str, T | NightrigError]) -> dict[str, T]:
        outcomes.update({job: error for job, error in results.items() if isinstance(error, NightrigError)})
        return {job: value for job, value in results.items() if not isinstance(value, NightrigError)}

    active = succeeded(for_each_job(lambda job: JobResolver(memo, job), {job.id: job for job in jobs}))
    # The crash tools depend on no requirement, so they are looked up in the meantime.
    tools = in_background(functools.partial(for_each_job, JobResolver.crash_tools, active))
    for _ in range(MAX_ROUNDS):
        nightly = {job: each.candidates() for job, each in active.items() if each.wanted_torch == "nightly"}
        chosen = succeeded(choose_nightlies(nightly))
        active = {job: each for job, each in active.items() if job not in outcomes}
        settled = succeeded(for_each_job(functools.partial(JobResolver.solve, nightlies=chosen), active))
        active = {job: active[job] for job in settled}
        # A job that has just failed may have kept the others on an older nightly.
        lost_a_job = 0 < len(nightly.keys() & active.keys()) < len(nightly)
        if all(settled.values()) and not lost_a_job:
            break
    for job in (job for job in settled if not settled[job]):
        del active[job]
        outcomes[job] = ConfigError(
            "no torch can be chosen, because the source that comes with each one requires another: "
            "name a version of torch"
        )
    tools.result()
    outcomes |= for_each_job(JobResolver.lock, active)
    return {job.id: outcomes[job.id] for job in jobs}


class JobResolver:
    """Resolves one job: `solve` runs in each round, and `lock` after the last."""

    def __init__(self, memo: Memo, job: Job) -> None:
        self.job = job
        self.wanted_torch = job.settings["torch"]
        self._memo = memo
        self._notes: list[str] = []
        self._suite = suite_for(job.suite, job.device.type, job.settings)
        self._solver = Solver(memo, Target.of(job.settings), job.indexes.default)
        self._sources = SourceResolver(memo, job.root, self._notes)
        self._siblings = {text: "" for text in self._suite.install if text in SIBLINGS}

    def candidates(self) -> NightlyCandidates:
        index = TorchIndex(self._memo, self._solver.target, self.job.indexes.nightly)
        return NightlyCandidates(index, self._siblings)

    def solve(self, nightlies: dict[str, TorchWheels]) -> bool:
        """Pins the sources and solves the packages.

        Returns False if the job turns out to need other siblings, so that torch must be chosen again.
        """
        job, source, backend = self.job, self._suite.source, self.job.device.backend
        self._torch = nightlies.get(job.id, TorchWheels())
        if self.wanted_torch not in ("nightly", "none"):
            pinned = PinnedTorch(self._solver, job.device, job.indexes, self.wanted_torch)
            self._torch = pinned.find(self._siblings, self._notes)
        self._note_other_variant()
        self._source: Tree | None = None
        wheel = backend_wheel(self._solver, job, self._notes)
        from_source = backend and (backend.git or backend.path) and not wheel
        self._backend = self._sources.of_backend(backend) if backend and from_source else None
        if source and source.ref == "backend":
            built = self._solver.lock(wheel.link, "torch") if wheel else self._backend
            self._source = self._sources.at_backend(source, backend, built)
        elif source:
            torch = self._locked_torch() if source.ref == "torch" else None
            self._source = self._sources.of_suite(source, self._solver, torch)
        self._packages = PackageResolver(
            self._solver, job, self._suite, self._torch, self._source, self._backend, wheel
        )
        if self._torch.wheels and self._add_siblings(self._packages.named_siblings()):
            return False
        self._links = self._packages.solve()
        missing = {link.name for link in self._links if link.url == NOT_CHOSEN}
        if missing and not self._torch.wheels:
            raise ConfigError(
                f"the job has `torch: none`, but {' and '.join(sorted(missing))} is required by "
                f"{', '.join((*self._suite.install, *job.device.install))} or a dependency: name a torch"
            )
        return not self._add_siblings(missing)

    def _note_other_variant(self) -> None:
        """Notes a torch that was built for another device, as from a mirror that holds only CUDA builds."""
        if not self._torch.wheels:
            return
        torch, device = self._torch.wheels[0], self.job.device
        variant = torch.variant(self._solver.target)
        if not any(fnmatchcase(variant, pattern) for pattern in (device.variant, *device.default_index)):
            self._notes.append(
                f"torch {torch.version} is a {variant} build, and this device takes {device.variant}, so the "
                "backend may not load. Check `indexes` in the matrix."
            )

    def _add_siblings(self, names: set[str]) -> bool:
        """Adds to the siblings that the job needs. Returns True if the set, or a specifier, changed."""
        before = self._siblings
        self._siblings = {name: self._packages.specifier(name) for name in sorted({*before, *names})}
        return self._siblings != before

    def lock(self) -> Lock:
        job, torch = self.job, self._locked_torch()
        if self._source and self._suite.source and self._packages.installs_source:
            self._source = self._sources.with_tag_version(self._source, self._suite.source.git, "The source")
        wheels = [self._locked_package(link) for link in self._links]
        wheels = [self._torchcodec(wheel) if wheel.name == "torchcodec" else wheel for wheel in wheels]
        wheels += [self._solver.lock(link, "build") for link in self._build_requirements(wheels)]
        tools = self.crash_tools()
        wheels += [self._solver.lock(link, "tools") for link in tools]
        if missing := ", ".join(name for name in CRASH_TOOLS if all(link.name != name for link in tools)):
            self._notes.append(f"No wheel of {missing} is in reach, so a crash will leave less evidence.")
        baseline = self._sources.baseline(self._suite.baseline) if self._suite.baseline else ""
        commit = built_from(self._memo, torch) if torch else ""
        if not commit and self._source and self._source.ref == "torch":
            commit = self._source.commit
        return Lock(
            job=job.id,
            axes=self._public_axes(job.axes),
            settings=self._public_axes(job.settings),
            suite=self._public_suite(),
            device=self._public_device(),
            indexes=Indexes(*map(portable, astuple(job.indexes))),
            template=job.template,
            torch=torch.version if torch else "",
            torch_commit=commit,
            wheels=tuple(wheels),
            source=self._source,
            installs_source=self._packages.installs_source,
            backend_source=self._backend,
            base_image=self._memo.cache.host.base_images.get(job.settings["device"]) or job.device.base_image,
            baseline=baseline,
            seed=int(digest(job.id)[:7], 16),
            notes=tuple(dict.fromkeys((*self._torch.notes, *self._notes, *self._packages.notes))),
        )

    def crash_tools(self) -> tuple[FileLink, ...]:
        """Returns the wheels that read a crashed or hung job's stacks. A job can run without them."""
        solver = self._solver

        def request(*names: str) -> SolveRequest:
            return SolveRequest(names, ("--only-binary=:all:",))

        def as_many_as_possible(
            solve: Callable[[SolveRequest], tuple[FileLink, ...]],
        ) -> tuple[FileLink, ...]:
            links: tuple[FileLink, ...] = ()
            names: list[str] = []
            for name in CRASH_TOOLS:
                with contextlib.suppress(Unsolvable, OutOfReach):
                    links = solve(request(*names, name))
                    names.append(name)
            return links

        def look_up(has_old_answer: bool) -> Answer[tuple[FileLink, ...]]:
            try:
                links = solver.solve_now(request(*CRASH_TOOLS))
            except Unsolvable:
                links = as_many_as_possible(solver.solve_now)
            except OutOfReach:
                if has_old_answer:
                    raise
                links = as_many_as_possible(solver.offline)
            complete = {link.name for link in links}.issuperset(CRASH_TOOLS)
            return Answer(links, CRASH_TOOLS_LIFETIME if complete else HOUR, local_files(links))

        return self._memo.stored(["tools", solver.inputs()], tuple[FileLink, ...], look_up, [])

    def _locked_torch(self) -> Wheel | None:
        return self._locked_package(self._torch.wheels[0].link) if self._torch.wheels else None

    def _locked_package(self, link: FileLink) -> Wheel:
        if link.url.startswith(BLOB) and (commit := self._packages.commits.get(link.sha256)):
            return Wheel(link.name, link.version, link.filename, link.sha256, "suite", commit=commit)
        if self._torch.index and any(link == wheel.link for wheel in self._torch.wheels):
            return lock_file(self._memo, link, "torch", self._torch.index)
        is_backend = link.name == self._packages.backend_package
        return self._solver.lock(
            link, "torch" if comes_with_torch(link.name) or is_backend else "dependencies"
        )

    def _torchcodec(self, solved: Wheel) -> Wheel:
        """Returns the torchcodec from torch's own index, since PyPI's loads only beside a CUDA torch.

        It is not one of the siblings, because some indexes lack it. A wheelhouse's wheel is kept.
        """
        if not solved.url or not self._torch.index:
            return solved
        index = TorchIndex(self._memo, self._solver.target, self._torch.index, fail_fast=True)
        torch = self._torch.wheels[0].version
        wanted = Requirement(solved.name if torch.is_devrelease else f"{solved.name}=={solved.version}")

        def look_up(_: bool) -> Answer[FileLink]:
            link = index.sibling(wanted, torch).link
            return Answer(link, HOUR, local_files([link]))

        with contextlib.suppress(IncompleteTorch, OutOfReach):
            inputs = [str(wanted), str(torch), index.url, self._solver.inputs()]
            link = self._memo.stored(inputs, FileLink, look_up, self._notes)
            if accepts(wanted, Version(link.version)):
                return lock_file(self._memo, link, "torch", index.url)
        self._notes.append(
            f"{index} gave no torchcodec for torch {torch}, so it comes from the default index. "
            "That may be a CUDA build, which does not load beside another torch."
        )
        return solved

    def _build_requirements(self, wheels: list[Wheel]) -> list[FileLink]:
        """Solves what is needed to build the source, the backend and all sdists.

        A package that is also among the tested `wheels` gets the same version where that is possible.
        """
        cache, backend = self._memo.cache, self.job.device.backend
        lines: list[str] = []
        if self._source and self._packages.installs_source:
            lines += PyProject(cache.unpacked(self._source), "the source").build_requires()
        if self._backend and backend:
            named = [str(parse(line, "backend.build_requires")) for line in backend.build_requires]
            lines += named or PyProject(cache.unpacked(self._backend), "the backend").build_requires()
        for wheel in wheels:
            if not wheel.filename.endswith(".whl"):
                lines += self._sdist_build_requires(wheel)
        if not lines:
            return []
        prefer = {wheel.name: wheel.version for wheel in wheels if wheel.layer == "dependencies"}
        request = SolveRequest(
            tuple(sorted(set(lines))),
            overrides=self._packages.overrides,
            chosen=(),
            provided=(self._packages.backend_package,) if backend else (),  # Builds get the job's own.
            prefer=prefer,
        )
        try:
            links = self._solver.solve(request, f"the build requirements of {self.job.id}", self._notes)
        except Unsolvable as error:
            target = self._solver.target
            raise ConfigError(f"the build requirements cannot be met for {target}: {error}") from None
        return [link for link in links if link.url != NOT_CHOSEN]

    def _sdist_build_requires(self, sdist: Wheel) -> tuple[str, ...]:
        def look_up(_: bool) -> Answer[tuple[str, ...]]:
            with self._memo.cache.files.scratch() as scratch:
                archives.unpack(self._memo.cache.wheel(sdist), scratch)
                return Answer(PyProject(scratch, sdist.filename).build_requires())

        return self._memo.stored(["build requirements", sdist.sha256], tuple[str, ...], look_up, [])

    # A lock is shared with others. The methods below remove this host's paths and credentials from it.

    def _public_axes(self, axes: Axes) -> Axes:
        return {name: self._sources.public(v) if name == "backend" else v for name, v in axes.items()}

    def _public_suite(self) -> Suite:
        suite, public = self.job.suite, self._sources.public
        source = suite.source and replace(
            suite.source,
            git=public(suite.source.git),
            pypi=scrub(suite.source.pypi),
            path=public(suite.source.path),
            patches=tuple(map(public, suite.source.patches)),
        )
        by_device = {k: replace(v, install=self._public_lines(v.install)) for k, v in suite.by_device.items()}
        return replace(
            suite,
            source=source,
            baseline=public(suite.baseline),
            install=self._public_lines(suite.install),
            override=self._public_lines(suite.override),
            by_device=by_device,
        )

    def _public_device(self) -> Device:
        device, backend, public = self.job.device, self.job.device.backend, self._sources.public
        backend = backend and replace(backend, git=public(backend.git), path=public(backend.path))
        return replace(device, host=Access(), backend=backend, install=self._public_lines(device.install))

    def _public_lines(self, lines: tuple[str, ...]) -> tuple[str, ...]:
        final_path = re.compile(r"(?<=\s)/\S+$")
        return tuple(final_path.sub(lambda path: self._sources.public(path[0]), scrub(x)) for x in lines)
