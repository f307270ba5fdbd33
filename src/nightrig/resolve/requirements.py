"""Reads `install` and the requirement files that it names, as pip would."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qs

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from nightrig.cache.urls import is_web, scrub
from nightrig.errors import ConfigError

MAX_FILES = 200
MAX_BYTES = 4 << 20

_OPTION = re.compile(r"(--[a-z-]+|-[a-z])[\s=]*(.*)")
_SOURCE = re.compile(r"\./?\s*(\[[\w\s,.-]*\])?")
_GIT = re.compile(
    r"(?:(?P<name>[\w.-]+\s*(?:\[[^\]]*\])?)\s*@\s*)?git\+(?P<url>\S+?)(?:(?:\s+;|;\s)(?P<marker>.*))?"
)
_ABOUT_INDEXES = (
    "-i",
    "--index-url",
    "--extra-index-url",
    "-f",
    "--find-links",
    "--no-index",
    "--trusted-host",
)
_HARMLESS = ("--prefer-binary", "--require-hashes", "--use-feature")


@dataclass(frozen=True)
class Line:
    requirement: Requirement
    origin: str

    @property
    def name(self) -> str:
        return canonicalize_name(self.requirement.name)


@dataclass(frozen=True)
class GitLine(Line):
    """Its requirement has the extras and the marker; the name is `unnamed` if the line gives none."""

    url: str
    ref: str
    subdirectory: str


@dataclass
class Requirements:
    """`folders` are where a file is looked for, in order. No file outside them is read."""

    folders: tuple[Path, ...] = ()
    lines: list[Line] = field(default_factory=list)
    constraints: list[Line] = field(default_factory=list)
    git: list[GitLine] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """For uv."""
    source_extras: set[str] | None = None
    """None unless the source itself is to be installed."""
    notes: list[str] = field(default_factory=list)
    _read: set[tuple[Path, bool]] = field(default_factory=set)

    def add(self, text: str, origin: str, beside: Path | None = None, constraint: bool = False) -> None:
        text = re.sub(r"\s+--hash[=\s]+\S+", "", text.strip())
        if option := _OPTION.fullmatch(text):
            self._add_option(option[1], option[2].strip("'\""), origin, beside, constraint)
        elif source := _SOURCE.fullmatch(text):
            self.source_extras = (self.source_extras or set()) | set(re.findall(r"[\w.-]+", source[1] or ""))
        elif (git := _GIT.fullmatch(text)) and not constraint:
            self.git.append(_git_line(git, origin))
        else:
            (self.constraints if constraint else self.lines).append(Line(parse(text, origin), origin))

    def add_file(self, data: bytes, name: str, beside: Path | None, constraint: bool) -> None:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{name} is not UTF-8: save it as UTF-8") from None
        for number, line in _logical_lines(text):
            self.add(line, f"{name}:{number}", beside, constraint)

    def drop_repositories(self, names: set[str]) -> None:
        """These packages are still required, but no longer from git."""
        self.lines += [Line(line.requirement, line.origin) for line in self.git if line.name in names]
        self.git = [line for line in self.git if line.name not in names]

    def _add_option(
        self, option: str, value: str, origin: str, beside: Path | None, constraint: bool
    ) -> None:
        if option in _ABOUT_INDEXES:
            self.notes.append(
                f"{origin}: {option} is ignored; indexes come from matrix.yaml and pip's settings."
            )
        elif option == "--pre":
            self.options += ["--prerelease=allow"] * ("--prerelease=allow" not in self.options)
        elif option in _HARMLESS:
            pass
        elif not value:
            raise ConfigError(
                f"{origin}: {option} needs a value in the same item, as in `-r requirements.txt`"
            )
        elif option in ("-r", "--requirement", "-c", "--constraint"):
            self._include(value, origin, beside, option in ("-c", "--constraint"))
        elif option in ("-e", "--editable") and not value.startswith("-"):
            self.add(value, origin, beside, constraint)
        elif option in ("--no-binary", "--only-binary") and re.fullmatch(r"[\w:][\w.,:\s-]*", value):
            self.options += [f"{option}={name}" for name in re.findall(r"[^,\s]+", value)]
        else:
            raise ConfigError(
                f"{origin}: {option} {scrub(value)} is not supported; -r, -c, -e and --no-binary are"
            )

    def _include(self, name: str, origin: str, beside: Path | None, constraint: bool) -> None:
        roots = [folder.resolve() for folder in self.folders]
        paths = ((folder / name).resolve() for folder in ([beside] if beside else roots) if "\0" not in name)
        found = (
            (path, root) for path in paths for root in roots if path.is_relative_to(root) and path.is_file()
        )
        path, root = next(found, (None, None))
        if not path or not root:
            raise ConfigError(f"{origin}: there is no file {scrub(name)} in the source or beside matrix.yaml")
        if len(self._read) == MAX_FILES or path.stat().st_size > MAX_BYTES:
            raise ConfigError(
                f"{origin}: a suite may read {MAX_FILES} requirement files of {MAX_BYTES >> 20} MiB"
            )
        if (path, constraint) not in self._read:
            self._read.add((path, constraint))
            self.add_file(path.read_bytes(), str(path.relative_to(root)), path.parent, constraint)


def parse(text: str, origin: str) -> Requirement:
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
