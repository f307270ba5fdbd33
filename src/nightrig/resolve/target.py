"""Decides which wheels and requirements suit a job's Python and architecture."""

import functools
import platform
import re
import sys
from collections.abc import Iterable

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import parse_wheel_filename

from nightrig.cache.uv import FileLink
from nightrig.errors import ConfigError
from nightrig.values.base import Value
from nightrig.values.job import ARCH_OF_ALIAS, Axes


class Target(Value, frozen=True):
    """The platform that a job runs on, which need not be this host's."""

    minor: int
    arch: str
    glibc: int
    """The N of the newest manylinux_2_N tag that is accepted."""

    @classmethod
    def of(cls, settings: Axes) -> "Target":
        python = re.fullmatch(r"3\.(\d{1,2})(\.\d+)?", settings["python"])
        if not python:
            raise ConfigError(f"python is {settings['python']!r}: write a version such as 3.12")
        arch = ARCH_OF_ALIAS.get(settings["arch"], settings["arch"])
        if arch not in ARCH_OF_ALIAS.values():
            raise ConfigError(f"arch is {settings['arch']!r}: write x86_64 or aarch64")
        # The vendors' images have glibc 2.34 or later. A job may also run on the host, which can be older.
        on_host = re.match(r"2\.(\d+)", platform.libc_ver()[1])
        glibc = 28 if on_host and int(on_host[1]) < 34 else 34
        return cls(int(python[1]), arch, glibc)

    @classmethod
    def of_host(cls) -> "Target":
        return cls.of({"python": f"3.{sys.version_info.minor}", "arch": platform.machine()})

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

    def rank(self, link: FileLink) -> int | None:
        """Returns a lower number for a better file, or None if it cannot be installed. Sdists come last."""
        ranks = _ranks(self)
        if not link.filename.endswith(".whl"):
            return len(ranks)
        _, _, _, wheel_tags = parse_wheel_filename(link.filename)
        return min((ranks[tag] for tag in wheel_tags if tag in ranks), default=None)

    def best(self, links: Iterable[FileLink]) -> FileLink | None:
        ranked = [(rank, link) for link in links if (rank := self.rank(link)) is not None]
        return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


@functools.cache
def _ranks(target: Target) -> dict[tags.Tag, int]:
    # torch itself needs 2.28, so a wheel that asks for no more runs wherever torch does.
    versions = (*range(28, 4, -1), *range(29, target.glibc + 1))
    systems = [f"manylinux_2_{n}" for n in versions] + [
        "manylinux2014",
        "manylinux2010",
        "manylinux1",
        "linux",
    ]
    platforms = [f"{system}_{target.arch}" for system in systems]
    python, name = (3, target.minor), f"cp3{target.minor}"
    accepted = (*tags.cpython_tags(python, [name], platforms), *tags.compatible_tags(python, name, platforms))
    return {tag: rank for rank, tag in enumerate(accepted)}
