"""Collects one job's requirements, checks them against the chosen torch, and solves them."""

import re
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightrig.cache.urls import local_path, scrub
from nightrig.cache.uv import FileLink, Unsolvable
from nightrig.errors import ConfigError, SetupError
from nightrig.resolve.project_copies import explain_build_failure, is_build_failure
from nightrig.resolve.requirements import GitLine, PyProject, RequirementLine, Requirements, parse
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.sources import SourceResolver
from nightrig.resolve.torch_index import SIBLINGS, TORCH_AND_SIBLINGS, TorchWheels, accepts
from nightrig.resolve.wheel_metadata import WheelMetadata
from nightrig.values.job import Job
from nightrig.values.lock import Tree
from nightrig.values.suite import Suite, build_variables

# Matches each place in uv's explanation where a dependency limits the version of a package.
_VERSION_LIMIT = re.compile(r"(?:depends? on|requires?) ([\w.-]+)(?:\[[^\]]*\])?(?:\{[^}]*\})?[<>=!~]")


class PackageResolver:
    """Finds the packages that one job's tests can import, for one choice of torch."""

    def __init__(
        self,
        solver: Solver,
        job: Job,
        suite: Suite,
        torch: TorchWheels,
        source: Tree | None,
        backend: Tree | None,
        backend_wheel: WheelMetadata | None,
    ) -> None:
        self.notes: list[str] = []
        self.commits: dict[str, str] = {}
        """The commit of each git requirement, by the hash of its archive."""
        self._solver = solver
        self._cache = solver.memo.cache
        self._target = solver.target
        self._job = job
        self._suite = suite
        self._torch = torch
        self.backend_package = canonicalize_name(job.device.backend.package) if job.device.backend else ""
        override_lines = [RequirementLine(parse(text, "override"), "override") for text in suite.override]
        overridden = {line.name for line in override_lines}
        self._unconstrained = tuple(name for name in TORCH_AND_SIBLINGS if overridden & {name, "torch"})
        self._chosen = torch.wheels
        """The wheels that the matrix decides: torch, what comes with it, and the backend's wheel."""
        self._fixed = set(TORCH_AND_SIBLINGS)
        if backend_wheel:
            self._chosen += (self._without_torch_requirement(backend_wheel),)
            name = self._chosen[-1].link.name
            self._fixed.add(name)
            if name in overridden:
                self._unconstrained += (name,)
        self.overrides = _texts(line for line in override_lines if line.name not in self._fixed)
        self._dynamic_source: Tree | None = None
        """The source, if only its build backend can tell its requirements."""
        self._provided: list[str] = []
        self._pip_constraints = solver.memo.once("constraints", self._read_pip_constraints)
        self._wanted = self._collect(suite, source, backend)
        self._wanted.take_from_index({*overridden, *self._unconstrained})
        self.notes += self._wanted.ignored_indexes
        self.installs_source = self._wanted.source_extras is not None

    def requirement_texts(self) -> set[str]:
        """Returns what the job requires directly, without git requirements."""
        return set(_texts(self._wanted.lines))

    def named_siblings(self) -> set[str]:
        """Returns the siblings that the job requires directly."""
        return {line.name for line in self._applicable(self._wanted.lines) if line.name in SIBLINGS}

    def specifier(self, name: str) -> str:
        """Returns the versions of a sibling that the job's requirements and pip's constraints allow."""
        lines = (line for line in (*self._lines_on_fixed(), *self._pip_constraints) if line.name == name)
        return ",".join(clause for line in lines for clause in sorted(map(str, line.requirement.specifier)))

    def solve(self) -> tuple[FileLink, ...]:
        """Returns one file for each package. A required sibling that was not chosen is NOT_CHOSEN."""
        self._check_against_chosen()
        try:
            return self._solver.solve(self._request(), f"the packages of {self._job.id}", self.notes)
        except Unsolvable as error:
            if is_build_failure(error):
                log = explain_build_failure(error)
                message = f"a package cannot be built to read its requirements: {log}"
                raise SetupError("install", message, log) from None
            for name in _VERSION_LIMIT.findall(str(error)):
                if name in self._fixed and name not in self._unconstrained:
                    raise self._conflict(name, f"a dependency rules that out:\n{error}") from None
            message = f"the requirements cannot be met for {self._target}: {error}"
            raise ConfigError("\n".join([message, *self._wanted.ignored_indexes])) from None

    def _read_pip_constraints(self) -> list[RequirementLine]:
        found = Requirements((Path("/"),))
        for location in self._cache.network.pip.constraints:
            page = self._cache.network.page(location)
            if not page:
                raise ConfigError(f"pip's constraint file {scrub(location)} does not exist")
            name = f"pip's constraint file {location.rpartition('/')[2]}"
            found.add_file(page[1], name, local_path(location).parent, constraint=True)
        return found.constraints

    def _collect(self, suite: Suite, source: Tree | None, backend: Tree | None) -> Requirements:
        folders = (self._cache.unpacked(source), self._job.root) if source else (self._job.root,)
        wanted = Requirements(folders)
        wanted.constraints += [line for line in self._pip_constraints if line.name not in self._fixed]
        for text in suite.install:
            wanted.add(text, "install")
        for text in self._job.device.install:
            wanted.add(text, "the device's install")
        wanted.add("pytest", "nightrig")
        if backend:
            self._provided.append(self.backend_package)
            project = PyProject(self._cache.unpacked(backend), "the backend")
            for text in project.dependencies():
                if not re.match(r"torch(?![\w.-])", text):
                    wanted.add(text, project.origin)
        if wanted.source_extras is not None:
            self._add_source_dependencies(wanted, source)
        return wanted

    def _add_source_dependencies(self, wanted: Requirements, source: Tree | None) -> None:
        if not source:
            raise ConfigError("`install` has `.`, which means the suite's source, but it has no `source`")
        folder = self._cache.unpacked(source)
        if not any((folder / name).is_file() for name in ("pyproject.toml", "setup.py")):
            raise ConfigError(
                "`install` has `.`, but the source has no pyproject.toml or setup.py at its top"
            )
        project = PyProject(folder, "the source")
        if project.name == "torch":
            raise ConfigError("remove `.` from `install`: the source is torch, which the matrix chooses")
        if not project.is_static:
            self._dynamic_source = source
            return
        self._provided.append(project.name)
        for text in project.dependencies(wanted.source_extras or ()):
            wanted.add(text, project.origin)

    def _applicable(self, lines: Iterable[RequirementLine]) -> list[RequirementLine]:
        return [line for line in lines if self._target.applies(line.requirement)]

    def _lines_on_fixed(self) -> list[RequirementLine]:
        """Returns the job's own requirements on the packages that the matrix decides, unless overridden."""
        lines = self._applicable((*self._wanted.lines, *self._wanted.constraints, *self._wanted.git))
        return [x for x in lines if x.name in self._fixed and x.name not in self._unconstrained]

    def _check_against_chosen(self) -> None:
        """Raises an error for a requirement that would replace the chosen torch, a sibling or the backend."""
        chosen = {wheel.link.name: wheel.version for wheel in self._chosen}
        for line in self._lines_on_fixed():
            if line.requirement.url or isinstance(line, GitLine):
                raise self._conflict(line.name, f"{line.origin} takes {line.name} from a URL")
            if line.name in chosen and not accepts(line.requirement, chosen[line.name]):
                raise self._conflict(line.name, f"{line.origin} requires {line.requirement}")
        for line in self._pip_constraints:
            if line.name in chosen and not accepts(line.requirement, chosen[line.name]):
                self.notes.append(
                    f"The matrix's {line.name} takes precedence over {line.requirement} in {line.origin}."
                )

    def _request(self) -> SolveRequest:
        wanted, backend = self._wanted, self._job.device.backend
        requirements = _texts(wanted.lines)
        if backend and not (self._job.backend_version or backend.git or backend.path):
            requirements += (backend.package,)
        sources, archives = SourceResolver(self._solver.memo, self._job.root, self.notes), []
        for line in wanted.git:
            if self._target.applies(line.requirement):
                tree = sources.of_requirement(line)
                self.commits[tree.sha256] = tree.commit
                archives.append((tree.sha256, tree.version, _extras(line.requirement.extras)))
        source = self._dynamic_source
        if source and self._suite.source:
            source = sources.with_tag_version(source, self._suite.source.git, "The source")
        variables = build_variables(self._job.device.env | self._suite.env)
        return SolveRequest(
            requirements,
            options=tuple(wanted.options),
            constraints=_texts(wanted.constraints),
            overrides=self.overrides,
            chosen=self._chosen,
            unconstrained=self._unconstrained,
            provided=tuple(self._provided),
            source=source,
            extras=_extras(wanted.source_extras or set()),
            archives=tuple(archives),
            backend=self.backend_package,
            variables={name: value for name, value in variables.items() if value is not None},
            fallback_index=self._torch.fallback_index(),
        )

    def _without_torch_requirement(self, wheel: WheelMetadata) -> WheelMetadata:
        """Returns the backend's wheel without its requirement on torch, which no nightly would satisfy."""
        pin = f"{wheel.link.name}=={wheel.link.version}"
        needed = wheel.requirements(self._target).get("torch")
        torch = self._torch.wheels[0].version if self._torch.wheels else None
        if needed and torch and not accepts(needed, torch):
            self.notes.append(f"{pin} asks for torch{needed.specifier}, and runs on torch {torch}.")
        others = (line for line in wheel.requires if canonicalize_name(Requirement(line).name) != "torch")
        return replace(wheel, requires=tuple(others))

    def _conflict(self, name: str, other_side: str) -> ConfigError:
        links = [wheel.link for wheel in self._chosen if wheel.link.name in ("torch", name)]
        tested = " with ".join(f"{link.name} {link.version}" for link in links) or "no torch"
        option = "--torch" if name in TORCH_AND_SIBLINGS else "the matrix's `backend` axis"
        return ConfigError(
            f"the job tests {tested}, but {other_side}\n"
            f"To ignore that, add `override: [{name}]` to the suite. Or test another version with {option}"
        )


def _texts(lines: Iterable[RequirementLine]) -> tuple[str, ...]:
    return tuple(str(line.requirement) for line in lines)


def _extras(names: set[str]) -> str:
    return f"[{','.join(sorted(names))}]" if names else ""
