"""Runs attempts in containers of this host's engine."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.cache import Cache
from nightrig.devices.driver import satisfies
from nightrig.errors import InfrastructureError
from nightrig.prepare.steps import StepResult
from nightrig.prepare.wheel_builds import OnWheel
from nightrig.runtime import launch, owner
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.runtime.docker import containers
from nightrig.runtime.docker.engine import Engine
from nightrig.runtime.docker.images import Images
from nightrig.values.attempt import Attempt, AttemptExit, Prepared
from nightrig.values.base import Say
from nightrig.values.host import Host
from nightrig.values.lock import Lock


def engine_diagnosis(name: str, version: str) -> Diagnosis:
    """Judges the engine's version. An old Docker is only a warning, because distributions have patched it."""
    if name == "Docker" and satisfies(version, "<20.10.10"):
        detail = f"Docker {version} may keep images such as Ubuntu 22.04 from starting threads or running apt"
        return Diagnosis("engine", "warning", detail, "Upgrade to 20.10.10 or newer, or use --runtime local.")
    return Diagnosis("engine", "ok", f"{name} {version} answers")


class DockerRuntime(Runtime):
    name = "docker"
    contained = True
    setup_advice = "Start Docker or Podman, join the engine's group, or set DOCKER_HOST."

    def __init__(self, host: Host, cache: Cache) -> None:
        super().__init__(host, cache)
        containers.host_mounts(host)  # A wrong entry is reported before any work.
        self.engine = Engine()
        self.images = Images(self.engine, host, cache)
        self._diagnosis = engine_diagnosis(*self.engine.version)
        if self._diagnosis.fix:
            self.notes += (f"{self._diagnosis.detail}. {self._diagnosis.fix}",)

    def pin(self, lock: Lock) -> Lock:
        return self.images.bases.pin(lock)

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        return self.images.prepare(lock, say, cancel)

    def build_wheels(self, lock: Lock, on_wheel: OnWheel, say: Say, cancel: threading.Event) -> None:
        self.images.build_wheels(lock, on_wheel, say, cancel)

    def run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        inbox: Path,
        outbox: Path,
        say: Say,
        cancel: threading.Event,
    ) -> AttemptExit:
        def run_agent() -> StepResult:
            image = prepared.place
            if attempt.order.interactive in ("gdb", "core"):
                image = self.images.with_gdb(prepared, say, cancel)
            models = launch.model_cache(self.host, self.cache.folder)
            models.mkdir(parents=True, exist_ok=True)
            container = containers.for_attempt(
                attempt,
                self.host,
                image=image,
                user=self.engine.user,
                inbox=inbox.absolute(),
                outbox=outbox.absolute(),
                models=models,
                wheelhouses=self.cache.wheels.wheelhouses(),
                bytecode=self.images.mark_used(prepared.place),
            )
            return self.engine.run(container, cancel)

        try:
            return launch.run_on_this_host(attempt, outbox, self.host, run_agent, cancel)
        finally:
            self.engine.wait_for_removals(cancel)

    def examine(self, base_images: Sequence[tuple[str, str]]) -> Iterator[Diagnosis]:
        yield self._diagnosis
        for device, name in base_images:
            fix = f"Load it, log in to its registry, or set base_images.{device} in nightrig.yaml."
            try:
                if self.engine.image(name):
                    yield Diagnosis("image", "ok", f"{name} is on this host")
                elif self.engine.remote_digest(name):
                    yield Diagnosis("image", "ok", f"{name} can be pulled")
                else:
                    detail = f"{name} is not on this host, and cannot be pulled from its registry"
                    yield Diagnosis("image", "problem", detail, fix)
            except InfrastructureError as error:
                yield Diagnosis("image", "problem", str(error), fix)

    def sweep(self) -> None:
        for container, its_owner in self.engine.owners().items():
            if owner.is_dead(its_owner):
                self.engine.remove(container)

    def prune(self, older_than_seconds: float, say: Say) -> None:
        self.sweep()
        self.images.prune(older_than_seconds, say)
