"""The packages that one job's tests can import."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightrig.cache.urls import is_web, local_path, scrub
from nightrig.cache.uv import Link, Unsolvable
from nightrig.errors import ConfigError, SetupError
from nightrig.resolve.memo import Memo
from nightrig.resolve.pyproject import PyProject
from nightrig.resolve.requirements import GitLine, Line, Requirements, parse
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.sources import Trees
from nightrig.resolve.target import Target
from nightrig.resolve.torch_wheels import NAMES, SIBLINGS, TorchWheels, accepts
from nightrig.resolve.wheel_metadata import Build, read_build
from nightrig.values.job import Job
from nightrig.values.lock import Tree
from nightrig.values.suite import Suite

_CAP = re.compile(rf"(?:depends? on|requires?) ({'|'.join(NAMES)})(?:\[[^\]]*\])?(?:\{{[^}}]*\}})?[<>=!~]")


def pip_constraints(lookups: Memo) -> list[Line]:
    def read() -> list[Line]:
        found = Requirements((Path("/"),))
        for location in lookups.cache.network.pip.constraints:
            page = lookups.cache.network.page(location)
            if not page:
                raise ConfigError(f"pip's constraint file {scrub(location)} does not exist")
            name = f"pip's constraint file {location.rpartition('/')[2]}"
            found.add_file(page[1], name, local_path(location).parent, constraint=True)
        return found.constraints

    return lookups.once("constraints", read)


class Packages:
    def __init__(
        self,
        lookups: Memo,
        job: Job,
        suite: Suite,
        family: TorchWheels,
        source: Tree | None,
        backend: Tree | None,
    ) -> None:
        self.notes: list[str] = []
        self._lookups = lookups
        self._job = job
        self._family = family
        self._target = Target.of(job.settings)
        self._solver = Solver(lookups, self._target, job.indexes.default)
        self._overrides = [Line(parse(text, "override"), "override") for text in suite.override]
        names = {line.name for line in self._overrides}
        self._freed = tuple(name for name in NAMES if name in names or "torch" in names)
        self._unread_source: Tree | None = None
        self._provided: list[str] = []
        self._of_host = pip_constraints(lookups)
        self._wanted = self._read(suite, source, backend)
        self._wanted.drop_repositories({*names, *self._freed})
        self.installs_source = self._wanted.source_extras is not None
        self.commits: dict[str, str] = {}
        """The commit of each git requirement, by the hash of its archive."""

    def named_siblings(self) -> set[str]:
        return {
            x.name for x in self._wanted.lines if x.name in SIBLINGS and self._target.applies(x.requirement)
        }

    def specifier(self, name: str) -> str:
        """What the job would like of a sibling."""
        lines = (line for line in (*self._binding_lines(), *self._of_host) if line.name == name)
        return ",".join(
            str(clause) for line in lines for clause in sorted(line.requirement.specifier, key=str)
        )

    def solve(self) -> tuple[Link, ...]:
        """Some of the links may be WANTED."""
        self._refuse_replacements()
        trees = Trees(self._lookups, self._job.root, self.notes)
        lines = (line for line in self._wanted.git if self._target.applies(line.requirement))
        git = [(trees.of_requirement(line), line) for line in lines]
        self.commits = {tree.sha256: tree.commit for tree, _ in git}
        problem = replace(
            self._problem(self._wanted),
            provided=tuple(self._provided),
            source=self._unread_source,
            archives=tuple((tree.sha256, _extras(line.requirement.extras)) for tree, line in git),
        )
        try:
            return self._solver.solve(problem, f"the packages of {self._job.id}", self.notes)
        except Unsolvable as error:
            if re.match(r"Failed to (download and )?build|The build backend", str(error)):
                raise SetupError(
                    "install", f"a package cannot be built to read its requirements: {error}", str(error)
                ) from None
            if cap := _CAP.search(str(error)):
                raise self._conflict(cap[1], f"a dependency rules that out:\n{error}") from None
            raise ConfigError(f"the requirements cannot be met for {self._target}: {error}") from None

    def _read(self, suite: Suite, source: Tree | None, backend: Tree | None) -> Requirements:
        folder = self._lookups.cache.unpacked(source) if source else None
        wanted = Requirements((folder, self._job.root) if folder else (self._job.root,), notes=self.notes)
        wanted.constraints += [line for line in self._of_host if line.name not in NAMES]
        for text in suite.install:
            wanted.add(text, "install")
        for text in self._job.device.install:
            wanted.add(text, "the device's install")
        wanted.add("pytest", "nightrig")
        if backend:
            project = PyProject(self._lookups.cache.unpacked(backend), "the backend")
            for text in project.dependencies():
                if not re.match(r"torch(?![\w.-])", text):
                    wanted.add(text, project.origin)
        if backend and self._job.device.backend:
            self._provided.append(canonicalize_name(self._job.device.backend.package))
        if wanted.source_extras is not None:
            self._read_source(wanted, source)
        return wanted

    def _read_source(self, wanted: Requirements, source: Tree | None) -> None:
        if not source:
            raise ConfigError("install has `.`, which is the suite's source, and it has no `source`")
        folder = self._lookups.cache.unpacked(source)
        if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
            raise ConfigError("install has `.`, and the source has no pyproject.toml or setup.py at its top")
        project = PyProject(folder, "the source")
        if project.name == "torch":
            raise ConfigError(
                "install has `.`, and the source is torch itself, which the matrix chooses: remove it"
            )
        if not project.is_static:
            self._unread_source = source
            return
        self._provided.append(project.name)
        for text in project.dependencies(wanted.source_extras or ()):
            wanted.add(text, project.origin)

    def _binding_lines(self) -> list[Line]:
        """What the job itself says of torch and its siblings, and has not overridden."""
        lines = (*self._wanted.lines, *self._wanted.constraints, *self._wanted.git)
        bound = set(NAMES) - set(self._freed)
        return [line for line in lines if line.name in bound and self._target.applies(line.requirement)]

    def _refuse_replacements(self) -> None:
        chosen = {build.link.name: build.version for build in self._family.builds}
        for line in self._binding_lines():
            if line.requirement.url or isinstance(line, GitLine):
                raise self._conflict(line.name, f"{line.origin} takes {line.name} from a URL")
            if line.name in chosen and not accepts(line.requirement, chosen[line.name]):
                raise self._conflict(line.name, f"{line.origin} requires {line.requirement}")
        for line in self._of_host:
            if line.name in chosen and not accepts(line.requirement, chosen[line.name]):
                self.notes.append(
                    f"The matrix's torch takes precedence over {line.requirement} in {line.origin}."
                )

    def _problem(self, wanted: Requirements) -> SolveRequest:
        def texts(lines: Sequence[Line]) -> tuple[str, ...]:
            return tuple(str(line.requirement) for line in lines)

        requirements, chosen = texts(wanted.lines), self._family.builds
        backend = self._job.device.backend
        if backend and self._job.backend_version:
            chosen += (self._backend_release(f"{backend.package}=={self._job.backend_version}"),)
        elif backend and not (backend.git or backend.path):
            requirements += (backend.package,)
        from_index = bool(self._family.builds) and is_web(self._family.builds[0].link.url)
        return SolveRequest(
            requirements,
            tuple(wanted.options),
            texts(wanted.constraints),
            texts([line for line in self._overrides if line.name not in NAMES]),
            chosen,
            self._freed,
            extras=_extras(wanted.source_extras or set()),
            last_resort=self._family.index if from_index else "",
        )

    def _backend_release(self, pin: str) -> Build:
        """The backend without its own requirement on torch, which no nightly would satisfy."""
        problem = SolveRequest((str(parse(pin, "the backend")),), ("--no-deps", "--only-binary=:all:"))
        try:
            (link,) = self._solver.solve(problem, pin, self.notes)
        except Unsolvable as error:
            raise ConfigError(f"there is no wheel of the backend {pin} for {self._target}: {error}") from None
        build = read_build(self._lookups, link)
        asked = build.requirements(self._target).get("torch")
        for torch in self._family.builds[:1]:
            if asked and not accepts(asked, torch.version):
                self.notes.append(
                    f"{pin} asks for torch{asked.specifier}, and runs on torch {torch.version}."
                )
        others = (line for line in build.requires if canonicalize_name(Requirement(line).name) != "torch")
        return replace(build, requires=tuple(others))

    def _conflict(self, name: str, other_side: str) -> ConfigError:
        builds = [build.link for build in self._family.builds if build.link.name in ("torch", name)]
        has = " with ".join(f"{link.name} {link.version}" for link in builds) or "no torch"
        return ConfigError(
            f"the job tests {has}, but {other_side}\n"
            f"If that is stale, add `override: [{name}]` to the suite; or test another version with --torch"
        )


def _extras(names: set[str]) -> str:
    return f"[{','.join(sorted(names))}]" if names else ""
