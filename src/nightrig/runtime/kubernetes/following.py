"""Follows one Job from its creation to its end, and explains whatever goes wrong on the way."""

import contextlib
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nightrig.devices.driver import satisfies
from nightrig.devices.readings import matches
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.prepare import variables
from nightrig.prepare.steps import LOG_LIMIT, StepResult
from nightrig.retry import with_backoff
from nightrig.runtime import launch
from nightrig.runtime.kubernetes import manifests, transfer
from nightrig.runtime.kubernetes.api import ApiError, ClusterApi
from nightrig.runtime.kubernetes.manifests import JOB, SIDECAR
from nightrig.runtime.kubernetes.pods import Pod, PodWatch
from nightrig.values.attempt import Attempt, AttemptExit
from nightrig.values.base import Say
from nightrig.values.events import Facts, event_line
from nightrig.values.host import Host

_POLL_SECONDS = 0.2
_RECONNECT_SECONDS = 1
_HEARTBEAT_SECONDS = 10
_CREATE_SECONDS = 2
"""How long a Job may be without a pod before we ask why."""
_PULL_SECONDS = 300
"""How long a node may retry a pull that might still succeed."""
_REACH_SECONDS = 60
"""How long the first connection to a new pod may take."""
_DENIED_SECONDS = 60
"""How long the server may deny access, as it does while it restarts."""
_COMMAND_SECONDS = 30
_REASON_SECONDS = 5
"""How long to wait for a reason. A node first stops a pod's containers, and then reports the eviction."""

_SIGNALLED = (130, 137, 143)
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
_PERMANENT = re.compile(r"not found|manifest unknown|denied|unauthorized|authoriz|no match|invalid", re.I)


@dataclass
class JobFollower:
    api: ClusterApi
    pods: PodWatch
    host: Host
    attempt: Attempt
    name: str
    outbox: Path
    say: Say
    cancel: threading.Event
    _last_report: str = ""

    def wait_for_start(self) -> None:
        """Waits until the pod's containers run, or until it is clear that they never will."""
        stage, since = "", time.monotonic()
        while True:
            pod = self.pods.of(self.name)
            if pod and (pod.started or pod.over):
                return
            now = _stage(pod)
            if now != stage or (pod and now == "queued" and self.pods.waits_behind_own_pod(pod)):
                stage, since = now, time.monotonic()
            waited = time.monotonic() - since
            if not pod:
                self._check_creation(waited)
            elif not pod.node:
                self._check_scheduling(pod, waited)
            else:
                self._check_start(pod, waited)
            self._pause(self.pods.poll_seconds)

    def follow_to_end(self, inbox: Path | None) -> AttemptExit:
        """Sends `inbox` if the pod still needs it, fetches all output, and says how the attempt ended."""
        fetched = self._fetch((lambda: self._pack_input(inbox)) if inbox else None)
        ended = self._pod().state(JOB, "terminated")
        if fetched and ended and (ended["exitCode"] not in _SIGNALLED or ended.get("reason") == "OOMKilled"):
            return self._agent_exit()
        deadline = time.monotonic() + _REASON_SECONDS
        while not _cluster_gave_reason(self._pod()) and time.monotonic() < deadline:
            self._pause(_POLL_SECONDS)
        if fetched and not _cluster_gave_reason(self._pod()):
            return self._agent_exit()
        return self._explain_loss(self._pod())

    def _check_creation(self, waited: float) -> None:
        refusal = self.pods.refusal(self.name) if waited > _CREATE_SECONDS else ""
        self._report("waiting for the namespace's quota" if refusal else f"created Job {self.name}")
        if waited > self.host.kubernetes.schedule_timeout or (refusal and "exceeded quota" not in refusal):
            raise InfrastructureError(
                f"Job {self.name} got no pod: {refusal or 'the cluster gave no reason'}"
            )

    def _check_scheduling(self, pod: Pod, waited: float) -> None:
        self._report(f"waiting for a node: {pod.unschedulable}".removesuffix(": "))
        if waited > (limit := self.host.kubernetes.schedule_timeout):
            why = pod.unschedulable or "no scheduler took it"
            raise InfrastructureError(
                f"pod {pod.name} was unschedulable for {limit:g} s: {why}\n"
                "Check the nodes, and node_selector, tolerations, cpu and schedule_timeout in nightrig.yaml"
            )

    def _check_start(self, pod: Pod, waited: float) -> None:
        self._report(f"starting on node {pod.node}")
        if (problem := _pull_problem(pod)) and (_PERMANENT.search(problem) or waited > _PULL_SECONDS):
            raise InfrastructureError(
                f"node {pod.node} could not pull the job's image: {problem}\n"
                "Check that the nodes reach `registry`, and kubernetes.image_pull_secrets in nightrig.yaml"
            )
        if waited > manifests.START_SECONDS:
            warnings = self.api.events(f"involvedObject.name={pod.name},type=Warning")
            why = warnings[-1]["message"] if warnings else "the node gave no reason"
            raise InfrastructureError(f"pod {pod.name} did not start on node {pod.node}: {why}")

    def _pack_input(self, inbox: Path) -> bytes:
        """Returns the pod's input. With it go the first files of its output, which describe the node."""
        pod, attempt = self._pod(), self.attempt
        facts, files = {"node": pod.node}, {}
        if attempt.devices and not pod.state(JOB, "terminated"):
            if driver := self._require_driver(pod):
                facts["driver"] = driver
            if attempt.access.status and (status := self._output_of(pod, attempt.access.status)):
                files[f"out/{launch.status_file(attempt)}"] = status
        files["out/events.jsonl"] = event_line(Facts(facts))
        if bundle := variables.ca_bundle(self.host):
            files[f"in/{manifests.CA_FILE}"] = Path(bundle).read_bytes()
        return transfer.pack(inbox, files)

    def _require_driver(self, pod: Pod) -> str:
        """Returns the node's driver version, if the pod can read it. Raises unless it fits the job."""
        settings, version = self.attempt.lock.settings, ""
        if reading := self.attempt.access.driver:
            output = self._output_of(pod, ("cat", reading.file)) if reading.file else b""
            if reading.command and not matches(reading, output.decode("utf-8-sig", "replace")):
                output = self._output_of(pod, reading.command)
            version = next(iter(matches(reading, output.decode("utf-8-sig", "replace"))), "")
        if satisfies(version, settings.get("driver", "")):
            return version
        fix = "Choose the nodes with kubernetes.node_selector in nightrig.yaml"
        if not version:
            fix = f"Correct host.driver in images/{settings['device']}.yaml, or remove the `driver` axis"
        raise InfrastructureError(
            f"the job needs {settings['device']} driver {settings['driver']}, and node {pod.node} has "
            f"{version or 'none that the pod can see'}. {fix}"
        )

    def _output_of(self, pod: Pod, command: tuple[str, ...]) -> bytes:
        """Runs a command in the job's container, which is the only place that sees the node's driver."""

        def run() -> bytes:
            output, deadline = b"", time.monotonic() + _COMMAND_SECONDS
            with contextlib.closing(self.api.execute(pod.name, JOB, command)) as stream:
                while (data := stream.receive()) is not None and time.monotonic() < deadline:
                    output += data
            return output

        return with_backoff(run, lambda error: isinstance(error, ApiError))

    def _fetch(self, pack_input: Callable[[], bytes] | None) -> bool:
        """Fetches the output, and reconnects as needed. Returns whether all of it arrived."""
        inside, orphan_timeout = manifests.job_paths(self.host), self.host.kubernetes.orphan_timeout
        command = transfer.command(f"{inside.root}/env/bin/python", inside.inbox, inside.outbox)
        heartbeat = min(_HEARTBEAT_SECONDS, orphan_timeout / 4)
        deadline = time.monotonic() + (_REACH_SECONDS if pack_input else orphan_timeout)
        failing_since = None
        while not (pod := self._pod()).over:
            connection = transfer.SidecarConnection(self.outbox, pack_input, heartbeat)
            try:
                with contextlib.closing(self.api.execute(pod.name, SIDECAR, command)) as stream:
                    connection.open(stream)
                    return self._receive(connection)
            except ApiError as error:
                deadline = time.monotonic() + orphan_timeout if connection.established else deadline
                if connection.established or not error.denied or failing_since is None:
                    failing_since = time.monotonic()
                if time.monotonic() > min(deadline, failing_since + _DENIED_SECONDS):
                    raise
                self._pause(_RECONNECT_SECONDS)
                if not self._pod().over:
                    self._report(f"reconnecting: {error}")
        return False

    def _receive(self, connection: transfer.SidecarConnection) -> bool:
        """Receives output on one connection. A pod that is being removed gets a few more seconds."""
        alive = time.monotonic()
        while time.monotonic() - alive < _REASON_SECONDS:
            self._pause(0)
            if connection.advance(ended=self._pod().state(JOB, "terminated") is not None):
                return True
            if not (pod := self._pod()).over:
                alive = time.monotonic()
            if connection.established:
                self._report(f"running on node {pod.node}")
        return False

    def _agent_exit(self) -> AttemptExit:
        ended = self._pod().state(JOB, "terminated") or {}
        log = ended.get("message", "")
        with contextlib.suppress(FileNotFoundError), (self.outbox / manifests.LAUNCH_LOG).open("rb") as file:
            log += file.read(LOG_LIMIT).decode(errors="replace")
        result = StepResult(ended["exitCode"], log, ended.get("reason") == "OOMKilled")
        return launch.attempt_exit(self.attempt, result, self.host)

    def _explain_loss(self, pod: Pod) -> AttemptExit:
        where = f"pod {pod.name} on node {pod.node}" if pod.node else f"pod {pod.name}"
        if pod.disruption:
            return AttemptExit(error=f"{where} was evicted ({pod.disruption})", resumable=True)
        if pod.deleted:
            return self._explain_deletion(where)
        if pod.failure and pod.failure[0]:
            # If one node rejects a pod, for example because a chip has just failed, another may accept it.
            return AttemptExit(error=f"{where} failed ({': '.join(pod.failure)})", resumable=not pod.started)
        ended = pod.state(SIDECAR, "terminated") or {}
        if ended.get("exitCode") == manifests.ORPHANED:
            error = f"{where} stopped, because nightrig did not contact it for kubernetes.orphan_timeout"
            return AttemptExit(error=error, resumable=True)
        how = f"{ended.get('reason', 'no reason given')} {ended.get('message', '')}".strip()
        return AttemptExit(error=f"{where} lost its sidecar container before the output was fetched: {how}")

    def _explain_deletion(self, where: str) -> AttemptExit:
        job = self.api.job(self.name)
        if not job or "deletionTimestamp" in job["metadata"]:
            return AttemptExit(error=f"Job {self.name} was deleted from the cluster")
        if any(each.get("reason") == "DeadlineExceeded" for each in job["status"].get("conditions", ())):
            return AttemptExit(error=f"Job {self.name} passed its deadline, which includes its queue time")
        return AttemptExit(error=f"{where} was deleted", resumable=True)

    def _pod(self) -> Pod:
        pod = self.pods.of(self.name)
        assert pod
        return pod

    def _pause(self, seconds: float) -> None:
        """Sleeps. Raises on a cancel, and if the pods' state has been unknown for too long."""
        if self.cancel.wait(seconds):
            raise Cancelled
        if outage := self.pods.outage:
            since, error = outage
            limit = _DENIED_SECONDS if error.denied else self.host.kubernetes.orphan_timeout
            if time.monotonic() - since > limit:
                raise InfrastructureError(f"gave up following Job {self.name} after {limit:g} s: {error}")
            self._report(f"retrying for up to {limit:g} s: {error}", urgent=True)

    def _report(self, text: str, *, urgent: bool = False) -> None:
        """Tells the user a new state. While the watch is failing, only `urgent` text is shown."""
        if text != self._last_report and (urgent or not self.pods.outage):
            self._last_report = text
            self.say(text)


def _stage(pod: Pod | None) -> str:
    """Returns how far a pod is from running. Each stage has its own time limit."""
    if not pod:
        return "created"
    if not pod.node:
        return "queued"
    return "pulling again" if _pull_problem(pod) else "starting"


def _pull_problem(pod: Pod) -> str:
    for container in (JOB, SIDECAR):
        waiting = pod.state(container, "waiting") or {}
        if waiting.get("reason") in _PULL_FAILURES:
            return f"{waiting['reason']}: {waiting.get('message', '')}"
    return ""


def _cluster_gave_reason(pod: Pod) -> bool:
    return bool(pod.disruption or pod.deleted or pod.failure)
