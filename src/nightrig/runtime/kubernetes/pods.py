"""Follows the state of all pods of a run with a single watch."""

import contextlib
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

from nightrig.runtime.docker.containers import RUN_LABEL
from nightrig.runtime.kubernetes.api import ApiError, ClusterApi, Object
from nightrig.runtime.kubernetes.manifests import JOB, NEEDS_LABEL, SIDECAR, label

_RETRY_SECONDS = 1
_EVENTS_SECONDS = 5


@dataclass(frozen=True)
class Pod:
    """The parts of a pod's state that nightrig uses."""

    name: str
    needs: str = ""
    node: str = ""
    states: dict[str, Object] = field(default_factory=dict)
    """Each container's state (`waiting`, `running` or `terminated`), with its details."""
    unschedulable: str = ""
    disruption: str = ""
    """Why the cluster is evicting the pod, if it is."""
    failure: tuple[str, str] | None = None
    """The reason and the message, if the whole pod has ended."""
    deleted: bool = False
    placed: bool = False
    """Whether it takes up room on a node, which it still does while it is being deleted."""

    def state(self, container: str, kind: str) -> Object | None:
        return self.states.get(container, {}).get(kind)

    @property
    def started(self) -> bool:
        return all(self.states.get(name, {}).keys() & {"running", "terminated"} for name in (JOB, SIDECAR))

    @property
    def over(self) -> bool:
        """Says whether no more output can be fetched from the pod."""
        return self.deleted or self.failure is not None or self.state(SIDECAR, "terminated") is not None


def _read_pod(pod: Object, gone: bool = False) -> Pod:
    metadata, status = pod["metadata"], pod.get("status", {})
    conditions = {(each["type"], each["status"]): each for each in status.get("conditions", ())}
    evicted = status if status.get("reason") == "Evicted" else None
    disruption = evicted or conditions.get(("DisruptionTarget", "True"))
    failed = status.get("phase") in ("Failed", "Succeeded")
    return Pod(
        name=metadata["name"],
        needs=metadata["labels"].get(NEEDS_LABEL, ""),
        node=pod["spec"].get("nodeName", ""),
        states={each["name"]: each.get("state", {}) for each in status.get("containerStatuses", ())},
        unschedulable=conditions.get(("PodScheduled", "False"), {}).get("message", ""),
        disruption=f"{disruption.get('reason', '')}: {disruption.get('message', '')}" if disruption else "",
        failure=(status.get("reason", ""), status.get("message", "")) if failed else None,
        deleted=gone or "deletionTimestamp" in metadata,
        placed="nodeName" in pod["spec"] and not (failed or gone),
    )


class PodWatch:
    """Keeps the latest state of each Job's pod, also after the pod is gone, since it says why."""

    def __init__(self, api: ClusterApi, run: str) -> None:
        self._api = api
        self._selector = f"{RUN_LABEL}={label(run)}"
        self._of_job: dict[str, Pod] = {}
        self._placed: defaultdict[str, set[str]] = defaultdict(set)
        self.outage: tuple[float, ApiError] | None = None
        """Since when, and with which error, the pods cannot be listed."""
        self._events_lock = threading.Lock()
        self._refusals: tuple[float, dict[str, str]] = (-_EVENTS_SECONDS, {})
        threading.Thread(target=self._watch, args=[self._list()], daemon=True).start()

    def of(self, job: str) -> Pod | None:
        return self._of_job.get(job)

    @property
    def poll_seconds(self) -> float:
        """Returns how often to check a waiting pod. It grows with the pods, to keep CPU use low."""
        return min(5, 0.1 + len(self._of_job) / 100)

    def waits_behind_own_pod(self, pod: Pod) -> bool:
        """Says whether another pod of this run holds the kind of node and chips that `pod` waits for."""
        return bool(self._placed.get(pod.needs))

    def refusal(self, job: str) -> str:
        """Returns why the Job has no pod, if the cluster has said so. One request serves all Jobs."""
        with self._events_lock:
            asked, messages = self._refusals
            if time.monotonic() - asked > _EVENTS_SECONDS:
                with contextlib.suppress(ApiError):
                    events = self._api.events("reason=FailedCreate")
                    messages = {each["involvedObject"]["name"]: each["message"] for each in events}
                self._refusals = (time.monotonic(), messages)
            return messages.get(job, "")

    def _list(self) -> str:
        """Reads all pods, and returns the resource version from which to watch them."""
        pods, version = self._api.pods(self._selector)
        for pod in pods:
            self._update(pod)
        present = {pod["metadata"]["name"] for pod in pods}
        for job, known in list(self._of_job.items()):
            if known.name not in present:
                self._store(job, replace(known, deleted=True, placed=False))
        return version

    def _watch(self, version: str) -> None:
        while True:
            try:
                version = version or self._list()
            except ValueError:  # A proxy answered with something other than JSON.
                pass
            except ApiError as error:
                self.outage = (self.outage[0] if self.outage else time.monotonic(), error)
            else:
                self.outage = None
                version = self._apply_changes(version)
            time.sleep(_RETRY_SECONDS)

    def _apply_changes(self, version: str) -> str:
        """Watches for some minutes. Returns the version to go on from, or "" if a new list is needed."""
        try:
            for kind, pod in self._api.watch_pods(self._selector, version):
                if kind == "ERROR":
                    return ""
                version = pod["metadata"]["resourceVersion"]
                self._update(pod, gone=kind == "DELETED")
        except (ApiError, ValueError):
            return ""
        return version

    def _update(self, pod: Object, gone: bool = False) -> None:
        self._store(pod["metadata"]["labels"].get("job-name", ""), _read_pod(pod, gone))

    def _store(self, job: str, pod: Pod) -> None:
        """Stores a pod's state. Only a Job's first pod counts, since no later one is given input."""
        if self._of_job.setdefault(job, pod).name == pod.name:
            self._of_job[job] = pod
        if pod.placed:
            self._placed[pod.needs].add(pod.name)
        else:
            self._placed[pod.needs].discard(pod.name)
