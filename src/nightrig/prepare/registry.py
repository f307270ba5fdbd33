"""Shares layers between hosts, under the tags that they have in the engine."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from nightrig.concurrency import cancellable
from nightrig.errors import ConfigError
from nightrig.prepare.engine import Engine, Image, Refused, repository, tag_of
from nightrig.values.base import Say


@dataclass
class Registry:
    """It is only a cache: after its first failure it earns a note, and the job goes on without it."""

    engine: Engine
    address: str
    notes: list[str]
    say: Say
    cancel: threading.Event

    def __post_init__(self) -> None:
        self.address = self.address.rstrip("/")
        if self.address and (
            "://" in self.address or "/" not in self.address or ":" in self.address.split("/")[-1]
        ):
            raise ConfigError(
                f"registry is {self.address!r}: write HOST/REPOSITORY, with no scheme and no tag"
            )

    def fetch(self, name: str) -> Image | None:
        if not self.address:
            return None
        self.say(f"looking for {name} in {self.address}")
        try:
            if not self.engine.pull(self._remote(name), self.cancel):
                return None
        except Refused as error:
            self._give_up(error)
            return None
        self.engine.tag(self._remote(name), name)
        return self.engine.image(name)

    def publish(self, names: Sequence[str]) -> str:
        """Returns the last one's `repository@digest`. Unless the registry has that, it gets all it lacks."""
        if not self.address:
            return ""
        try:
            return self._reference(names[-1]) or [self._push(name) for name in names][-1]
        except Refused as error:
            self._give_up(error)
            return ""

    def _reference(self, name: str) -> str:
        image = self.engine.image(name)
        address = self.address.removeprefix("docker.io/")
        known = (each for each in (image.digests if image else ()) if repository(each) == address)
        return next(filter(self._has, known), "")

    def _push(self, name: str) -> str:
        if (reference := self._reference(name)) or not self.engine.image(name):
            return reference
        self.say(f"pushing {name} to {self.address}")
        self.engine.tag(name, self._remote(name))
        return self.engine.push(self._remote(name), self.cancel)

    def _has(self, reference: str) -> bool:
        return bool(cancellable(lambda: self.engine.remote_digest(reference), self.cancel))

    def _remote(self, name: str) -> str:
        return f"{self.address}:{tag_of(name)}"

    def _give_up(self, error: Refused) -> None:
        self.notes.append(f"the image was not shared through {self.address}: {error}")
        self.address = ""
