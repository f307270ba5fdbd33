"""Gets the wheels of a lock: fetched, or built inside the job's own environment and cached."""

import functools
import signal
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from nightrig.cache import Cache, archives
from nightrig.concurrency import cancellable, file_lock
from nightrig.errors import Cancelled, InfrastructureError, NightrigError, SetupError
from nightrig.prepare import steps, system
from nightrig.values.base import Say, digest, write_atomically
from nightrig.values.lock import Lock, Wheel

Workshop = Callable[[steps.Step], steps.StepResult]
"""Runs a step in a throwaway copy of the job's environment."""


def published(lock: Lock, *layers: str) -> list[Wheel]:
    """The wheels of these layers that need no build."""
    chosen = [w for w in lock.wheels if w.layer in layers and not w.built and w.filename.endswith(".whl")]
    return sorted(chosen, key=lambda wheel: wheel.filename)


def sdists(lock: Lock) -> list[Wheel]:
    return [w for w in lock.wheels if w.layer not in ("build", "tools") and not w.filename.endswith(".whl")]


def locked_backend(lock: Lock) -> Wheel | None:
    return next((wheel for wheel in lock.wheels if wheel.built), None)


def with_backend(lock: Lock, backend: Wheel | None) -> Lock:
    if backend is None or backend in lock.wheels:
        return lock
    return replace(lock, wheels=(*(wheel for wheel in lock.wheels if not wheel.built), backend))


def rebuilt_notes(lock: Lock, backend: Wheel | None) -> list[str]:
    locked = locked_backend(lock)
    if not locked or not backend or locked.sha256 == backend.sha256:
        return []
    return [f"the recorded {locked.filename} was not kept, so it was built again from the same commits"]


def hashes(wheels: Iterable[Wheel]) -> list[str]:
    return sorted(wheel.sha256 for wheel in wheels)


@dataclass
class Supply:
    """The wheels of one lock."""

    lock: Lock
    cache: Cache
    platform: str
    """What builds link against: the base image's digest, or the host's C library."""
    say: Say
    cancel: threading.Event
    failures: dict[str, SetupError] = field(default_factory=dict)
    """Shared by a run's jobs, so that a build that fails is tried once."""

    def files(self, wheels: Sequence[Wheel]) -> list[Path]:
        def one(wheel: Wheel) -> Path:
            if self.cancel.is_set():
                raise Cancelled
            return self.cache.wheel(wheel)

        def fetch() -> list[Path]:
            with ThreadPoolExecutor(8) as pool:
                return list(pool.map(one, wheels))

        return cancellable(fetch, self.cancel)

    def has(self, wheel: Wheel) -> bool:
        try:
            self.files([wheel])
        except Cancelled:
            raise
        except NightrigError:
            return False
        return True

    def source(self) -> Path | None:
        """The cache's own copy of the suite's source."""
        tree = self.lock.source
        return cancellable(lambda: self.cache.unpacked(tree), self.cancel) if tree else None

    def backend_recipe(self) -> str:
        tree, backend = self.lock.backend_source, self.lock.device.backend
        if not tree or not backend:
            return ""
        return self._recipe(self.cache.tree_key(tree), backend.build, self._torch())

    def backend(self, workshop: Workshop) -> Wheel | None:
        """Built from its source against this torch, unless the lock's own build is still to be had."""
        tree, backend = self.lock.backend_source, self.lock.device.backend
        if not tree or not backend:
            return None
        if (locked := locked_backend(self.lock)) and self.has(locked):
            return locked
        commit = f" at {tree.commit[:12]}" if tree.commit else ""
        order = _Order(
            check="backend-build",
            what=f"{backend.package}{commit} against torch {self.lock.torch or 'none'}",
            unpack=lambda folder: self.cache.checkout(tree, folder),
            command=backend.build,
            package=backend.package,
        )
        return replace(self._cached(order, workshop, self.backend_recipe()), layer="torch")

    def suite(self, workshop: Workshop) -> list[Wheel]:
        """The dependencies that exist only as sdists, then the source itself."""
        built: list[Wheel] = []
        for identity, order in self._suite_orders():
            recipe = self._recipe(identity, hashes(self.requirements()))
            linked = digest(
                [recipe, hashes(published(self.lock, "dependencies", "torch")), self.backend_recipe()]
            )
            built.append(self._cached(order, workshop, linked, if_pure=recipe, earlier=built))
        return built

    def _suite_orders(self) -> Iterable[tuple[object, "_Order"]]:
        for sdist in sdists(self.lock):
            unpack = functools.partial(self._unpack, sdist)
            yield sdist.sha256, _Order("install", f"{sdist.name} {sdist.version}", unpack, sdist.version)
        if (tree := self.lock.source) and self.lock.installs_source:
            checkout = functools.partial(self.cache.checkout, tree)
            yield self.cache.tree_key(tree), _Order("install", "the suite's source", checkout)

    def _unpack(self, sdist: Wheel, folder: Path) -> None:
        archives.unpack(self.cache.wheel(sdist), folder)

    def requirements(self) -> list[Wheel]:
        return [wheel for wheel in self.lock.wheels if wheel.layer == "build"]

    def _torch(self) -> object:
        own = (wheel for wheel in self.lock.wheels if wheel.name == "torch")
        return self.lock.torch, self.lock.torch_commit, hashes(own)

    def _recipe(self, *parts: object) -> str:
        lock = self.lock
        machine = lock.settings["python"], lock.settings["arch"], lock.base_image, lock.device.activate
        return digest([self.platform, machine, parts])

    def _cached(
        self,
        order: "_Order",
        workshop: Workshop,
        recipe: str,
        if_pure: str = "",
        earlier: Sequence[Wheel] = (),
    ) -> Wheel:
        """A wheel with no compiled code is filed under `if_pure`, where the next nightly finds it too."""
        folder = self.cache.folder / "built"
        waiting = f"waiting for another job to build {order.what}"
        with file_lock(folder / f"{if_pure or recipe}.lock", self.cancel, lambda: self.say(waiting)):
            for record in (folder / f"{key}.json" for key in (recipe, if_pure) if key):
                if record.exists() and self.has(
                    wheel := msgspec.json.decode(record.read_bytes(), type=Wheel)
                ):
                    return wheel
            if recipe in self.failures:
                raise self.failures[recipe]
            try:
                wheel = self._build(order, workshop, earlier)
            except SetupError as error:
                self.failures[recipe] = error
                raise
            key = if_pure if if_pure and wheel.filename.endswith("-none-any.whl") else recipe
            write_atomically(folder / f"{key}.json", msgspec.json.encode(wheel))
            return wheel

    def _build(self, order: "_Order", workshop: Workshop, earlier: Sequence[Wheel]) -> Wheel:
        self.say(f"building {order.what}")
        requirements = self.files([*earlier, *self.requirements()])
        with self.cache.files.scratch() as work:
            (work / "built").mkdir()
            cancellable(lambda: order.unpack(work / "source"), self.cancel)
            outcome = workshop(steps.build(work, order.command, order.version, requirements))
            if outcome.status and _is_the_hosts_fault(outcome):
                outcome.require(f"building {order.what}" + ", out of memory," * outcome.out_of_memory)
            if outcome.status and (advice := system.missing_tool(outcome.tail())):
                raise InfrastructureError(f"building {order.what} {advice}:\n{outcome.tail()}")
            if outcome.status:
                raise SetupError(order.check, f"{order.what} does not build:\n{outcome.tail()}", outcome.log)
            path, package, version = _product(work / "built", order, outcome.log)
            return Wheel(package, version, path.name, self.cache.add(path), "suite", built=True)


@dataclass(frozen=True)
class _Order:
    check: str
    what: str
    unpack: Callable[[Path], object]
    version: str = "0.0.0"
    command: str = ""
    package: str = ""


def _is_the_hosts_fault(outcome: steps.StepResult) -> bool:
    killed = outcome.status < 0 or outcome.status in (128 + signal.SIGKILL, 128 + signal.SIGTERM)
    full = "No space left on device" in outcome.log
    return killed or full or outcome.out_of_memory or outcome.status == steps.UNFIT


def _product(folder: Path, order: _Order, log: str) -> tuple[Path, str, str]:
    found = []
    for path in folder.glob("*.whl"):
        try:
            name, version, _, _ = parse_wheel_filename(path.name)
        except InvalidWheelFilename:
            continue
        if not path.is_symlink() and name == canonicalize_name(order.package or name):
            found.append((path, str(name), str(version)))
    if len(found) != 1 or folder.is_symlink():
        problem = (
            f"building {order.what} left {len(found)} wheels of that package in dist/, and must leave one"
        )
        raise SetupError(order.check, problem, log)
    return found[0]
