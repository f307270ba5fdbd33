"""One job on its way to a lock."""

import re

import msgspec
from msgspec.structs import replace
from packaging.utils import canonicalize_name

from nightrig.cache.urls import portable, scrub
from nightrig.cache.uv import Link, Unsolvable
from nightrig.errors import ConfigError
from nightrig.resolve.memo import Memo
from nightrig.resolve.packages import Packages
from nightrig.resolve.pyproject import PyProject, sdist_build_requires
from nightrig.resolve.requirements import parse
from nightrig.resolve.solver import ARCHIVE, WANTED, Solver, SolveRequest
from nightrig.resolve.sources import Trees
from nightrig.resolve.target import Target
from nightrig.resolve.torch_wheels import NAMES, SIBLINGS, TorchWheels, is_triton
from nightrig.resolve.wheel_metadata import git_version, locked
from nightrig.templates import suite_for
from nightrig.values.base import digest
from nightrig.values.device import Access, Device
from nightrig.values.job import Axes, Indexes, Job
from nightrig.values.lock import Layer, Lock, Wheel
from nightrig.values.suite import Suite


class Draft:
    def __init__(self, lookups: Memo, job: Job) -> None:
        self.job = job
        self.target = Target.of(job.settings)
        self.notes: list[str] = []
        self._lookups = lookups
        self._suite = suite_for(job.suite, job.device.type, job.settings)
        self._solver = Solver(lookups, self.target, job.indexes.default)
        self._trees = Trees(lookups, job.root, self.notes)
        self.siblings = {text: "" for text in self._suite.install if text in SIBLINGS}
        """Those known to be needed. `solve` may find more."""

    def solve(self, family: TorchWheels) -> bool:
        """False if the job turns out to need other siblings than it was given: torch must be chosen again."""
        self._family = family
        source, backend = self._suite.source, self.job.device.backend
        torch = self._torch() if source and source.ref == "torch" else None
        self._source = self._trees.of_suite(source, self._solver, torch) if source else None
        is_built = backend and not self.job.backend_version and (backend.git or backend.path)
        self._backend = self._trees.of_backend(backend) if backend and is_built else None
        self._packages = Packages(self._lookups, self.job, self._suite, family, self._source, self._backend)
        if family.builds and self._need(self._packages.named_siblings()):
            return False
        self._links = self._packages.solve()
        wanted = {link.name for link in self._links if link.url == WANTED}
        if wanted and not family.builds:
            raise ConfigError(
                f"the job has `torch: none`, but {' and '.join(sorted(wanted))} is required by "
                f"{', '.join((*self._suite.install, *self.job.device.install))} or a dependency: name a torch"
            )
        return not self._need(wanted)

    def _need(self, names: set[str]) -> bool:
        """Whether that is news."""
        before = self.siblings
        self.siblings = {name: self._packages.specifier(name) for name in sorted({*before, *names})}
        return self.siblings != before

    def finish(self, tools: tuple[Link, ...]) -> Lock:
        job, torch = self.job, self._torch()
        wheels = [self._wheel(link) for link in self._links]
        wheels += [self._locked(link, "build") for link in self._build_requirements(wheels)]
        wheels += [self._locked(link, "tools") for link in tools]
        baseline = self._trees.baseline(self._suite.baseline) if self._suite.baseline else ""
        commit = git_version(self._lookups, torch) if torch else ""
        return Lock(
            job=job.id,
            axes=self._public_axes(job.axes),
            settings=self._public_axes(job.settings),
            suite=self._public_suite(),
            device=self._public_device(),
            indexes=Indexes(*map(portable, msgspec.structs.astuple(job.indexes))),
            template=job.template,
            torch=torch.version if torch else "",
            torch_commit=commit
            or (self._source.commit if self._source and self._source.ref == "torch" else ""),
            wheels=tuple(wheels),
            source=self._source,
            installs_source=self._packages.installs_source,
            backend_source=self._backend,
            base_image=self._lookups.cache.host.base_images.get(job.settings["device"])
            or job.device.base_image,
            baseline=baseline,
            seed=int(digest(job.id)[:7], 16),
            notes=tuple(dict.fromkeys((*self._family.notes, *self.notes, *self._packages.notes))),
        )

    def _torch(self) -> Wheel | None:
        builds = self._family.builds
        return locked(self._lookups, builds[0].link, "torch", self._family.index) if builds else None

    def _locked(self, link: Link, layer: Layer) -> Wheel:
        return locked(self._lookups, link, layer, self.job.indexes.default)

    def _wheel(self, link: Link) -> Wheel:
        if link.url.startswith(ARCHIVE):
            commit = self._packages.commits[link.sha256]
            return Wheel(link.name, link.version, link.filename, link.sha256, "suite", commit=commit)
        if self._family.index and any(link == build.link for build in self._family.builds):
            return locked(self._lookups, link, "torch", self._family.index)
        backend = self.job.device.backend
        is_backend = backend and link.name == canonicalize_name(backend.package)
        return self._locked(
            link, "torch" if link.name in NAMES or is_triton(link.name) or is_backend else "dependencies"
        )

    def _build_requirements(self, wheels: list[Wheel]) -> list[Link]:
        """Of all that must be built. Where they overlap with the tested packages, the versions agree."""
        cache, backend = self._lookups.cache, self.job.device.backend
        lines: list[str] = []
        if self._source and self._packages.installs_source:
            lines += PyProject(cache.unpacked(self._source), "the source").build_requires()
        if self._backend and backend:
            named = [str(parse(line, "backend.build_requires")) for line in backend.build_requires]
            lines += named or PyProject(cache.unpacked(self._backend), "the backend").build_requires()
        for wheel in wheels:
            if not wheel.filename.endswith(".whl"):
                lines += sdist_build_requires(self._lookups, wheel)
        if not lines:
            return []
        prefer = {wheel.name: wheel.version for wheel in wheels if wheel.layer == "dependencies"}
        problem = SolveRequest(tuple(sorted(set(lines))), chosen=(), prefer=prefer)
        try:
            links = self._solver.solve(problem, f"the build requirements of {self.job.id}", self.notes)
        except Unsolvable as error:
            raise ConfigError(f"the build requirements cannot be met for {self.target}: {error}") from None
        return [link for link in links if link.url != WANTED]

    def _public_axes(self, axes: Axes) -> Axes:
        return {name: self._trees.shown(v) if name == "backend" else v for name, v in axes.items()}

    def _public_suite(self) -> Suite:
        suite, shown = self.job.suite, self._trees.shown
        source = suite.source and replace(
            suite.source,
            git=shown(suite.source.git),
            pypi=scrub(suite.source.pypi),
            path=shown(suite.source.path),
            patches=tuple(map(shown, suite.source.patches)),
        )
        return replace(
            suite,
            source=source,
            baseline=shown(suite.baseline),
            install=self._public_lines(suite.install),
            override=self._public_lines(suite.override),
            by_device={
                k: replace(v, install=self._public_lines(v.install)) for k, v in suite.by_device.items()
            },
        )

    def _public_device(self) -> Device:
        device, shown = self.job.device, self._trees.shown
        backend = device.backend
        backend = backend and replace(backend, git=shown(backend.git), path=shown(backend.path))
        return replace(device, host=Access(), backend=backend, install=self._public_lines(device.install))

    def _public_lines(self, lines: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(re.sub(r"(?<=\s)/\S+$", lambda m: self._trees.shown(m[0]), scrub(x)) for x in lines)
