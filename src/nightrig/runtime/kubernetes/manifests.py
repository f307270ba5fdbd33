"""The Job of one attempt, and its Secret.

The pod has two containers of the job's image. `job` runs the agent. `courier` only waits, so that there is
still something to fetch the output from when `job` has ended, or was killed for its memory. Two named pipes
tie them together: `job` starts at a line on `lifeline`, and stops when the courier no longer holds that open;
the courier ends when nothing has come through `contact` for too long.
"""

import base64
import math
import re
import secrets
from dataclasses import replace

from nightrig.errors import ConfigError
from nightrig.prepare.container import JOB_LABEL, RUN_LABEL, Mount
from nightrig.runtime import launch, settings
from nightrig.runtime.kubernetes.api import Object
from nightrig.values.attempt import Attempt
from nightrig.values.base import digest
from nightrig.values.host import Host, Kubernetes

JOB, COURIER = "job", "courier"
NEEDS_LABEL = "nightrig.needs"
"""The same for pods that compete for the same nodes and chips."""

CA_FILE = "ca.pem"
LAUNCH_LOG = "launch.log"
ORPHANED = 75
"""The exit status of a courier that no orchestrator talks to."""

START_SECONDS = 3600
"""For a pod that has a node to pull its image and start."""
QUEUE_SECONDS = 86400
"""For a pod to wait behind the others of its run."""

_FIRST_CONTACT_SECONDS = 180
_KEPT_SECONDS = 600
_GRACE_SECONDS = 3
_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}

# On SIGTERM it stays a moment, for the job's last events to leave.
_COURIER = f"""\
trap 'sleep 1; exit 143' TERM
cd "$1" && mkfifo contact lifeline && exec 8<>contact 9<>lifeline || exit
read -r -u 8 -t "$2" && while read -r -u 8 -t "$3"; do :; done
exit {ORPHANED}
"""

_JOB = """\
trap 'exit 143' TERM
until [ -p "$1/lifeline" ]; do sleep 0.1; done
exec <"$1/lifeline" >>"$2" 2>&1
shift 2
read -r && exec "$@"
"""


def places(host: Host) -> launch.Places:
    usual = settings.places(host)
    return replace(usual, ca_bundle=usual.ca_bundle and f"{usual.inbox}/{CA_FILE}")


def label(text: str) -> str:
    """The text itself if it can be a label's value, and else a readable one that stands for it alone."""
    clean = re.sub(r"[^A-Za-z0-9._-]", "-", text)[:63].strip("._-")
    return text if clean == text else f"{clean[:54]}-{digest(text)[:8]}".lstrip("-")


def new_name(job: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", f"nightrig-{job.lower()}")[:48].rstrip("-")
    return f"{words}-{secrets.token_hex(4)}"


def job(name: str, attempt: Attempt, image: str, host: Host) -> Object:
    cluster, timeout = host.kubernetes, attempt.order.timeout
    arch = attempt.lock.settings["arch"]
    selector = {**cluster.node_selector, "kubernetes.io/arch": _ARCHES.get(arch, arch)}
    chips = _chips(attempt)
    labels = {
        RUN_LABEL: label(attempt.run),
        JOB_LABEL: label(attempt.lock.job),
        NEEDS_LABEL: digest([selector, list(chips)])[:12],
    }
    # The agent enforces the suite's own limits. These two only end what nobody looks after any more.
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
        "containers": [_agent(name, attempt, image, host, mounts), _courier(image, host)],
        "volumes": volumes,
    }
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels},
        "spec": {
            "backoffLimit": 0,
            "activeDeadlineSeconds": math.ceil(max(QUEUE_SECONDS, cluster.schedule_timeout)) + on_node,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def secret(owner: Object, host: Host) -> Object | None:
    """All that the job inherits of the host's variables, since a proxy's address can hold a password too."""
    name, values = owner["metadata"]["name"], settings.inherited(host)
    reference = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": owner["metadata"]["uid"]}
    data = {
        key: base64.b64encode(value.encode(errors="surrogateescape")).decode()
        for key, value in values.items()
    }
    metadata = {"name": name, "ownerReferences": [reference]}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data} if data else None


def _chips(attempt: Attempt) -> dict[str, str]:
    access = attempt.access
    if not attempt.devices or (access.simulated_chips and not access.resource):
        return {}
    if not access.resource:
        device = attempt.lock.settings["device"]
        raise ConfigError(
            f"Kubernetes cannot assign {device} chips: set host.resource in images/{device}.yaml"
        )
    return {access.resource: str(attempt.devices)}


def _tolerations(cluster: Kubernetes, chips: dict[str, str]) -> list[Object]:
    """Nodes with chips are often tainted with the name of their resource."""
    own = [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in chips]
    given = [
        {
            key: int(value) if key == "tolerationSeconds" and value.isdecimal() else value
            for key, value in each.items()
        }
        for each in cluster.tolerations
    ]
    return [*own, *given]


def _volumes(attempt: Attempt, host: Host) -> tuple[list[Object], list[Object]]:
    """The pod's volumes, and where the job's container has them."""
    inside, claim = places(host), host.kubernetes.model_claim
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
    of_node = {mount.target: mount for mount in (*driver, *settings.host_mounts(host))}
    for number, mount in enumerate(of_node.values()):
        rows.append((f"node-{number}", mount.target, mount.writable, {"hostPath": {"path": mount.source}}))
    volumes = [{"name": name, **source} for name, _, _, source in rows]
    return volumes, [{"name": name, "mountPath": path, "readOnly": not rw} for name, path, rw, _ in rows]


def _agent(name: str, attempt: Attempt, image: str, host: Host, mounts: list[Object]) -> Object:
    inside, inherited = places(host), settings.inherited(host)
    environment = launch.environment(attempt, inside, host, inherited)
    hidden = [key for key, value in inherited.items() if environment[key] == value]
    shown = {key: value for key, value in environment.items() if key not in hidden}
    agent = launch.command(attempt, inside, lifeline=True, in_container=True)
    command = ["bash", "-c", _JOB, JOB, inside.inbox, f"{inside.outbox}/{LAUNCH_LOG}", *agent]
    limits = _chips(attempt) | ({"memory": str(host.memory)} if host.memory else {})
    return _container(JOB, image, command) | {
        "env": [
            *({"name": key, "value": _literal(value)} for key, value in shown.items()),
            *({"name": key, "valueFrom": {"secretKeyRef": {"name": name, "key": key}}} for key in hidden),
        ],
        "resources": {"requests": {"cpu": host.kubernetes.cpu}, "limits": limits},
        "volumeMounts": mounts,
    }


def _courier(image: str, host: Host) -> Object:
    inside, patience = places(host), f"{host.kubernetes.orphan_timeout:.1f}"
    command = ["bash", "-c", _COURIER, COURIER, inside.inbox, str(_FIRST_CONTACT_SECONDS), patience]
    return _container(COURIER, image, command) | {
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
        "command": list(map(_literal, command)),
        "securityContext": {"allowPrivilegeEscalation": False},
    }


def _literal(text: str) -> str:
    """Kubernetes would replace `$(NAME)` in commands and variables."""
    return text.replace("$", "$$")
