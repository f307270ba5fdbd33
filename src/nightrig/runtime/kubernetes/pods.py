"""What the cluster says of a run's pods, from one watch however many there are."""

import contextlib
import threading
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

from nightrig.prepare.container import RUN_LABEL
from nightrig.runtime.kubernetes.api import Api, Object, Refused
from nightrig.runtime.kubernetes.manifests import COURIER, JOB, NEEDS_LABEL, label

_RETRY_SECONDS = 1
_EVENTS_SECONDS = 5


@dataclass(frozen=True)
class Pod:
    """The little that we need of one version of a pod."""

    name: str
    needs: str = ""
    node: str = ""
    states: dict[str, Object] = field(default_factory=dict)
    """Of each container: `waiting`, `running` or `terminated`, with its details."""
    unschedulable: str = ""
    disruption: str = ""
    """Why the cluster is taking it away."""
    failure: tuple[str, str] | None = None
    """The reason and message with which it has failed as a whole."""
    deleted: bool = False
    placed: bool = False
    """It takes up room on its node, as it still does while it is being deleted."""

    def state(self, container: str, kind: str) -> Object | None:
        return self.states.get(container, {}).get(kind)

    @property
    def started(self) -> bool:
        return all(self.states.get(name, {}).keys() & {"running", "terminated"} for name in (JOB, COURIER))

    @property
    def over(self) -> bool:
        """Nothing more will be fetched from it."""
        return self.deleted or self.failure is not None or self.state(COURIER, "terminated") is not None


def read_pod(pod: Object, gone: bool = False) -> Pod:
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


class Pods:
    """The last word on each Job's pod. It is kept when the pod is gone, since it says why."""

    def __init__(self, api: Api, run: str) -> None:
        self._api = api
        self._selector = f"{RUN_LABEL}={label(run)}"
        self._of_job: dict[str, Pod] = {}
        self._placed: defaultdict[str, set[str]] = defaultdict(set)
        self.outage: tuple[float, Refused] | None = None
        self._asking = threading.Lock()
        self._refusals: tuple[float, dict[str, str]] = (-_EVENTS_SECONDS, {})
        threading.Thread(target=self._watch, args=[self._list()], daemon=True).start()

    def of(self, job: str) -> Pod | None:
        return self._of_job.get(job)

    @property
    def pace(self) -> float:
        """Seconds between two looks at a waiting pod. Hundreds of threads must not keep a core busy."""
        return min(5, 0.1 + len(self._of_job) / 100)

    def has_rival(self, pod: Pod) -> bool:
        """Whether another pod of the run holds the kind of place that this one waits for."""
        return bool(self._placed.get(pod.needs))

    def refusal(self, job: str) -> str:
        """Why the Job has no pod, if the cluster has said so. One request serves every Job that asks."""
        with self._asking:
            asked, messages = self._refusals
            if time.monotonic() - asked > _EVENTS_SECONDS:
                with contextlib.suppress(Refused):
                    events = self._api.events("reason=FailedCreate")
                    messages = {each["involvedObject"]["name"]: each["message"] for each in events}
                self._refusals = (time.monotonic(), messages)
            return messages.get(job, "")

    def _list(self) -> str:
        pods, version = self._api.pods(self._selector)
        for pod in pods:
            self._note(pod)
        present = {pod["metadata"]["name"] for pod in pods}
        for job, known in list(self._of_job.items()):
            if known.name not in present:
                self._keep(job, replace(known, deleted=True, placed=False))
        return version

    def _watch(self, version: str) -> None:
        while True:
            try:
                version = version or self._list()
            except ValueError:
                pass
            except Refused as error:
                self.outage = (self.outage[0] if self.outage else time.monotonic(), error)
            else:
                self.outage = None
                version = self._follow(version)
            time.sleep(_RETRY_SECONDS)

    def _follow(self, version: str) -> str:
        try:
            for kind, pod in self._api.watch_pods(self._selector, version):
                if kind == "ERROR":
                    return ""
                version = pod["metadata"]["resourceVersion"]
                self._note(pod, gone=kind == "DELETED")
        except (Refused, ValueError):
            return ""
        return version

    def _note(self, pod: Object, gone: bool = False) -> None:
        self._keep(pod["metadata"]["labels"].get("job-name", ""), read_pod(pod, gone))

    def _keep(self, job: str, pod: Pod) -> None:
        """Only a Job's first pod is given input."""
        if self._of_job.setdefault(job, pod).name == pod.name:
            self._of_job[job] = pod
        placed = self._placed[pod.needs]
        (placed.add if pod.placed else placed.discard)(pod.name)
