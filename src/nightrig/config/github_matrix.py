"""Turns jobs into a GitHub Actions matrix, with the runner that each needs, within GitHub's limits."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nightrig.config.matrix import driver_word, software_key
from nightrig.errors import ConfigError
from nightrig.values.device import Device
from nightrig.values.job import Job

MAX_LEGS = 256
_HOSTED = ("ubuntu-latest",)
_ARCHITECTURES = {"x86_64": "X64", "aarch64": "ARM64"}
_PREPARING_MINUTES = 240
"""A leg gets this time beyond its suites' limits, for images, builds, waiting for a chip and uploads."""
_MAX_MINUTES = 5 * 24 * 60
_QUEUE_HOURS = 24
"""GitHub cancels a leg that has waited this long for a runner."""

Labels = tuple[str, ...]


class GitHubRunner(NamedTuple):
    labels: Labels
    container: str
    """The image of the job container, or "" for a leg that runs on the runner itself."""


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
    if job.device.host.runner_container:
        return labels  # A runner scale set has one name, and takes no job that asks for more.
    if "arch" in job.axes:
        labels += (_ARCHITECTURES[job.axes["arch"]],)
    if job.axes.get("driver"):
        labels += (f"driver-{driver_word(job.axes['driver'])}",)
    return labels


def _runner(job: Job, base_images: Mapping[str, str]) -> GitHubRunner:
    name = job.axes["device"]
    if not job.device.host.runner_container:
        return GitHubRunner(runner_labels(job), "")
    if not (image := base_images.get(name) or job.device.base_image):
        raise ConfigError(f"host.runner_container needs an image: set base_image in images/{name}.yaml")
    return GitHubRunner(runner_labels(job), image)


def queue_warnings(jobs: Sequence[Job]) -> list[str]:
    """Returns a warning for each kind of self-hosted runner on which a leg may wait until it is cancelled."""
    hours: dict[Labels, list[float]] = {}
    for job in jobs:
        hours.setdefault(runner_labels(job), []).append(job.suite.timeout.job / 3600)
    return [
        f"the {len(limits)} jobs for [{', '.join(labels)}] may take {sum(limits):.0f} hours, and GitHub "
        f"cancels one that waits {_QUEUE_HOURS} hours for a runner. Set the repository variable "
        "NIGHTRIG_MAX_LEGS to the number of your runners"
        for labels, limits in hours.items()
        if labels != _HOSTED and sum(limits) - min(limits) > _QUEUE_HOURS
    ]


def github_matrix(jobs: Sequence[Job], base_images: Mapping[str, str]) -> dict[str, list[dict[str, object]]]:
    """Returns one leg for each job. Past GitHub's limit, jobs that need the same runner share a leg."""
    groups: dict[GitHubRunner, list[Job]] = {}
    for job in jobs:
        groups.setdefault(_runner(job, base_images), []).append(job)
    if len(groups) > MAX_LEGS:
        raise ConfigError(f"the jobs need {len(groups)} kinds of runner, and GitHub allows {MAX_LEGS} legs")
    size = 1
    while sum(math.ceil(len(group) / size) for group in groups.values()) > MAX_LEGS:
        size += 1
    legs = [
        _leg(group[start : start + size], runner)
        for runner, group in groups.items()
        for start in range(0, len(group), size)
    ]
    return {"include": legs}


def github_builds(jobs: Sequence[Job], base_images: Mapping[str, str]) -> list[dict[str, object]]:
    """Returns one leg for each backend that several jobs would otherwise each build from source.

    All of `jobs` have such a backend. A leg names one job of those that differ only in their suite, driver
    and number of chips, since its wheel serves them all.
    """
    groups: dict[str, list[Job]] = {}
    for job in jobs:
        groups.setdefault(software_key(job.settings), []).append(job)
    first_jobs = [group[0] for group in groups.values() if len(group) > 1]
    legs = [_leg([job], _runner(job, base_images)) | {"minutes": _PREPARING_MINUTES} for job in first_jobs]
    return legs[:MAX_LEGS]  # The other jobs build for themselves.


def _leg(jobs: list[Job], runner: GitHubRunner) -> dict[str, object]:
    minutes = sum(_PREPARING_MINUTES + math.ceil(job.suite.timeout.job / 60) for job in jobs)
    return {
        "name": jobs[0].id + (f"-and-{len(jobs) - 1}-more" if jobs[1:] else ""),
        "jobs": ",".join(job.id for job in jobs),
        "runner": list(runner.labels),
        "container": runner.container,
        "minutes": min(minutes, _MAX_MINUTES),
    }
