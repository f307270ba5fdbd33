"""Writes the manifests of one attempt's Job and Secret.

The pod has two containers of the job's image. One runs the agent. The other, the sidecar, only waits, so that
the output can still be fetched after the first has ended or was killed. Two named pipes connect them. The job
starts when a line arrives on `lifeline`, and stops when the sidecar closes that pipe. The sidecar ends when
nothing has arrived on `contact` for too long.
"""

import base64
import math
import re
import secrets
from dataclasses import replace

from nightrig.errors import ConfigError
from nightrig.runtime import launch
from nightrig.runtime.docker import containers
from nightrig.runtime.docker.containers import JOB_LABEL, RUN_LABEL, Mount
from nightrig.runtime.kubernetes.api import Object
from nightrig.values.attempt import Attempt
from nightrig.values.base import digest
from nightrig.values.host import Host, Kubernetes
from nightrig.values.job import ARCH_OF_ALIAS

JOB = "job"
SIDECAR = "courier"
"""The containers' names. They must not change, or `--resume` could not rejoin an older version's Job."""
NEEDS_LABEL = "nightrig.needs"
"""This label has the same value on pods that compete for the same nodes and chips."""

CA_FILE = "ca.pem"
LAUNCH_LOG = "launch.log"
ORPHANED = 75
"""The exit status of a sidecar that no orchestrator talks to."""

START_SECONDS = 3600
"""How long a pod that has a node may take to pull its image and start."""
QUEUE_SECONDS = 86400
"""How long a pod may wait behind the other pods of its run."""

_FIRST_CONTACT_SECONDS = 180
_KEPT_SECONDS = 600
_GRACE_SECONDS = 3
_ARCHES = {arch: alias for alias, arch in ARCH_OF_ALIAS.items()}

# On SIGTERM the sidecar waits a moment, so that the job's last events can be sent.
_SIDECAR_SCRIPT = f"""\
trap 'sleep 1; exit 143' TERM
cd "$1" && mkfifo contact lifeline && exec 8<>contact 9<>lifeline || exit
read -r -u 8 -t "$2" && while read -r -u 8 -t "$3"; do :; done
exit {ORPHANED}
"""

_JOB_SCRIPT = """\
trap 'exit 143' TERM
until [ -p "$1/lifeline" ]; do sleep 0.1; done
exec <"$1/lifeline" >>"$2" 2>&1
shift 2
read -r && exec "$@"
"""


def job_paths(host: Host) -> launch.JobPaths:
    usual = containers.job_paths(host)
    return replace(usual, ca_bundle=f"{usual.inbox}/{CA_FILE}" if usual.ca_bundle else "")


def label(text: str) -> str:
    """Returns the text if it is a valid label value, and otherwise a valid one that is unique to it."""
    clean = re.sub(r"[^A-Za-z0-9._-]", "-", text)[:63].strip("._-")
    return text if clean == text else f"{clean[:54]}-{digest(text)[:8]}".lstrip("-")


def new_name(job: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", f"nightrig-{job.lower()}")[:48].rstrip("-")
    return f"{words}-{secrets.token_hex(4)}"


def job(name: str, attempt: Attempt, image: str, host: Host) -> Object:
    cluster, timeout = host.kubernetes, attempt.order.timeout
    arch = attempt.lock.settings["arch"]
    selector = {**cluster.node_selector, "kubernetes.io/arch": _ARCHES.get(arch, arch)}
    chips = _chip_limits(attempt)
    labels = {
        RUN_LABEL: label(attempt.run),
        JOB_LABEL: label(attempt.lock.job),
        NEEDS_LABEL: digest([selector, list(chips)])[:12],
    }
    # The agent enforces the suite's own limits. The two deadlines here only stop an abandoned Job.
    on_node = math.ceil(START_SECONDS + timeout.startup + timeout.job + cluster.orphan_timeout)
    volumes, mounts = _volumes(attempt, host)
    pod = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": on_node,
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "serviceAccountName": cluster.service_account or "default",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "imagePullSecrets": [{"name": each} for each in cluster.image_pull_secrets],
        "nodeSelector": selector,
        "tolerations": _tolerations(cluster, chips),
        "containers": [_job_container(name, attempt, image, host, mounts), _sidecar_container(image, host)],
        "volumes": volumes,
    }
    if cluster.scheduler:
        pod["schedulerName"] = cluster.scheduler
    if cluster.runtime_class:
        pod["runtimeClassName"] = cluster.runtime_class
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": math.ceil(max(QUEUE_SECONDS, cluster.schedule_timeout)) + on_node,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"metadata": {"labels": labels, "annotations": cluster.annotations}, "spec": pod},
        },
    }


def secret(owner: Object, host: Host) -> Object | None:
    """Returns a Secret with all inherited variables, if any. Even a proxy's address can hold a password."""
    name, values = owner["metadata"]["name"], containers.inherited(host)
    reference = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": owner["metadata"]["uid"]}
    data = {
        key: base64.b64encode(value.encode(errors="surrogateescape")).decode()
        for key, value in values.items()
    }
    metadata = {"name": name, "ownerReferences": [reference]}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data} if data else None


def _chip_limits(attempt: Attempt) -> dict[str, str]:
    access = attempt.access
    if not attempt.devices or (access.fixed_chips and not access.resource):
        return {}
    if not access.resource:
        device = attempt.lock.settings["device"]
        raise ConfigError(
            f"Kubernetes cannot assign {device} chips: set host.resource in images/{device}.yaml"
        )
    return {access.resource: str(attempt.devices)}


def _tolerations(cluster: Kubernetes, chips: dict[str, str]) -> list[Object]:
    """Returns the user's tolerations, and one for the taint that nodes with chips often have."""
    tolerations: list[Object] = [
        {"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in chips
    ]
    for given in cluster.tolerations:
        seconds = given.get("tolerationSeconds", "")
        tolerations.append({**given, "tolerationSeconds": int(seconds)} if seconds.isdecimal() else given)
    return tolerations


def _volumes(attempt: Attempt, host: Host) -> tuple[list[Object], list[Object]]:
    """Returns the pod's volumes, and their mounts in the job's container."""
    inside, claim = job_paths(host), host.kubernetes.model_claim
    empty: Object = {"emptyDir": {}}
    shm = {"medium": "Memory", "sizeLimit": str(host.shm_size or 64 << 20)}
    rows: list[tuple[str, str, bool, Object]] = [
        ("in", inside.inbox, False, empty),
        ("out", inside.outbox, True, empty),
        ("work", inside.work, True, empty),
        ("models", inside.models, True, {"persistentVolumeClaim": {"claimName": claim}} if claim else empty),
        ("shm", "/dev/shm", True, {"emptyDir": shm}),
    ]
    driver = [Mount(path, path) for path in attempt.access.mounts if attempt.devices]
    of_node = {mount.target: mount for mount in (*driver, *containers.host_mounts(host))}
    for number, mount in enumerate(of_node.values()):
        rows.append((f"node-{number}", mount.target, mount.writable, {"hostPath": {"path": mount.source}}))
    volumes = [{"name": name, **source} for name, _, _, source in rows]
    return volumes, [{"name": name, "mountPath": path, "readOnly": not rw} for name, path, rw, _ in rows]


def _job_container(name: str, attempt: Attempt, image: str, host: Host, mounts: list[Object]) -> Object:
    inside, inherited = job_paths(host), containers.inherited(host)
    environment = launch.environment(attempt, inside, host, inherited)
    hidden = [key for key, value in inherited.items() if environment[key] == value]
    shown = {key: value for key, value in environment.items() if key not in hidden}
    agent = launch.command(attempt, inside, in_container=True)
    command = ["bash", "-c", _JOB_SCRIPT, JOB, inside.inbox, f"{inside.outbox}/{LAUNCH_LOG}", *agent]
    limits = _chip_limits(attempt) | ({"memory": str(host.memory)} if host.memory else {})
    return _container(JOB, image, command) | {
        "env": [
            *({"name": key, "value": _escaped(value)} for key, value in shown.items()),
            *({"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}} for key in hidden),
        ],
        "resources": {"requests": {"cpu": host.kubernetes.cpu}, "limits": limits},
        "volumeMounts": mounts,
    }


def _sidecar_container(image: str, host: Host) -> Object:
    inside, timeout = job_paths(host), f"{host.kubernetes.orphan_timeout:.1f}"
    command = ["bash", "-c", _SIDECAR_SCRIPT, SIDECAR, inside.inbox, str(_FIRST_CONTACT_SECONDS), timeout]
    return _container(SIDECAR, image, command) | {
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "512Mi"}},
        "volumeMounts": [
            {"name": "in", "mountPath": inside.inbox},
            {"name": "out", "mountPath": inside.outbox},
        ],
    }


def _container(name: str, image: str, command: list[str]) -> Object:
    return {
        "name": name,
        "image": image,
        "command": list(map(_escaped, command)),
        "securityContext": {"allowPrivilegeEscalation": False},
    }


def _escaped(text: str) -> str:
    """Escapes `$`, because Kubernetes would replace `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")
