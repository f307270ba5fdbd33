"""Applies `--source`, `--patch` and `--backend`, which replace a suite's or a backend's code."""

import re

from msgspec.structs import replace

from nightrig.errors import ConfigError
from nightrig.values.device import Backend
from nightrig.values.suite import Source, Suite

_FOR_SUITE = re.compile(r"([\w.+ -]+)=(.*)", re.DOTALL)
_REMOTE = re.compile(r"(\w+://[^/]*/[^@]*|[\w.-]+@[\w.-]+:[^@]*)(?:@(.+))?")


def split_target(text: str) -> tuple[str, str]:
    """Splits `SUITE=VALUE` into its two parts. The suite is empty for a bare value."""
    match = _FOR_SUITE.fullmatch(text)
    return (match[1], match[2]) if match else ("", text)


def is_folder(place: str) -> bool:
    return not (place.startswith("@") or _REMOTE.fullmatch(place))


def swapped_suite(name: str, suite: Suite, sources: tuple[str, ...], patches: tuple[str, ...]) -> Suite:
    def own(values: tuple[str, ...]) -> list[str]:
        return [value for target, value in map(split_target, values) if target in ("", name)]

    source = suite.source
    for place in own(sources):
        old = source or Source()
        git, ref, path = _place(place, old.git, old.ref, f"the suite {name}")
        source = replace(old, git=git, ref=ref, path=path, pypi="")
    if files := own(patches):
        if source is None:
            raise ConfigError(f"the suite {name} has no source to patch: write --patch SUITE=FILE")
        source = replace(source, patches=(*source.patches, *files))
    return replace(suite, source=source)


def swapped_backend(backend: Backend, place: str) -> Backend:
    git, ref, path = _place(place, backend.git, backend.ref, backend.package)
    return replace(backend, git=git, ref=ref, path=path)


def _place(place: str, git: str, ref: str, owner: str) -> tuple[str, str, str]:
    """Returns a repository, a ref and a folder. A URL without `@REF` keeps the current ref."""
    if is_folder(place):
        return "", "", place
    if remote := _REMOTE.fullmatch(place):
        return remote[1], remote[2] or ref, ""
    if not git:
        raise ConfigError(f"{owner} does not come from git, so {place} means nothing: write URL{place}")
    return git, place[1:], ""
