"""Gets a job's image: from the engine, from the fleet's registry, or by building its missing layers."""

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.concurrency import cancellable, file_lock
from nightrig.errors import ConfigError, InfrastructureError, SetupError
from nightrig.paths import remove_tree
from nightrig.prepare.steps import Step, StepResult
from nightrig.prepare.wheel_builds import OnWheel, WheelBuilder, locked_backend, rebuilt_notes, with_backend
from nightrig.runtime.docker.base_images import BaseImages
from nightrig.runtime.docker.engine import Engine, EngineError, Image, repository, tag_of
from nightrig.runtime.docker.layers import (
    BACKEND_LABEL,
    REPOSITORY,
    Layer,
    LayerPlanner,
    build_dockerfile,
    dockerfile,
    image_name,
)
from nightrig.values.attempt import Prepared
from nightrig.values.base import Say
from nightrig.values.host import Host
from nightrig.values.lock import Lock, Wheel


@dataclass
class ImageRegistry:
    """Shares layers between hosts. It is only a cache: after a failure the job goes on, with a note."""

    engine: Engine
    address: str
    notes: list[str]
    say: Say
    cancel: threading.Event

    def __post_init__(self) -> None:
        self.address = self.address.rstrip("/")
        host, _, path = self.address.rpartition("/")
        if self.address and (not host or "://" in self.address or ":" in path):
            raise ConfigError(f"registry is {self.address!r}: write HOST/REPOSITORY, with no scheme or tag")

    def fetch(self, name: str) -> Image | None:
        if not self.address:
            return None
        self.say(f"looking for {name} in {self.address}")
        try:
            if not self.engine.pull(self._remote(name), self.cancel):
                return None
        except EngineError as error:
            self._give_up(error)
            return None
        self.engine.tag(self._remote(name), name)
        return self.engine.image(name)

    def publish(self, names: Sequence[str]) -> str:
        """Pushes each missing layer, unless the top one is there. Returns the top one's reference."""
        if not self.address:
            return ""
        try:
            return self._pushed_reference(names[-1]) or [self._push(name) for name in names][-1]
        except EngineError as error:
            self._give_up(error)
            return ""

    def _pushed_reference(self, name: str) -> str:
        """Returns the image's `repository@digest` if the registry has it, and "" if not."""
        image = self.engine.image(name)
        address = self.address.removeprefix("docker.io/")
        known = (each for each in (image.digests if image else ()) if repository(each) == address)
        return next(filter(self._has, known), "")

    def _push(self, name: str) -> str:
        if (reference := self._pushed_reference(name)) or not self.engine.image(name):
            return reference
        self.say(f"pushing {name} to {self.address}")
        self.engine.tag(name, self._remote(name))
        return self.engine.push(self._remote(name), self.cancel)

    def _has(self, reference: str) -> bool:
        return bool(cancellable(lambda: self.engine.remote_digest(reference), self.cancel))

    def _remote(self, name: str) -> str:
        return f"{self.address}:{tag_of(name)}"

    def _give_up(self, error: EngineError) -> None:
        self.notes.append(f"the image was not shared through {self.address}: {error}")
        self.address = ""


class Images:
    """The images of this host's jobs."""

    def __init__(self, engine: Engine, host: Host, cache: Cache) -> None:
        self.engine = engine
        self.host = host
        self.cache = cache
        self.bases = BaseImages(engine)
        self.failures: dict[str, SetupError] = {}

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        """Finds or builds the image. With a registry it sets the lock's `image`, or a note says why not."""
        notes: list[str] = []
        try:
            if lock.image and (name := self._pull_recorded(lock.image, notes, say, cancel)):
                return Prepared(lock, name)
            lock = cancellable(lambda: self.bases.pin_or_pull(replace(lock, image=""), say, cancel), cancel)
            registry = ImageRegistry(self.engine, self.host.registry, notes, say, cancel)
            builder = WheelBuilder(lock, self.cache, lock.base_digest, say, cancel, self.failures)
            layers = self._layers(builder, registry)
            backend = _backend_of(self._find_or_build(layers, registry, builder))
            for layer in layers:
                self.mark_used(layer.name)
            published = registry.publish([layer.name for layer in layers])
        except OSError as error:
            raise InfrastructureError(f"could not build the job's image: {error}") from None
        notes += self.bases.notes(lock) + builder.notes + rebuilt_notes(lock, backend)
        return Prepared(replace(with_backend(lock, backend), image=published), layers[-1].name, tuple(notes))

    def build_wheels(self, lock: Lock, on_wheel: OnWheel, say: Say, cancel: threading.Event) -> None:
        """Finds or builds the lock's wheels. It makes only the layers in which a build has to run."""
        lock = cancellable(lambda: self.bases.pin_or_pull(lock, say, cancel), cancel)
        builder = WheelBuilder(lock, self.cache, lock.base_digest, say, cancel, self.failures, on_wheel)
        registry = ImageRegistry(self.engine, self.host.registry, builder.notes, say, cancel)
        planner = LayerPlanner(self.engine, self.bases, self.host, builder)

        def run_without(kinds: Sequence[str], step: Step) -> StepResult:
            layers = [layer for layer in planner.plan() if layer.kind not in kinds]
            self._find_or_build(layers, registry, builder)
            return planner.run_build(layers[-1].name, step)

        try:
            builder.backend(lambda step: run_without(("backend", "suite"), step))
            builder.suite(lambda step: run_without(("suite",), step))
        finally:
            self.engine.wait_for_removals(cancel)
        for note in builder.notes:
            say(note)

    def with_gdb(self, prepared: Prepared, say: Say, cancel: threading.Event) -> str:
        """Returns the name of an image that adds gdb to the job's."""
        image = self.engine.image(prepared.place)
        text = dockerfile(prepared.lock, image.id if image else prepared.place, ["gdb"])
        name = image_name("gdb", text)
        if not self.engine.image(name):
            say("adding gdb to the job's image")
            build_dockerfile(self.engine, self.host, name, text, cancel)
        self.mark_used(name)
        return name

    def mark_used(self, name: str) -> Path:
        """Returns the folder of the image's bytecode, and sets its time, which `prune` goes by."""
        folder = self.cache.folder / "images" / tag_of(name)
        folder.mkdir(parents=True, exist_ok=True)
        os.utime(folder)
        return folder

    def prune(self, older_than_seconds: float, say: Say) -> None:
        """Removes this cache's unused images. The engine keeps one that a container still needs."""
        self.engine.wait_for_removals(threading.Event())
        for folder in (self.cache.folder / "images").glob("*/"):
            if time.time() - folder.stat().st_mtime < older_than_seconds:
                continue
            name = f"{REPOSITORY}:{folder.name}"
            image = self.engine.image(name)
            with contextlib.suppress(EngineError):
                if image:
                    self._remove(image, name)
                    say(f"removed image {name}")
                remove_tree(folder)

    def _remove(self, image: Image, name: str) -> None:
        """Removes the image's own tag, its tag for the registry, and the digests that would keep it."""
        copies = [tag for tag in image.tags if tag_of(tag) == tag_of(name)]
        for tag in sorted(copies, key=lambda tag: tag == name):
            self.engine.untag(tag)
        if (left := self.engine.image(image.id)) and not left.tags:
            for reference in left.digests:
                self.engine.untag(reference)

    def _pull_recorded(self, reference: str, notes: list[str], say: Say, cancel: threading.Event) -> str:
        """Returns a local name for the image that the lock records, or "" if it cannot be pulled."""
        problem = "it is no longer in the registry"
        try:
            if not self.engine.image(reference):
                say(f"pulling {reference}")
                self.engine.pull(reference, cancel)
        except EngineError as error:
            problem = str(error)
        if not (image := self.engine.image(reference)):
            notes.append(f"the recorded image {reference} was built again from the lock: {problem}")
            return ""
        own = sorted(tag for tag in image.tags if tag.startswith(f"{REPOSITORY}:"))
        name = own[0] if own else image_name("recorded", reference)
        self.engine.tag(image.id, name)
        self.mark_used(name)
        return name

    def _layers(self, builder: WheelBuilder, registry: ImageRegistry) -> list[Layer]:
        """Returns the layers to use.

        Two builds of one backend differ. If the usual layers hold another build than the lock records, and
        the recorded build still exists, it gets layers of its own.
        """
        planner = LayerPlanner(self.engine, self.bases, self.host, builder)
        layers = planner.plan()
        if not (locked := locked_backend(builder.lock)):
            return layers
        with_the_backend = [layer for layer in reversed(layers) if layer.kind in ("backend", "suite")]
        image = next(filter(None, (self._find(layer, registry) for layer in with_the_backend)), None)
        if image and _backend_of(image) == locked:
            return layers
        exact = planner.plan(locked.sha256)
        return exact if self._find(exact[-1], registry) or builder.can_fetch(locked) else layers

    def _find(self, layer: Layer, registry: ImageRegistry) -> Image | None:
        return self.engine.image(layer.name) or registry.fetch(layer.name)

    def _find_or_build(
        self, layers: Sequence[Layer], registry: ImageRegistry, builder: WheelBuilder
    ) -> Image:
        """Returns the top layer's image, after building it and any missing layer below it."""
        *below, layer = layers
        if image := self.engine.image(layer.name):
            return image
        waiting = f"waiting for another job to build the {layer.kind} layer"
        lock_file = self.cache.folder / "locks" / layer.name
        with file_lock(lock_file, builder.cancel, lambda: builder.say(waiting)):
            if image := self._find(layer, registry):
                return image
            if below:
                self._find_or_build(below, registry, builder)
            builder.say(f"building the {layer.kind} layer")
            self.mark_used(layer.name)
            layer.build()
            registry.publish([layer.name])
            if not (image := self.engine.image(layer.name)):
                raise InfrastructureError(f"{layer.name} was removed from the engine as soon as it was built")
            return image


def _backend_of(image: Image) -> Wheel | None:
    label = image.labels.get(BACKEND_LABEL)
    return msgspec.json.decode(label, type=Wheel) if label else None
