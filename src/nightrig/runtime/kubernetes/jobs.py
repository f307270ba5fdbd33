"""The runtime: gets the image into the registry, creates the Job, and always deletes it again."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, cast

from nightrig.cache import Cache
from nightrig.concurrency import in_background
from nightrig.errors import Cancelled, ConfigError, InfrastructureError, NightrigError
from nightrig.prepare import variables
from nightrig.prepare.engine import Engine
from nightrig.prepare.images import Images
from nightrig.runtime import launch, settings
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.runtime.kubernetes import manifests, transfer
from nightrig.runtime.kubernetes.api import Api, Refused
from nightrig.runtime.kubernetes.batch import Batch
from nightrig.runtime.kubernetes.driver import command_output, required_driver
from nightrig.runtime.kubernetes.following import Follower
from nightrig.runtime.kubernetes.pods import Pod, Pods
from nightrig.values.attempt import Attempt, AttemptExit, Prepared
from nightrig.values.base import Say, write_atomically
from nightrig.values.events import Facts, event_line
from nightrig.values.host import Host
from nightrig.values.lock import Lock

RIGHTS = (
    *((verb, "batch", "jobs") for verb in ("create", "get", "delete", "deletecollection")),
    *((verb, "", "pods") for verb in ("list", "watch")),
    *((verb, "", "pods/exec") for verb in ("get", "create")),
    ("create", "", "secrets"),
    ("list", "", "events"),
)
"""As deploy/rbac.yaml grants them."""

_NAME_FILE = "kubernetes-job"
_BUILDS = 4
_CANCEL_SECONDS = 3.6


class KubernetesRuntime(Runtime):
    name = "kubernetes"
    contained = True
    schedules = True
    repro_runtime = "docker"  # A pod's image runs as well in this host's engine.
    setup_advice = "See docs/kubernetes.md."

    def __init__(self, host: Host, cache: Cache) -> None:
        """Raises ConfigError or InfrastructureError unless Jobs can be run."""
        settings.host_mounts(host)
        super().__init__(host, cache)
        self._api = Api(host.kubernetes)
        if not host.registry:
            raise ConfigError("the cluster pulls images from a registry: set `registry` in nightrig.yaml")
        if lacking := [
            f"{verb} {kind}" for verb, group, kind in RIGHTS if not self._api.allows(verb, group, kind)
        ]:
            raise InfrastructureError(
                f"this account may not {', '.join(lacking)} in namespace {self._api.namespace}: "
                "bind it to the Role in deploy/rbac.yaml, or set kubernetes.namespace in nightrig.yaml"
            )
        self._builds = threading.Semaphore(_BUILDS)
        self._opening = threading.Lock()
        self._watches: dict[str, Pods] = {}
        self._batches: dict[threading.Event, Batch] = {}

    @functools.cached_property
    def _images(self) -> Images | None:
        with contextlib.suppress(InfrastructureError):
            return Images(Engine(), self.host, self.cache)
        return None

    def pin(self, lock: Lock) -> Lock:
        return self._images.bases.pin(lock) if self._images else lock

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        if lock.image:
            return Prepared(lock, lock.image)
        if not self._images:
            raise InfrastructureError(
                "the job's image is built here and pushed to the registry, and no container engine answers: "
                "start one, or set DOCKER_HOST"
            )
        with self._builds:
            if cancel.is_set():
                raise Cancelled
            built = self._images.prepare(lock, say, cancel)
        if not built.lock.image:
            raise InfrastructureError(f"the cluster cannot get the job's image: {'; '.join(built.notes)}")
        return Prepared(built.lock, built.lock.image, built.notes)

    def run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        inbox: Path,
        outbox: Path,
        say: Say,
        cancel: threading.Event,
    ) -> AttemptExit:
        if attempt.order.interactive:
            return AttemptExit(error="a terminal cannot be attached to a Job: use --runtime docker")
        name = manifests.new_name(attempt.lock.job)
        job = manifests.job(name, attempt, prepared.place, self.host)
        write_atomically(outbox / _NAME_FILE, name.encode())
        created = in_background(lambda: self._batch(cancel).create(job))

        def work() -> AttemptExit:
            if secret := manifests.secret(created.result(), self.host):
                self._api.create_secret(secret)
            follower = self._follower(attempt, name, outbox, say, cancel)
            follower.wait_for_start()
            return follower.ending(functools.partial(self._parcel, attempt, inbox))

        return self._see_through(name, work, cancel, created)

    def rejoin(self, attempt: Attempt, outbox: Path, say: Say, cancel: threading.Event) -> AttemptExit | None:
        if not (outbox / _NAME_FILE).is_file():
            return None
        name = (outbox / _NAME_FILE).read_text()

        def work() -> AttemptExit:
            follower = self._follower(attempt, name, outbox, say, cancel)
            pod = follower.pods.of(name)
            if not pod or not pod.started:
                return AttemptExit(error=f"Job {name} had no running pod when the run was resumed")
            say(f"reattaching to Job {name}")
            return follower.ending(None)

        return self._see_through(name, work, cancel)

    def examine(self, base_images: Sequence[tuple[str, str]]) -> Iterator[Diagnosis]:
        yield Diagnosis("engine", "ok", "the Kubernetes settings load; the cluster's nodes are not checked")

    def sweep(self) -> None:
        """A dead orchestrator's Jobs are left for `--resume`. They end by themselves."""

    def prune(self, older_than_seconds: float, say: Say) -> None:
        if self._images:
            self._images.prune(older_than_seconds, say)

    def _batch(self, cancel: threading.Event) -> Batch:
        with self._opening:
            if cancel not in self._batches:
                self._batches[cancel] = Batch(self._api, cancel)
            return self._batches[cancel]

    def _follower(
        self, attempt: Attempt, name: str, outbox: Path, say: Say, cancel: threading.Event
    ) -> Follower:
        with self._opening:
            if attempt.run not in self._watches:
                self._watches[attempt.run] = Pods(self._api, attempt.run)
        return Follower(self._api, self._watches[attempt.run], self.host, attempt, name, outbox, say, cancel)

    def _parcel(self, attempt: Attempt, inbox: Path, pod: Pod) -> bytes:
        """The pod's events start with what we know of its node."""
        facts = {"node": pod.node, "driver": required_driver(self._api, pod, attempt)}
        more = {"out/events.jsonl": event_line(Facts({name: fact for name, fact in facts.items() if fact}))}
        if attempt.devices and attempt.access.status and not pod.state(manifests.JOB, "terminated"):
            more[f"out/{launch.status_file(attempt)}"] = command_output(
                self._api, pod, attempt.access.status
            ).encode()
        if bundle := variables.ca_bundle(self.host):
            more[f"in/{manifests.CA_FILE}"] = Path(bundle).read_bytes()
        return transfer.pack(inbox, more)

    def _see_through(
        self,
        name: str,
        work: Callable[[], AttemptExit],
        cancel: threading.Event,
        created: Future[Any] | None = None,
    ) -> AttemptExit:
        """However `work` ends, the Job is deleted. A cancel waits for no request but that one."""
        batch = self._batch(cancel)
        cancelled = batch.cancelled

        def delete() -> None:
            with contextlib.suppress(Refused):  # It then ends as an orphan does.
                if not created or not isinstance(created.exception(), Cancelled):
                    batch.delete(name)

        working: Future[Any] = in_background(work)
        wait([working, cancelled], return_when=FIRST_COMPLETED)
        interrupted = cancel.is_set()
        deleting = in_background(delete)
        wait([deleting, cancelled], return_when=FIRST_COMPLETED)
        wait([working, deleting], _CANCEL_SECONDS)
        try:
            return AttemptExit() if interrupted else cast(AttemptExit, working.result())
        except (NightrigError, OSError) as error:
            return AttemptExit(error=variables.masked(str(error), self.host))
