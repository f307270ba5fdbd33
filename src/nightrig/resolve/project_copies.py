"""Prepares the projects whose build backend uv must run to learn their requirements.

uv runs a backend with the build requirements that its project declares, and applies no override to them.
So it would install the torch that a project pins, and none for a `setup.py` that only imports torch.
It is therefore given a copy of each such project, in which the build requirements suit the job.
"""

import os
import re
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from nightrig.cache import Cache, archives
from nightrig.cache.uv import BLOB, FileLink, Unsolvable
from nightrig.resolve.requirements import PyProject
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TORCH_AND_SIBLINGS

if TYPE_CHECKING:
    from nightrig.resolve.solver import SolveRequest

_BUILD_FAILURE = re.compile(
    r"Failed to (?:download and )?build(?: `([\w.-]+)(?:==(\S+?)`)?)?|The build backend"
)
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)")


def is_build_failure(error: Unsolvable) -> bool:
    return bool(_BUILD_FAILURE.match(str(error)))


def explain_build_failure(error: Unsolvable) -> str:
    """Returns uv's message with advice that a suite can follow, in place of uv's own."""
    text = re.split(r"\n\s*hint: This error likely indicates", str(error))[0].rstrip()
    missing = _MISSING_MODULE.search(text)
    if not missing:
        return text
    advice = (
        "name a torch for the job" if missing[1] == "torch" else "add its package to the suite's `install`"
    )
    return f"{text}\nIts build imports {missing[1]}, which is not among its build requirements: {advice}"


@dataclass
class ProjectCopies:
    """Holds the copies for one request. The source and git requirements are always copied.

    An sdist is copied when its build fails, or when the job has variables: uv would otherwise
    remember its requirements from a job with other variables.
    """

    cache: Cache
    request: "SolveRequest"
    file_of: Callable[[FileLink], Path]
    """Downloads a file."""
    find_sdist: Callable[[str, str], FileLink]
    """Finds the sdist with this name and version."""

    def __post_init__(self) -> None:
        self.sdists: dict[str, FileLink] = {}
        """The sdists to copy, by package name."""
        self._chosen = {wheel.link.name: wheel.link for wheel in self.request.chosen or ()}
        self._undeclared: set[str] = set()
        """The packages that a build backend imports without declaring them."""
        self._originals: dict[str, FileLink] = {}
        """The file from which each archive was copied, by the archive's URL."""
        self._needs_torch = False

    def learn_from(self, error: Unsolvable) -> bool:
        """Notes what a failed build lacked. Returns True if another try may then succeed."""
        failure = _BUILD_FAILURE.match(str(error))
        if not failure or self.request.chosen is None:
            return False
        before = len(self.sdists), len(self._undeclared)
        name = canonicalize_name(failure[1] or "")
        url = next((line.url for line in self._requirements() if _name(line) == name and line.url), "")
        if name not in self.sdists and url:
            self.sdists[name] = FileLink(name, "", re.split(r"[?#]", url)[0].rpartition("/")[2], url)
        elif name not in self.sdists and failure[2]:
            self.sdists[name] = self.find_sdist(name, failure[2])
        missing = _MISSING_MODULE.search(str(error))
        if missing and (package := self._package_of(missing[1])) not in ("", name):
            self._undeclared.add(package)
        elif "torch" in self._chosen and "torch" in str(error).lower():
            self._undeclared.add("torch")  # Many projects catch the ImportError, and print their own text.
        return before != (len(self.sdists), len(self._undeclared))

    def add_sdists_for_variables(self, solution: Iterable[FileLink]) -> bool:
        """Returns True if the solution has sdists whose requirements were read without the variables."""
        new = {
            link.name: link
            for link in solution
            if link.filename and not link.filename.endswith(".whl") and not link.url.startswith(BLOB)
            if link.name not in self.sdists and self.request.variables
        }
        self.sdists |= new
        return bool(new)

    def write(self, scratch: Path) -> tuple[list[str], list[str]]:
        """Writes the copies. Returns the request's requirements, and the constraints that select copies."""
        request, lines, constraints = self.request, list(self.request.requirements), []
        if request.source:
            self.cache.checkout(request.source, scratch / "source")
            self._adapt(scratch / "source", "the source", request.source.version)
            lines.append((scratch / "source").as_uri() + request.extras)
        for sha256, version, extras in request.archives:
            link = FileLink("", version, "archive.tar.gz", BLOB + sha256, sha256)
            lines.append(self._copy_archive(link, self.cache.blob(sha256), scratch) + extras)
        for name, link in self.sdists.items():
            url = self._copy_archive(link, self.file_of(link), scratch)
            lines = [line.replace(link.url, url) for line in lines]
            constraints.append(f"{name} @ {url}")
        return lines, constraints

    def original_of(self, url: str) -> FileLink | None:
        return self._originals.get(url)

    def build_constraints(self) -> list[str]:
        """Returns constraints that keep uv from fetching another torch than the job's for any build."""
        if "torch" not in self._chosen:
            return []
        return [self._job_wheel("torch") if self._needs_torch else "torch<0"]

    def variables(self) -> dict[str, str]:
        """Returns the variables for the build backends. As in a build, torch must not load a backend."""
        has_copies = self.request.source or self._originals
        return {**(self.request.variables if has_copies else {}), "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}

    def _copy_archive(self, link: FileLink, archive: Path, scratch: Path) -> str:
        """Writes the copy of an sdist or a git requirement, and returns its URL."""
        folder = scratch / f"project{len(self._originals)}"
        copy = folder.with_suffix(".zip" if link.filename.endswith(".zip") else ".tar.gz")
        archives.unpack(archive, folder)
        if self._adapt(folder, link.name or "a git requirement", link.version):
            copy = folder.with_suffix(".tar.gz")
            archives.pack(folder, {name: os.lstat(folder / name) for name in archives.walk(folder)}, copy)
        else:
            shutil.copyfile(archive, copy)
        self._originals[copy.as_uri()] = link
        return copy.as_uri()

    def _adapt(self, folder: Path, owner: str, version: str) -> bool:
        """Makes a copy's build requirements and version suit the job. Returns True if a file changed."""
        project, info = PyProject(folder, owner), folder / "PKG-INFO"
        declared = {_name(Requirement(line)): line for line in project.build_requires()}
        names = (*declared, *sorted(self._undeclared - declared.keys()))
        wanted = {name: line for name in names if (line := self._build_requirement(name))}
        lines = [line for line in project.build_requires() if self._is_kept(_name(Requirement(line)))]
        lines += wanted.values()
        changed = lines != list(project.build_requires())
        if changed:
            project.set_build_requires(lines)
        self._needs_torch |= "torch" in wanted
        if project.takes_version_from_git() and not os.path.lexists(info):
            # Without .git, setuptools-scm reads the version from this file.
            info.write_text(f"Metadata-Version: 2.1\nName: {project.name}\nVersion: {version or '0.0.0'}\n")
            changed = True
        return changed

    def _is_kept(self, name: str) -> bool:
        """Returns whether a project's own requirement on this package counts."""
        decided = {*TORCH_AND_SIBLINGS, self.request.backend} if "torch" in self._chosen else set()
        return name not in decided and all(_name(Requirement(x)) != name for x in self.request.overrides)

    def _build_requirement(self, name: str) -> str:
        """Returns the line with which the job itself provides this package to a build, or ""."""
        if name in self._chosen:
            # A backend may need its toolkit, so it is installed only for a build that fails without it.
            return self._job_wheel(name) if name in TORCH_AND_SIBLINGS or name in self._undeclared else ""
        lines = [*map(Requirement, self.request.overrides)]
        lines += self._requirements() if name in self._undeclared else []
        return next((str(line) for line in lines if _name(line) == name), "")

    def _job_wheel(self, name: str) -> str:
        link = self._chosen[name]
        if Target.of_host().rank(link) is None:
            return name  # The job's own wheel cannot be imported here, so any release must do.
        return f"{name} @ {self.file_of(link).as_uri()}"

    def _package_of(self, module: str) -> str:
        """Returns the package of the job that probably has this module, as PyYAML has `yaml`, or ""."""
        name = canonicalize_name(module)
        known = {*self._chosen, *map(_name, self._requirements())} - self.sdists.keys()
        return next((each for each in (name, f"py{name}") if each in known), "")

    def _requirements(self) -> list[Requirement]:
        return [Requirement(line) for line in self.request.requirements]


def _name(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)
