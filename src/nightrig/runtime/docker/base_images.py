"""Pins base images, and finds the pinned one again."""

import threading

from msgspec.structs import replace

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.runtime.docker.engine import Engine, EngineError, Image, repository
from nightrig.values.base import Say
from nightrig.values.lock import Lock


class BaseImages:
    """Pins a base image as `repository@digest` if it came from a registry, and otherwise by its id."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._remote: dict[str, str] = {}

    def pin(self, lock: Lock) -> Lock:
        """Returns the lock with its base image pinned, if that is possible without a pull."""
        name = lock.base_image
        if lock.base_digest or not name:
            return lock
        if image := self._engine.image(name):
            own = (
                each for each in sorted(image.digests) if _short_repository(each) == _short_repository(name)
            )
            return replace(lock, base_digest=next(own, image.id))
        if name not in self._remote:
            self._remote[name] = self._engine.remote_digest(name)
        digest = self._remote[name]
        return replace(lock, base_digest=f"{repository(name)}@{digest}") if digest else lock

    def pin_or_pull(self, lock: Lock, say: Say, cancel: threading.Event) -> Lock:
        """Returns the lock with its base image pinned, and pulls the image if that is needed."""
        if not lock.base_image:
            raise ConfigError(f"{_how_to_set(lock)}, or base_image in its profile; or use --runtime local")
        lock = self.pin(lock)
        if not lock.base_digest:
            self._pull(lock, lock.base_image, say, cancel)
        return self.pin(lock)

    def image(self, lock: Lock, say: Say, cancel: threading.Event) -> Image:
        """Returns the pinned image, and never one that has since taken its name."""
        if "@" in lock.base_digest and not self._find(lock.base_digest):
            self._pull(lock, lock.base_digest, say, cancel)
            current = lock.base_digest.endswith(f"@{self._remote.get(lock.base_image)}")
            if current and "@" not in lock.base_image:  # The next run can then pin it offline.
                self._engine.tag(lock.base_digest, lock.base_image)
        image = self._find(lock.base_digest)
        if not image:
            now = "is another image now" if self._engine.image(lock.base_image) else "is gone"
            raise InfrastructureError(
                f"the job was locked on base image {lock.base_digest}, and {lock.base_image} {now}: "
                "load that image into this engine, or start a new run"
            )
        if image.arch != lock.settings["arch"]:
            raise InfrastructureError(
                f"the job is for {lock.settings['arch']}, and {lock.base_image} is for {image.arch}: "
                "run it on such a host, or change its arch axis"
            )
        return image

    def notes(self, lock: Lock) -> list[str]:
        current = self._engine.image(lock.base_image)
        if not current or lock.base_digest in (current.id, *current.digests):
            return []
        return [f"{lock.base_image} is another image now; the job used the locked one, {lock.base_digest}"]

    def _find(self, pin: str) -> Image | None:
        """Looks a pin up. In containerd's store an image's digest is also its id, and outlives its name."""
        return self._engine.image(pin) or self._engine.image(pin.rpartition("@")[2])

    def _pull(self, lock: Lock, name: str, say: Say, cancel: threading.Event) -> None:
        say(f"pulling {lock.base_image}")
        try:
            if self._engine.pull(name, cancel):
                return
            problem = f"the base image {name} is not in its registry, or needs `docker login`"
        except EngineError as error:
            problem = str(error)
        raise InfrastructureError(
            f"{problem}\nFor another image, {_how_to_set(lock)}; or use --runtime local"
        )


def _how_to_set(lock: Lock) -> str:
    return f"set `base_images: {{{lock.settings['device']}: IMAGE}}` in nightrig.yaml"


def _short_repository(name: str) -> str:
    return repository(name).removeprefix("docker.io/").removeprefix("library/")
