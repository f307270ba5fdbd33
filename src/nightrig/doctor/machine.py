"""Checks this machine's programs, disks and kernel settings. It changes none of them."""

import resource
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.runtime.base import Diagnosis
from nightrig.values.job import Job

KERNEL = Path("/proc/sys/kernel")

_TOO_LITTLE = 2 << 30
"""torch alone, unpacked, is of this order."""
_COMFORTABLE = 20 << 30


def programs(jobs: Sequence[Job]) -> Iterator[Diagnosis]:
    if not shutil.which("git"):
        needed = any(job.suite.source and (job.suite.source.git or job.suite.source.patches) for job in jobs)
        detail = "git is missing, so no repository can be fetched and no patch applied"
        yield Diagnosis("programs", "problem" if needed else "warning", detail, "Install git.")


def disks(cache: Path) -> Iterator[Diagnosis]:
    for what, folder, move in (
        ("the cache", cache, "set NIGHTRIG_CACHE"),
        ("run folders", Path.cwd(), "pass --out"),
        ("temporary files", Path(tempfile.gettempdir()), "set TMPDIR"),
    ):
        try:
            existing = next(path for path in (folder, *folder.parents) if path.exists())
            tempfile.TemporaryFile(dir=existing).close()
            free = shutil.disk_usage(existing).free
        except OSError as error:
            detail = f"cannot write {what} in {folder}: {error.strerror}"
            yield Diagnosis("disk", "problem", detail, f"Make it a writable folder, or {move}.")
            continue
        detail = f"{free / (1 << 30):.1f} GiB free for {what}, in {folder}"
        if free >= _COMFORTABLE:
            yield Diagnosis("disk", "ok", detail)
        else:
            fix = f"Run `nightrig clean`, or {move} to use a larger disk."
            yield Diagnosis("disk", "problem" if free < _TOO_LITTLE else "warning", detail, fix)


def crash_evidence(*, local: bool) -> Iterator[Diagnosis]:
    """Containers share the host's kernel settings, but get their own limits."""
    pattern = _setting("core_pattern")
    change = "As root: sysctl -w kernel.core_pattern=core"
    if pattern.startswith(("|", "@")):
        detail = (
            f"the kernel hands cores to {pattern[1:].partition(' ')[0]}, so crashes get stacks but no core"
        )
        yield Diagnosis("cores", "warning", detail, change)
    elif not pattern:
        yield Diagnosis("cores", "warning", "kernel.core_pattern is empty or unreadable", change)
    elif "/" in pattern:
        detail = f"cores go to {pattern}, which a job may be unable to write"
        yield Diagnosis("cores", "warning", detail, change)
    elif local and resource.getrlimit(resource.RLIMIT_CORE)[1] == 0:
        fix = "Raise it in /etc/security/limits.conf, or with LimitCORE=infinity for a service."
        yield Diagnosis("cores", "warning", "the hard limit on cores is 0, so crashes get no core", fix)
    else:
        yield Diagnosis(
            "cores", "ok", f"a crash leaves its core with the job (kernel.core_pattern={pattern})"
        )
    if (scope := _setting("yama/ptrace_scope")) in ("2", "3"):
        detail = f"kernel.yama.ptrace_scope is {scope}, so a hung test gets no native stack"
        fix = "As root: sysctl -w kernel.yama.ptrace_scope=1" + " (leaving 3 takes a reboot)" * (scope == "3")
        yield Diagnosis("cores", "warning", detail, fix)


def _setting(name: str) -> str:
    try:
        return (KERNEL / name).read_text("utf-8", "replace").strip()
    except OSError:
        return ""
