"""Reads the driver's version in the job's container: only there do we know which node's it is."""

import contextlib
import time

from nightrig.devices.driver import satisfies
from nightrig.devices.readings import matches
from nightrig.errors import InfrastructureError
from nightrig.retry import with_backoff
from nightrig.runtime.kubernetes.api import Api, Refused
from nightrig.runtime.kubernetes.manifests import JOB
from nightrig.runtime.kubernetes.pods import Pod
from nightrig.values.attempt import Attempt
from nightrig.values.device import Reading

_PATIENCE = 30


def required_driver(api: Api, pod: Pod, attempt: Attempt) -> str:
    """The version, if it can be read. Raises InfrastructureError unless it meets the job's `driver`."""
    if not attempt.devices or pod.state(JOB, "terminated"):
        return ""
    device, constraint = attempt.lock.settings["device"], attempt.lock.settings.get("driver", "")
    version = _version(api, pod, attempt.access.driver) if attempt.access.driver else ""
    if satisfies(version, constraint):
        return version
    fix = "Choose the nodes with kubernetes.node_selector in nightrig.yaml"
    if not version:
        fix = f"Correct host.driver in images/{device}.yaml, or take `driver` out of the matrix"
    raise InfrastructureError(
        f"the job needs {device} driver {constraint}, and node {pod.node} has "
        f"{version or 'none that the pod can see'}. {fix}"
    )


def _version(api: Api, pod: Pod, reading: Reading) -> str:
    text = command_output(api, pod, ("cat", reading.file) if reading.file else reading.command)
    return next(iter(matches(reading, text)), "")


def command_output(api: Api, pod: Pod, command: tuple[str, ...]) -> str:
    def output() -> str:
        text, deadline = b"", time.monotonic() + _PATIENCE
        with contextlib.closing(api.execute(pod.name, JOB, command)) as channel:
            while (data := channel.receive()) is not None and time.monotonic() < deadline:
                text += data
        return text.decode("utf-8-sig", "replace")

    return with_backoff(output, lambda error: isinstance(error, Refused))
