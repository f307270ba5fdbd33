"""Reads requirements from `install`, from requirement files as pip does, and from pyproject.toml."""

import ast
import contextlib
import json
import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import parse_qs

import msgspec
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from nightrig.cache.urls import is_web, scrub
from nightrig.errors import ConfigError, suggest

T = TypeVar("T")

MAX_FILES = 200
MAX_BYTES = 4 << 20

_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_SOURCE = re.compile(r"\./?\s*(\[[\w\s,.-]*\])?")
_GIT = re.compile(
    r"(?:(?P<name>[\w.-]+\s*(?:\[[^\]]*\])?)\s*@\s*)?git\+(?P<url>\S+?)(?:(?:\s+;|;\s)(?P<marker>.*))?"
)
_NAME_AND_EXTRAS = re.compile(r"\s*([\w.-]+)\s*(?:\[([^\]]*)\])?")
_VERSION_FROM_GIT = re.compile(r"setuptools[-_]scm|hatch[-_]vcs|flit[-_]scm", re.IGNORECASE)
# Its group is a TOML array of strings, with comments, that a key `requires` may have as its value.
_REQUIRES_ARRAY = re.compile(r"""requires(?=["']?\s*=\s*(\[(?:"(?:\\.|[^"\\])*"|'[^']*'|#.*|[^]"'#])*+\]))""")
_INDEX_OPTION = re.compile(r"-[if]|--((extra-)?index-url|find-links|no-index|trusted-host)")
_IGNORED_OPTIONS = ("--prefer-binary", "--require-hashes", "--use-feature")


@dataclass(frozen=True)
class RequirementLine:
    requirement: Requirement
    origin: str
    """Where it was written, for messages."""

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)


@dataclass(frozen=True)
class GitLine(RequirementLine):
    """A requirement from a git repository. Its name is `unnamed` if the line gives none."""

    url: str
    ref: str
    subdirectory: str


@dataclass
class Requirements:
    """Collects requirement lines. Files are looked for in `folders`, in order, and nowhere else."""

    folders: tuple[Path, ...] = ()
    lines: list[RequirementLine] = field(default_factory=list)
    constraints: list[RequirementLine] = field(default_factory=list)
    git: list[GitLine] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """Options for uv."""
    source_extras: set[str] | None = None
    """The extras of `.`, or None if the source itself is not installed."""
    ignored_indexes: list[str] = field(default_factory=list)
    """A note for each line that names an index."""
    _read: set[tuple[Path, bool]] = field(default_factory=set)

    def add(self, text: str, origin: str, beside: Path | None = None, constraint: bool = False) -> None:
        """Adds one line. `beside` is the folder of the file that it comes from."""
        text = re.sub(r"\s+--hash[=\s]+\S+", "", text.strip())
        if option := _OPTION.fullmatch(text):
            self._add_option(option[1], option[2].strip("'\""), origin, beside, constraint)
        elif source := _SOURCE.fullmatch(text):
            self.source_extras = (self.source_extras or set()) | set(re.findall(r"[\w.-]+", source[1] or ""))
        elif (git := _GIT.fullmatch(text)) and not constraint:
            self.git.append(_git_line(git, origin))
        else:
            (self.constraints if constraint else self.lines).append(
                RequirementLine(parse(text, origin), origin)
            )

    def add_file(self, data: bytes, name: str, beside: Path | None, constraint: bool) -> None:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{name} is not UTF-8: save it as UTF-8") from None
        for number, line in _logical_lines(text):
            self.add(line, f"{name}:{number}", beside, constraint)

    def take_from_index(self, names: set[str]) -> None:
        """Replaces the git requirements of these packages with ordinary ones."""
        self.lines += [
            RequirementLine(line.requirement, line.origin) for line in self.git if line.name in names
        ]
        self.git = [line for line in self.git if line.name not in names]

    def _add_option(
        self, option: str, value: str, origin: str, beside: Path | None, constraint: bool
    ) -> None:
        if _INDEX_OPTION.fullmatch(option):
            self.ignored_indexes.append(
                f"{origin}: {option} is ignored. Put that setting in pip's configuration (or a variable "
                "such as PIP_EXTRA_INDEX_URL), or name the index under `indexes` in matrix.yaml."
            )
        elif option == "--pre":
            self.options = list(dict.fromkeys([*self.options, "--prerelease=allow"]))
        elif option in _IGNORED_OPTIONS:
            pass
        elif not value:
            raise ConfigError(
                f"{origin}: {option} needs a value in the same item, as in `-r requirements.txt`"
            )
        elif option in ("-r", "--requirement", "-c", "--constraint"):
            self._include(value, origin, beside, option in ("-c", "--constraint"))
        elif option == "--group":
            self._add_group(value, origin)
        elif option in ("-e", "--editable") and not value.startswith("-"):
            self.add(value, origin, beside, constraint)
        elif option in ("--no-binary", "--only-binary") and re.fullmatch(r"[\w:][\w.,:\s-]*", value):
            self.options += [f"{option}={name}" for name in re.findall(r"[^,\s]+", value)]
        else:
            raise ConfigError(
                f"{origin}: {option} {scrub(value)} is not supported; -r, -c, -e, --group and --no-binary are"
            )

    def _add_group(self, value: str, origin: str) -> None:
        """Adds a dependency group (PEP 735), written as pip takes it: `NAME` or `DIR/pyproject.toml:NAME`."""
        file, _, group = value.rpartition(":")
        path, root = self._find(file or "pyproject.toml", origin, None)
        project = PyProject(path.parent, "the source" if path.parent == root else path.parent.name)
        for text in project.group(group):
            own = _NAME_AND_EXTRAS.match(text)
            if own and canonicalize_name(own[1]) == project.name and path.parent == self.folders[0].resolve():
                # The project names itself. It means the source, not a release on an index.
                text = f".[{own[2] or ''}]"
            self.add(text, f"the group {group} in {project.origin}")

    def _include(self, name: str, origin: str, beside: Path | None, constraint: bool) -> None:
        path, root = self._find(name, origin, beside)
        if len(self._read) == MAX_FILES or path.stat().st_size > MAX_BYTES:
            raise ConfigError(
                f"{origin}: a suite may read {MAX_FILES} requirement files of {MAX_BYTES >> 20} MiB"
            )
        if (path, constraint) not in self._read:
            self._read.add((path, constraint))
            self.add_file(path.read_bytes(), str(path.relative_to(root)), path.parent, constraint)

    def _find(self, name: str, origin: str, beside: Path | None) -> tuple[Path, Path]:
        """Returns a requirement file, and the one of `folders` that holds it."""
        roots = [folder.resolve() for folder in self.folders]
        for folder in [beside] if beside else roots:
            path = (folder / name.replace("\0", "?")).resolve()
            for root in roots:
                if path.is_relative_to(root) and path.is_file():
                    return path, root
        raise ConfigError(f"{origin}: there is no file {scrub(name)} in the source or beside matrix.yaml")


def parse(text: str, origin: str) -> Requirement:
    """Parses a requirement, and refuses one that names a local path, which a lock cannot hold."""
    shown = scrub(text)
    try:
        requirement = Requirement(text)
    except InvalidRequirement as error:
        if not re.match(r"[./~]|\w+:|[\w.-]+/", text):
            raise ConfigError(
                f"{origin}: {shown!r} is not a requirement: {str(error).splitlines()[0]}"
            ) from None
        requirement = None
    if not requirement or not is_web(requirement.url or "https://") or requirement.name.endswith(".whl"):
        raise ConfigError(
            f"{origin}: {shown!r} cannot be locked. Write `.` for the source, `NAME @ https://...` or "
            "`NAME @ git+URL@REF`; or put its wheel in a wheelhouse, and write its name"
        )
    return requirement


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line with its number, without comments and with continued lines joined."""
    start, joined = 0, ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        start, joined = start or number, joined + line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield start, joined
            start, joined = 0, ""


def _git_line(match: re.Match[str], origin: str) -> GitLine:
    address, _, fragment = match["url"].partition("#")
    details = {key: values[0] for key, values in parse_qs(fragment).items()}
    parts = re.fullmatch(r"(\w+://[^/]*/[^@]*)(?:@(.+))?", address)
    if not parts:
        raise ConfigError(f"{origin}: write a git requirement as NAME @ git+https://HOST/PATH@REF")
    name = match["name"] or details.get("egg", "unnamed")
    requirement = parse(f"{name}; {match['marker']}" if match["marker"] else name, origin)
    return GitLine(requirement, origin, parts[1], parts[2] or "", details.get("subdirectory", ""))


class PyProject:
    """The pyproject.toml of a source tree. A missing file reads as an empty one."""

    def __init__(self, folder: Path, owner: str) -> None:
        self.origin = f"pyproject.toml of {owner}"
        self._data: dict[str, Any] = {}
        self._path = path = folder / "pyproject.toml"
        if path.is_file() and path.resolve().is_relative_to(folder.resolve()):
            try:
                self._data = tomllib.loads(path.read_text("utf-8-sig"))
            except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
                raise ConfigError(f"{self.origin} cannot be read: {error}") from None

    @property
    def name(self) -> str:
        return canonicalize_name(self._get(str, "", "project", "name"))

    @property
    def is_static(self) -> bool:
        """Returns whether its requirements can be read without running its build backend."""
        dynamic = set(self._get(list[str], [], "project", "dynamic"))
        return bool(self.name) and not dynamic & {"dependencies", "optional-dependencies"}

    def build_requires(self) -> tuple[str, ...]:
        lines = self._get(tuple[str, ...], ("setuptools", "wheel"), "build-system", "requires")
        return tuple(str(parse(line, self.origin)) for line in (*lines, *self._setup_requires()))

    def _setup_requires(self) -> list[str]:
        """Returns the build requirements that setup.py writes out. The file is read, and is not run."""
        path, lines = self._path.with_name("setup.py"), []
        try:
            tree = ast.parse(path.read_bytes() if path.is_file() and not path.is_symlink() else "")
        except (SyntaxError, ValueError, RecursionError):
            return []
        for node in ast.walk(tree):
            if isinstance(node, ast.keyword) and node.arg == "use_scm_version":
                lines.append("setuptools-scm")
            elif isinstance(node, ast.keyword) and node.arg == "setup_requires":
                with contextlib.suppress(ValueError, TypeError):  # It is computed, or is not a list.
                    listed = msgspec.convert(ast.literal_eval(node.value), list[str])
                    lines += [str(Requirement(line)) for line in listed]
        return lines

    def dependencies(self, extras: Iterable[str] = ()) -> list[str]:
        """Returns its requirements with those of the extras, which may name further extras of it."""
        tables = self._get(dict[str, list[str]], {}, "project", "optional-dependencies")
        optional: dict[str, list[str]] = {canonicalize_name(name): lines for name, lines in tables.items()}
        lines = list(self._get(list[str], [], "project", "dependencies"))
        pending, seen = sorted(extras), set()
        while pending:
            extra = canonicalize_name(pending.pop())
            if extra not in optional:
                advice = suggest(extra, optional)
                if extra in self._groups():
                    advice = f"it has a dependency group of that name: add `--group {extra}` to `install`"
                raise ConfigError(f"{self.origin} has no extra {extra!r}; {advice}")
            if extra not in seen:
                seen.add(extra)
                for line in optional[extra]:
                    own = _NAME_AND_EXTRAS.match(line)
                    if own and canonicalize_name(own[1]) == self.name:
                        pending += re.findall(r"[\w.-]+", own[2] or "")
                    else:
                        lines.append(line)
        return lines

    def group(self, name: str) -> list[str]:
        """Returns the requirements of a dependency group, and of the groups that it includes."""
        groups, lines, pending, seen = self._groups(), [], [name], set()
        while pending:
            name = canonicalize_name(pending.pop())
            if name not in groups:
                raise ConfigError(f"{self.origin} has no dependency group {name!r}; {suggest(name, groups)}")
            if name not in seen:
                seen.add(name)
                lines += [item for item in groups[name] if isinstance(item, str)]
                pending += [item.get("include-group", "") for item in groups[name] if isinstance(item, dict)]
        return lines

    def _groups(self) -> dict[str, list[str | dict[str, str]]]:
        table = self._data.get("dependency-groups", {})
        try:
            groups = msgspec.convert(table, dict[str, list[str | dict[str, str]]])
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self.origin}: dependency-groups is not valid: {error}") from None
        return {canonicalize_name(name): items for name, items in groups.items()}

    def takes_version_from_git(self) -> bool:
        return any(map(_VERSION_FROM_GIT.match, self.build_requires()))

    def set_build_requires(self, lines: list[str]) -> None:
        """Rewrites the file with these build requirements. The rest of its text stays as it is."""
        text, array = self._path.read_text("utf-8-sig") if self._data else "", json.dumps(lines)
        edits = [text[: old.start(1)] + array + text[old.end(1) :] for old in _REQUIRES_ARRAY.finditer(text)]
        edits.append(f"{text}\n[build-system]\nrequires = {array}\n")
        wanted = self._data | {"build-system": self._data.get("build-system", {}) | {"requires": lines}}
        for edited in edits:
            with contextlib.suppress(tomllib.TOMLDecodeError):
                if tomllib.loads(edited) == wanted:
                    self._path.unlink(missing_ok=True)  # It may be a link.
                    self._path.write_text(edited, "utf-8")
                    return
        raise ConfigError(f"{self.origin} has a build-system table without `requires`: add that list")

    def _get(self, kind: type[T], default: T, table: str, key: str) -> T:
        try:
            return msgspec.convert(msgspec.convert(self._data.get(table, {}), dict).get(key, default), kind)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{self.origin}: {table}.{key} is not valid: {error}") from None
