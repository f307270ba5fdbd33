"""Checks this machine's programs, disks and kernel settings. It changes none of them."""

import resource
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.agent.crashes import cores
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
    hard_limit = resource.getrlimit(resource.RLIMIT_CORE)[1] if local else resource.RLIM_INFINITY
    free = shutil.disk_usage(tempfile.gettempdir()).free
    if obstacle := cores.obstacle(pattern, hard_limit, free):
        detail, _, fix = obstacle.rpartition(". ")
        yield Diagnosis("cores", "warning", detail, fix)
    elif "/" in pattern and not local:
        detail = f"cores go to {pattern}, and a job's container may have no such folder"
        yield Diagnosis("cores", "warning", detail, "As root: sysctl -w kernel.core_pattern=core")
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
