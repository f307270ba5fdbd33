"""Turns jobs into a GitHub Actions matrix, with the runner that each needs, within GitHub's limits."""

import math
from collections.abc import Sequence

from nightrig.config.matrix import driver_word
from nightrig.errors import ConfigError
from nightrig.values.base import digest
from nightrig.values.device import Device
from nightrig.values.job import Job

MAX_LEGS = 256
_HOSTED = ("ubuntu-latest",)
_ARCHITECTURES = {"x86_64": "X64", "aarch64": "ARM64"}
_PREPARING_MINUTES = 240
"""A leg gets this time beyond its suites' limits, for images, builds, waiting for a chip and uploads."""
_MAX_MINUTES = 5 * 24 * 60

Labels = tuple[str, ...]


def missing_labels(name: str, device: Device) -> str:
    """Returns a warning if the jobs of a real accelerator would go to a hosted runner, or else ""."""
    if device.host.runner_labels or device.type == "cpu" or device.simulated:
        return ""
    return (
        f"the profile {name} has no host.runner_labels, so the workflow sends its jobs to a hosted runner, "
        f"which has no {device.type} device. Set them in images/{name}.yaml; [{_HOSTED[0]}] keeps it so"
    )


def runner_labels(job: Job) -> Labels:
    labels = job.device.host.runner_labels
    if labels in ((), _HOSTED):
        return _HOSTED
    if "arch" in job.axes:
        labels += (_ARCHITECTURES[job.axes["arch"]],)
    if job.axes.get("driver"):
        labels += (f"driver-{driver_word(job.axes['driver'])}",)
    return labels


def github_matrix(jobs: Sequence[Job]) -> dict[str, list[dict[str, object]]]:
    """Returns one leg for each job. Past GitHub's limit, jobs that need the same runner share a leg."""
    groups: dict[Labels, list[Job]] = {}
    for job in jobs:
        groups.setdefault(runner_labels(job), []).append(job)
    if len(groups) > MAX_LEGS:
        raise ConfigError(f"the jobs need {len(groups)} kinds of runner, and GitHub allows {MAX_LEGS} legs")
    size = 1
    while sum(math.ceil(len(group) / size) for group in groups.values()) > MAX_LEGS:
        size += 1
    legs = [
        _leg(group[start : start + size], labels)
        for labels, group in groups.items()
        for start in range(0, len(group), size)
    ]
    return {"include": legs}


def github_builds(jobs: Sequence[Job]) -> list[dict[str, object]]:
    """Returns one leg for each backend that several jobs would otherwise each build from source.

    All of `jobs` have such a backend. A leg names one job of those that differ only in their suite and
    driver, since its wheel serves them all.
    """
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        shared = {axis: value for axis, value in job.settings.items() if axis not in ("suite", "driver")}
        groups.setdefault(digest(shared), []).append(job)
    first_jobs = [group[0] for group in groups.values() if len(group) > 1]
    legs = [_leg([job], runner_labels(job)) | {"minutes": _PREPARING_MINUTES} for job in first_jobs]
    return legs[:MAX_LEGS]  # The other jobs build for themselves.


def _leg(jobs: list[Job], labels: Labels) -> dict[str, object]:
    minutes = sum(_PREPARING_MINUTES + math.ceil(job.suite.timeout.job / 60) for job in jobs)
    return {
        "name": jobs[0].id + (f"-and-{len(jobs) - 1}-more" if jobs[1:] else ""),
        "jobs": ",".join(job.id for job in jobs),
        "runner": list(labels),
        "minutes": min(minutes, _MAX_MINUTES),
    }
