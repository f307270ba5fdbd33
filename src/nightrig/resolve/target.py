"""The Python and architecture that a job runs on, which need not be this host's."""

import functools
import platform
import re
from collections.abc import Iterable

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from nightrig.cache.uv import Link
from nightrig.errors import ConfigError
from nightrig.values.base import Value
from nightrig.values.job import Axes

_ARCHITECTURES = {"x86_64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}


class Target(Value, frozen=True):
    minor: int
    arch: str
    glibc: int
    """The newest manylinux_2_N that is taken."""

    @classmethod
    def of(cls, settings: Axes) -> "Target":
        python = re.fullmatch(r"3\.(\d{1,2})(\.\d+)?", settings["python"])
        if not python:
            raise ConfigError(f"python is {settings['python']!r}: write a version such as 3.12")
        if settings["arch"] not in _ARCHITECTURES:
            raise ConfigError(f"arch is {settings['arch']!r}: write x86_64 or aarch64")
        # The vendors' images have glibc 2.34 or later. A job may also run on the host, which can be older.
        on_host = re.match(r"2\.(\d+)", platform.libc_ver()[1])
        glibc = 28 if on_host and int(on_host[1]) < 34 else 34
        return cls(int(python[1]), _ARCHITECTURES[settings["arch"]], glibc)

    def __str__(self) -> str:
        return f"Python 3.{self.minor} on {self.arch}"

    @property
    def uv_options(self) -> list[str]:
        system = f"{self.arch}-manylinux_2_{self.glibc}"
        return ["--python-version", f"3.{self.minor}", "--python-platform", system]

    def applies(self, requirement: Requirement) -> bool:
        environment = {
            "python_version": f"3.{self.minor}",
            "python_full_version": f"3.{self.minor}.0",
            "platform_machine": self.arch,
            "platform_system": "Linux",
            "sys_platform": "linux",
            "extra": "",
        }
        return not requirement.marker or requirement.marker.evaluate(environment)

    def rank(self, link: Link) -> int | None:
        """Lower is better; None for a file that cannot be installed. An sdist comes after every wheel."""
        ranks = _ranks(self)
        if not link.filename.endswith(".whl"):
            return len(ranks)
        return min(
            (ranks[tag] for tag in parse_wheel_filename(link.filename)[3] if tag in ranks), default=None
        )

    def best(self, links: Iterable[Link]) -> Link | None:
        ranked = [(rank, link) for link in links if (rank := self.rank(link)) is not None]
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


@functools.cache
def _ranks(target: Target) -> dict[tags.Tag, int]:
    # torch itself needs 2.28, so a wheel that asks for no more runs wherever torch does.
    versions = (*range(28, 4, -1), *range(29, target.glibc + 1))
    systems = [
        *(f"manylinux_2_{n}" for n in versions),
        "manylinux2014",
        "manylinux2010",
        "manylinux1",
        "linux",
    ]
    platforms = [f"{system}_{target.arch}" for system in systems]
    python, name = (3, target.minor), f"cp3{target.minor}"
    accepted = (*tags.cpython_tags(python, [name], platforms), *tags.compatible_tags(python, name, platforms))
    return {tag: rank for rank, tag in enumerate(accepted)}
