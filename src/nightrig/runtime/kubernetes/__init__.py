"""Runs each attempt as a Kubernetes Job: it pushes the image, creates the Job, and always deletes it."""

import contextlib
import functools
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, cast

from nightrig.cache import Cache
from nightrig.concurrency import in_background
from nightrig.errors import Cancelled, ConfigError, InfrastructureError, NightrigError
from nightrig.masking import Mask
from nightrig.prepare.variables import secret_values
from nightrig.prepare.wheel_builds import OnWheel
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.runtime.docker.containers import host_mounts
from nightrig.runtime.docker.engine import Engine
from nightrig.runtime.docker.images import Images
from nightrig.runtime.kubernetes import manifests
from nightrig.runtime.kubernetes.api import ApiError, ClusterApi, Object
from nightrig.runtime.kubernetes.following import JobFollower
from nightrig.runtime.kubernetes.pods import PodWatch
from nightrig.values.attempt import Attempt, AttemptExit, Prepared
from nightrig.values.base import Say, write_atomically
from nightrig.values.host import Host
from nightrig.values.lock import Lock

RIGHTS = (
    *((verb, "batch", "jobs") for verb in ("create", "get", "delete", "deletecollection")),
    *((verb, "", "pods") for verb in ("list", "watch")),
    *((verb, "", "pods/exec") for verb in ("get", "create")),
    ("create", "", "secrets"),
    ("list", "", "events"),
)
"""The verb, API group and resource of each right that we need. deploy/rbac.yaml grants the same."""

_GROUP_LABEL = "nightrig.batch"
_NAME_FILE = "kubernetes-job"
_PARALLEL_BUILDS = 4
_CANCEL_SECONDS = 3.6


class _JobGroup:
    """The Jobs that one cancel event stops. One request deletes them all.

    The group has its own label, since other orchestrators may be running parts of the same run.
    """

    def __init__(self, api: ClusterApi, cancel: threading.Event) -> None:
        self._api, self._cancel = api, cancel
        self._id = secrets.token_hex(8)
        self._created: set[str] = set()
        self.cancelled: Future[Any] = in_background(self._created_before_cancel)
        self._deleted = in_background(self._delete_all)

    def create(self, job: Object) -> Object:
        metadata = {**job["metadata"], "labels": {**job["metadata"]["labels"], _GROUP_LABEL: self._id}}
        created = self._api.create_job({**job, "metadata": metadata}, self._cancel)
        self._created.add(metadata["name"])
        return created

    def delete(self, name: str) -> None:
        """Deletes the Job, unless the request after a cancel has already covered it."""
        if not (self._cancel.is_set() and name in self.cancelled.result() and self._deleted.result()):
            self._api.delete_job(name)

    def _created_before_cancel(self) -> set[str]:
        self._cancel.wait()
        return self._created.copy()

    def _delete_all(self) -> bool:
        try:
            if self.cancelled.result():
                self._api.delete_jobs(f"{_GROUP_LABEL}={self._id}")
        except ApiError:
            return False
        return True


class KubernetesRuntime(Runtime):
    name = "kubernetes"
    contained = True
    schedules = True
    repro_runtime = "docker"  # A pod's image runs as well in this host's engine.
    setup_advice = "See docs/kubernetes.md."

    def __init__(self, host: Host, cache: Cache) -> None:
        host_mounts(host)  # A wrong entry is reported before any work.
        super().__init__(host, cache)
        self._api = ClusterApi(host.kubernetes)
        if not host.registry:
            raise ConfigError("the cluster pulls images from a registry: set `registry` in nightrig.yaml")
        missing = [f"{verb} {kind}" for verb, api, kind in RIGHTS if not self._api.allows(verb, api, kind)]
        if missing:
            raise InfrastructureError(
                f"this account may not {', '.join(missing)} in namespace {self._api.namespace}: "
                "bind it to the Role in deploy/rbac.yaml, or set kubernetes.namespace in nightrig.yaml"
            )
        self._builds = threading.Semaphore(_PARALLEL_BUILDS)
        self._creating = threading.Lock()
        self._watches: dict[str, PodWatch] = {}
        self._groups: dict[threading.Event, _JobGroup] = {}

    @functools.cached_property
    def _images(self) -> Images | None:
        """Returns the images of this host's engine, or None if no engine answers."""
        with contextlib.suppress(InfrastructureError):
            return Images(Engine(), self.host, self.cache)
        return None

    def pin(self, lock: Lock) -> Lock:
        return self._images.bases.pin(lock) if self._images else lock

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        if lock.image:
            return Prepared(lock, lock.image)
        images = self._require_images()
        with self._builds:
            if cancel.is_set():
                raise Cancelled
            built = images.prepare(lock, say, cancel)
        if not built.lock.image:
            raise InfrastructureError(f"the cluster cannot get the job's image: {'; '.join(built.notes)}")
        return Prepared(built.lock, built.lock.image, built.notes)

    def build_wheels(self, lock: Lock, on_wheel: OnWheel, say: Say, cancel: threading.Event) -> None:
        self._require_images().build_wheels(lock, on_wheel, say, cancel)

    def _require_images(self) -> Images:
        if not self._images:
            raise InfrastructureError(
                "the job's image is built here and pushed to the registry, and no container engine answers: "
                "start one, or set DOCKER_HOST"
            )
        return self._images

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
        created = in_background(lambda: self._group(cancel).create(job))

        def work() -> AttemptExit:
            if secret := manifests.secret(created.result(), self.host):
                self._api.create_secret(secret)
            follower = self._follower(attempt, name, outbox, say, cancel)
            follower.wait_for_start()
            return follower.follow_to_end(inbox)

        return self._run_and_delete(name, work, cancel, created)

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
            return follower.follow_to_end(None)

        return self._run_and_delete(name, work, cancel)

    def examine(self, base_images: Sequence[tuple[str, str]]) -> Iterator[Diagnosis]:
        yield Diagnosis("engine", "ok", "the Kubernetes settings load; the cluster's nodes are not checked")

    def sweep(self) -> None:
        """Does nothing: a dead orchestrator's Jobs are left for `--resume`, and stop by themselves."""

    def prune(self, older_than_seconds: float, say: Say) -> None:
        if self._images:
            self._images.prune(older_than_seconds, say)

    def _group(self, cancel: threading.Event) -> _JobGroup:
        with self._creating:
            if cancel not in self._groups:
                self._groups[cancel] = _JobGroup(self._api, cancel)
            return self._groups[cancel]

    def _follower(
        self, attempt: Attempt, name: str, outbox: Path, say: Say, cancel: threading.Event
    ) -> JobFollower:
        with self._creating:
            if attempt.run not in self._watches:
                self._watches[attempt.run] = PodWatch(self._api, attempt.run)
        return JobFollower(
            self._api, self._watches[attempt.run], self.host, attempt, name, outbox, say, cancel
        )

    def _run_and_delete(
        self,
        name: str,
        work: Callable[[], AttemptExit],
        cancel: threading.Event,
        created: Future[Any] | None = None,
    ) -> AttemptExit:
        """Runs `work`, and then deletes the Job. After a cancel it waits only a few seconds for both."""
        group = self._group(cancel)
        cancelled = group.cancelled

        def delete() -> None:
            with contextlib.suppress(ApiError):  # The Job then stops by itself, after orphan_timeout.
                if not created or not isinstance(created.exception(), Cancelled):
                    group.delete(name)

        working: Future[Any] = in_background(work)
        wait([working, cancelled], return_when=FIRST_COMPLETED)
        interrupted = cancel.is_set()
        deleting = in_background(delete)
        wait([deleting, cancelled], return_when=FIRST_COMPLETED)
        wait([working, deleting], _CANCEL_SECONDS)
        try:
            return AttemptExit() if interrupted else cast(AttemptExit, working.result())
        except (NightrigError, OSError) as error:
            return AttemptExit(error=Mask(secret_values(self.host)).text(str(error)))
