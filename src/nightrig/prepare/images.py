"""Gets a job's image: from the engine, from the fleet's registry, or by building its missing layers."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.concurrency import cancellable, file_lock
from nightrig.errors import InfrastructureError, SetupError
from nightrig.paths import remove_tree
from nightrig.prepare import dockerfile
from nightrig.prepare.bases import Bases
from nightrig.prepare.engine import Engine, Image, Refused, tag_of
from nightrig.prepare.layers import BACKEND_LABEL, REPOSITORY, Layer, Layers, from_dockerfile, image_name
from nightrig.prepare.registry import Registry
from nightrig.prepare.wheels import Supply, locked_backend, rebuilt_notes, with_backend
from nightrig.values.attempt import Prepared
from nightrig.values.base import Say
from nightrig.values.host import Host
from nightrig.values.lock import Lock, Wheel


class Images:
    def __init__(self, engine: Engine, host: Host, cache: Cache) -> None:
        self.engine = engine
        self.host = host
        self.cache = cache
        self.bases = Bases(engine)
        self.failures: dict[str, SetupError] = {}

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        """With `Host.registry`, the lock comes back with `image` set, or the notes say why not."""
        notes: list[str] = []
        try:
            if lock.image and (name := self._recorded(lock.image, notes, say, cancel)):
                return Prepared(lock, name)
            lock = cancellable(lambda: self.bases.pinned(replace(lock, image=""), say, cancel), cancel)
            registry = Registry(self.engine, self.host.registry, notes, say, cancel)
            supply = Supply(lock, self.cache, lock.base_digest, say, cancel, self.failures)
            layers = self._layers(supply, registry)
            backend = _backend_of(self._obtain(layers, registry, supply))
            for layer in layers:
                self.folder(layer.name)
            published = registry.publish([layer.name for layer in layers])
        except OSError as error:
            raise InfrastructureError(f"could not build the job's image: {error}") from None
        notes += self.bases.notes(lock) + rebuilt_notes(lock, backend)
        return Prepared(replace(with_backend(lock, backend), image=published), layers[-1].name, tuple(notes))

    def with_gdb(self, prepared: Prepared, say: Say, cancel: threading.Event) -> str:
        image = self.engine.image(prepared.place)
        text = dockerfile.for_gdb(prepared.lock, image.id if image else prepared.place)
        name = image_name("gdb", text)
        if not self.engine.image(name):
            say("adding gdb to the job's image")
            from_dockerfile(self.engine, self.host, name, text, cancel)
        self.folder(name)
        return name

    def folder(self, name: str) -> Path:
        """Holds the image's bytecode. Its time says when the image was last used, and this call sets it."""
        folder = self.cache.folder / "images" / tag_of(name)
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        return folder

    def prune(self, older_than_seconds: float, say: Say) -> None:
        """Only images that this cache's jobs used. The engine keeps one that a container still needs."""
        self.engine.settle(threading.Event())
        for folder in (self.cache.folder / "images").glob("*/"):
            if time.time() - folder.stat().st_mtime < older_than_seconds:
                continue
            name = f"{REPOSITORY}:{folder.name}"
            image = self.engine.image(name)
            with contextlib.suppress(Refused):
                if image:
                    self._remove(image, name)
                    say(f"removed image {name}")
                remove_tree(folder)

    def _remove(self, image: Image, name: str) -> None:
        """With its tag in the registry's name, and the digests that would keep it once it has no tag."""
        copies = [tag for tag in image.tags if tag_of(tag) == tag_of(name)]
        for tag in sorted(copies, key=name.__eq__):
            self.engine.untag(tag)
        if (left := self.engine.image(image.id)) and not left.tags:
            for reference in left.digests:
                self.engine.untag(reference)

    def _recorded(self, reference: str, notes: list[str], say: Say, cancel: threading.Event) -> str:
        problem = "it is no longer in the registry"
        try:
            if not self.engine.image(reference):
                say(f"pulling {reference}")
                self.engine.pull(reference, cancel)
        except Refused as error:
            problem = str(error)
        if not (image := self.engine.image(reference)):
            notes.append(f"the recorded image {reference} was built again from the lock: {problem}")
            return ""
        own = sorted(tag for tag in image.tags if tag.startswith(f"{REPOSITORY}:"))
        name = own[0] if own else image_name("recorded", reference)
        self.engine.tag(image.id, name)
        self.folder(name)
        return name

    def _layers(self, supply: Supply, registry: Registry) -> list[Layer]:
        """Two builds of a backend differ, so the lock's build gets its own layers, unless these hold it."""
        planner = Layers(self.engine, self.bases, self.host, supply)
        layers = planner.plan()
        if not (locked := locked_backend(supply.lock)):
            return layers
        found = (
            self._find(layer, registry) for layer in reversed(layers) if layer.kind in ("backend", "suite")
        )
        image = next(filter(None, found), None)
        if image and _backend_of(image) == locked:
            return layers
        exact = planner.plan(locked.sha256)
        return exact if self._find(exact[-1], registry) or supply.has(locked) else layers

    def _find(self, layer: Layer, registry: Registry) -> Image | None:
        return self.engine.image(layer.name) or registry.fetch(layer.name)

    def _obtain(self, layers: Sequence[Layer], registry: Registry, supply: Supply) -> Image:
        *below, layer = layers
        if image := self.engine.image(layer.name):
            return image
        waiting = f"waiting for another job to build the {layer.kind} layer"
        turn = self.cache.folder / "locks" / layer.name
        with file_lock(turn, supply.cancel, lambda: supply.say(waiting)):
            if image := self._find(layer, registry):
                return image
            if below:
                self._obtain(below, registry, supply)
            supply.say(f"building the {layer.kind} layer")
            self.folder(layer.name)
            layer.make()
            registry.publish([layer.name])
            if not (image := self.engine.image(layer.name)):
                raise InfrastructureError(f"{layer.name} was removed from the engine as soon as it was built")
            return image


def _backend_of(image: Image) -> Wheel | None:
    label = image.labels.get(BACKEND_LABEL)
    return msgspec.json.decode(label, type=Wheel) if label else None
