"""Runs attempts in containers of this host's engine."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from nightrig.cache import Cache
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.paths import make_accessible
from nightrig.prepare import owner
from nightrig.prepare.engine import Engine
from nightrig.prepare.images import Images
from nightrig.runtime import launch, settings
from nightrig.runtime.base import Diagnosis, Runtime
from nightrig.values.attempt import Attempt, AttemptExit, Prepared
from nightrig.values.base import Say
from nightrig.values.host import Host
from nightrig.values.lock import Lock


class DockerRuntime(Runtime):
    name = "docker"
    contained = True
    setup_advice = "Start Docker or Podman, join the engine's group, or set DOCKER_HOST."

    def __init__(self, host: Host, cache: Cache) -> None:
        """Raises InfrastructureError if no engine answers."""
        settings.host_mounts(host)
        super().__init__(host, cache)
        self.engine = Engine()
        self.images = Images(self.engine, host, cache)

    def pin(self, lock: Lock) -> Lock:
        return self.images.bases.pin(lock)

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        return self.images.prepare(lock, say, cancel)

    def run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        inbox: Path,
        outbox: Path,
        say: Say,
        cancel: threading.Event,
    ) -> AttemptExit:
        try:
            image = prepared.place
            if attempt.order.interactive in ("gdb", "core"):
                image = self.images.with_gdb(prepared, say, cancel)
            models = launch.model_cache(self.host, self.cache.folder)
            for folder in (models, outbox):
                folder.mkdir(parents=True, exist_ok=True)
            launch.save_device_status(attempt, outbox)
            container = settings.container(
                attempt,
                self.host,
                image=image,
                user=self.engine.user,
                inbox=inbox.absolute(),
                outbox=outbox.absolute(),
                models=models,
                wheelhouses=self.cache.wheels.wheelhouses(),
                bytecode=self.images.folder(prepared.place),
            )
            return launch.ending(attempt, self.engine.run(container, cancel), self.host)
        except Cancelled:
            return AttemptExit()
        except (InfrastructureError, OSError) as error:
            return AttemptExit(error=str(error))
        finally:
            make_accessible(outbox)
            self.engine.settle(cancel)

    def examine(self, base_images: Sequence[tuple[str, str]]) -> Iterator[Diagnosis]:
        yield Diagnosis("engine", "ok", "a container engine answers")
        for device, name in base_images:
            fix = f"Load it, log in to its registry, or set base_images.{device} in nightrig.yaml."
            try:
                if self.engine.image(name):
                    yield Diagnosis("image", "ok", f"{name} is on this host")
                elif self.engine.remote_digest(name):
                    yield Diagnosis("image", "ok", f"{name} can be pulled")
                else:
                    detail = f"{name} is neither on this host nor to be had from its registry"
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
