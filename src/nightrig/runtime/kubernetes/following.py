"""Follows one Job from its creation to its ending, and names whatever goes wrong on the way."""

import contextlib
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nightrig.errors import Cancelled, InfrastructureError
from nightrig.prepare.steps import LOG_LIMIT, StepResult
from nightrig.runtime import launch
from nightrig.runtime.kubernetes import manifests, transfer
from nightrig.runtime.kubernetes.api import Api, Refused
from nightrig.runtime.kubernetes.manifests import COURIER, JOB
from nightrig.runtime.kubernetes.pods import Pod, Pods
from nightrig.values.attempt import Attempt, AttemptExit
from nightrig.values.base import Say
from nightrig.values.host import Host

_POLL_SECONDS = 0.2
_RECONNECT_SECONDS = 1
_PULSE_SECONDS = 10
_CREATE_SECONDS = 2
"""For a Job to get its pod, before we ask why it has none."""
_PULL_SECONDS = 300
"""For the node to try a pull again that may yet work."""
_REACH_SECONDS = 60
"""For the first connection to a new pod."""
_DENIED_SECONDS = 60
_REASON_SECONDS = 5
"""A node stops a pod's containers first, and says that it evicted the pod afterwards."""

_SIGNALLED = (130, 137, 143)
_PULLING = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
_HOPELESS = re.compile(r"not found|manifest unknown|denied|unauthorized|authoriz|no match|invalid", re.I)


@dataclass
class Follower:
    api: Api
    pods: Pods
    host: Host
    attempt: Attempt
    name: str
    outbox: Path
    say: Say
    cancel: threading.Event
    _said: str = ""

    def wait_for_start(self) -> None:
        """Until the pod's containers run, or never will."""
        stage, since = "", time.monotonic()
        while not ((pod := self.pods.of(self.name)) and (pod.started or pod.over)):
            now = _stage(pod)
            if now != stage or (pod and now == "queued" and self.pods.has_rival(pod)):
                stage, since = now, time.monotonic()
            waited = time.monotonic() - since
            if not pod:
                self._await_pod(waited)
            elif not pod.node:
                self._await_node(pod, waited)
            else:
                self._await_containers(pod, waited)
            self._pause(self.pods.pace)

    def ending(self, parcel: Callable[[Pod], bytes] | None) -> AttemptExit:
        """Hands over the input if the pod lacks it, and fetches the output until there is no more."""
        fetched = self._fetch((lambda: parcel(self._pod())) if parcel else None)
        ended = self._pod().state(JOB, "terminated")
        if fetched and ended and (ended["exitCode"] not in _SIGNALLED or ended.get("reason") == "OOMKilled"):
            return self._own_ending()
        deadline = time.monotonic() + _REASON_SECONDS
        while not _explained(self._pod()) and time.monotonic() < deadline:
            self._pause(_POLL_SECONDS)
        if fetched and not _explained(self._pod()):
            return self._own_ending()
        return self._loss(self._pod())

    def _await_pod(self, waited: float) -> None:
        refusal = self.pods.refusal(self.name) if waited > _CREATE_SECONDS else ""
        self._tell("waiting for the namespace's quota" if refusal else f"created Job {self.name}")
        if waited > self.host.kubernetes.schedule_timeout or (refusal and "exceeded quota" not in refusal):
            raise InfrastructureError(
                f"Job {self.name} got no pod: {refusal or 'the cluster gave no reason'}"
            )

    def _await_node(self, pod: Pod, waited: float) -> None:
        self._tell(f"waiting for a node: {pod.unschedulable}".removesuffix(": "))
        if waited > (limit := self.host.kubernetes.schedule_timeout):
            why = pod.unschedulable or "no scheduler took it"
            raise InfrastructureError(
                f"pod {pod.name} was unschedulable for {limit:g} s: {why}\n"
                "Check the nodes, and node_selector, tolerations, cpu and schedule_timeout in nightrig.yaml"
            )

    def _await_containers(self, pod: Pod, waited: float) -> None:
        self._tell(f"starting on node {pod.node}")
        if (problem := _pull_problem(pod)) and (_HOPELESS.search(problem) or waited > _PULL_SECONDS):
            raise InfrastructureError(
                f"node {pod.node} could not pull the job's image: {problem}\n"
                "Check that the nodes reach `registry`, and kubernetes.image_pull_secrets in nightrig.yaml"
            )
        if waited > manifests.START_SECONDS:
            warnings = self.api.events(f"involvedObject.name={pod.name},type=Warning")
            why = warnings[-1]["message"] if warnings else "the node gave no reason"
            raise InfrastructureError(f"pod {pod.name} did not start on node {pod.node}: {why}")

    def _fetch(self, parcel: Callable[[], bytes] | None) -> bool:
        """Whether all the output came."""
        inside, patience = manifests.places(self.host), self.host.kubernetes.orphan_timeout
        command = transfer.command(f"{inside.root}/env/bin/python", inside.inbox, inside.outbox)
        pulse = min(_PULSE_SECONDS, patience / 4)
        deadline = time.monotonic() + (_REACH_SECONDS if parcel else patience)
        failing_since = None
        while not (pod := self._pod()).over:
            talk = transfer.Conversation(self.outbox, parcel, pulse)
            try:
                with contextlib.closing(self.api.execute(pod.name, COURIER, command)) as channel:
                    talk.open(channel)
                    return self._listen(talk)
            except Refused as error:
                deadline = time.monotonic() + patience if talk.established else deadline
                if talk.established or not error.denied or failing_since is None:
                    failing_since = time.monotonic()
                if time.monotonic() > min(deadline, failing_since + _DENIED_SECONDS):
                    raise
                self._pause(_RECONNECT_SECONDS)
                if not self._pod().over:
                    self._tell(f"reconnecting: {error}")
        return False

    def _listen(self, talk: transfer.Conversation) -> bool:
        """A pod that is being taken away gets a few seconds for its last events."""
        alive = time.monotonic()
        while time.monotonic() - alive < _REASON_SECONDS:
            self._pause(0)
            if talk.advance(ended=self._pod().state(JOB, "terminated") is not None):
                return True
            if not (pod := self._pod()).over:
                alive = time.monotonic()
            if talk.established:
                self._tell(f"running on node {pod.node}")
        return False

    def _own_ending(self) -> AttemptExit:
        ended = self._pod().state(JOB, "terminated") or {}
        log = ended.get("message", "")
        with contextlib.suppress(FileNotFoundError), (self.outbox / manifests.LAUNCH_LOG).open("rb") as file:
            log += file.read(LOG_LIMIT).decode(errors="replace")
        outcome = StepResult(ended["exitCode"], log, ended.get("reason") == "OOMKilled")
        return launch.ending(self.attempt, outcome, self.host)

    def _loss(self, pod: Pod) -> AttemptExit:
        where = f"pod {pod.name}" + f" on node {pod.node}" * bool(pod.node)
        if pod.disruption:
            return AttemptExit(error=f"{where} was evicted ({pod.disruption})", resumable=True)
        if pod.deleted:
            return self._deletion(where)
        if pod.failure and pod.failure[0]:
            # If a node turns a pod away, say because a chip has just failed, another may take it.
            return AttemptExit(error=f"{where} failed ({': '.join(pod.failure)})", resumable=not pod.started)
        ended = pod.state(COURIER, "terminated") or {}
        if ended.get("exitCode") == manifests.ORPHANED:
            error = (
                f"{where} stopped itself, having heard nothing from nightrig for kubernetes.orphan_timeout"
            )
            return AttemptExit(error=error, resumable=True)
        how = f"{ended.get('reason', 'no reason given')} {ended.get('message', '')}".strip()
        return AttemptExit(error=f"{where} lost its {COURIER} container before the output was fetched: {how}")

    def _deletion(self, where: str) -> AttemptExit:
        job = self.api.job(self.name)
        if not job or "deletionTimestamp" in job["metadata"]:
            return AttemptExit(error=f"Job {self.name} was deleted from the cluster")
        if any(each.get("reason") == "DeadlineExceeded" for each in job["status"].get("conditions", ())):
            return AttemptExit(error=f"Job {self.name} passed its deadline, which counts its wait for a node")
        return AttemptExit(error=f"{where} was deleted", resumable=True)

    def _pod(self) -> Pod:
        pod = self.pods.of(self.name)
        assert pod
        return pod

    def _pause(self, seconds: float) -> None:
        if self.cancel.wait(seconds):
            raise Cancelled
        if outage := self.pods.outage:
            since, error = outage
            limit = _DENIED_SECONDS if error.denied else self.host.kubernetes.orphan_timeout
            if time.monotonic() - since > limit:
                raise InfrastructureError(f"gave up following Job {self.name} after {limit:g} s: {error}")
            self._tell(f"retrying for up to {limit:g} s: {error}", urgent=True)

    def _tell(self, text: str, *, urgent: bool = False) -> None:
        if text != self._said and (urgent or not self.pods.outage):
            self._said = text
            self.say(text)


def _stage(pod: Pod | None) -> str:
    """Each has its own time limit."""
    if not pod:
        return "created"
    if not pod.node:
        return "queued"
    return "pulling again" if _pull_problem(pod) else "starting"


def _pull_problem(pod: Pod) -> str:
    waiting = (pod.state(name, "waiting") or {} for name in (JOB, COURIER))
    return next(
        (f"{w['reason']}: {w.get('message', '')}" for w in waiting if w.get("reason") in _PULLING), ""
    )


def _explained(pod: Pod) -> bool:
    return bool(pod.disruption or pod.deleted or pod.failure)
