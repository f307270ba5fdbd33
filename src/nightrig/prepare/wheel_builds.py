"""Gets the wheels of a lock: it fetches the published ones, and builds and caches the others."""

import functools
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from nightrig.cache import Cache, archives
from nightrig.concurrency import cancellable, file_lock, in_parallel
from nightrig.errors import Cancelled, InfrastructureError, NightrigError, SetupError
from nightrig.prepare import steps, system
from nightrig.values.base import Say, digest, write_atomically
from nightrig.values.lock import Lock, Wheel

StepRunner = Callable[[steps.Step], steps.StepResult]
"""Runs a step in a temporary copy of the job's environment."""

_PARALLEL_DOWNLOADS = 8


def published(lock: Lock, *layers: str) -> list[Wheel]:
    """Returns the wheels of these layers that need no build."""
    chosen = [w for w in lock.wheels if w.layer in layers and not w.built and w.filename.endswith(".whl")]
    return sorted(chosen, key=lambda wheel: wheel.filename)


def sdists(lock: Lock) -> list[Wheel]:
    """Returns the job's dependencies that exist only as source distributions."""
    return [w for w in lock.wheels if w.layer not in ("build", "tools") and not w.filename.endswith(".whl")]


def build_requirements(lock: Lock) -> list[Wheel]:
    return [wheel for wheel in lock.wheels if wheel.layer == "build"]


def locked_backend(lock: Lock) -> Wheel | None:
    """Returns the backend's wheel, if an earlier run built it and recorded it in the lock."""
    return next((wheel for wheel in lock.wheels if wheel.built), None)


def with_backend(lock: Lock, backend: Wheel | None) -> Lock:
    """Returns the lock with `backend` recorded as its built wheel."""
    if backend is None or backend in lock.wheels:
        return lock
    return replace(lock, wheels=(*(wheel for wheel in lock.wheels if not wheel.built), backend))


def rebuilt_notes(lock: Lock, backend: Wheel | None) -> list[str]:
    """Returns a note if `backend` is another build than the one that the lock records."""
    locked = locked_backend(lock)
    if not locked or not backend or locked.sha256 == backend.sha256:
        return []
    return [f"the recorded {locked.filename} was not kept, so it was built again from the same commits"]


def hashes(wheels: Iterable[Wheel]) -> list[str]:
    return sorted(wheel.sha256 for wheel in wheels)


@dataclass(frozen=True)
class _Build:
    check: str
    """The name of the check that fails if the build does."""
    title: str
    unpack: Callable[[Path], object]
    version: str = "0.0.0"
    command: str = ""
    package: str = ""


@dataclass
class WheelBuilder:
    """Fetches and builds the wheels of one lock."""

    lock: Lock
    cache: Cache
    platform: str
    """What builds link against: the base image's digest, or the host's C library."""
    say: Say
    cancel: threading.Event
    failures: dict[str, SetupError]
    """The builds that failed, by key. A run's jobs share it, so that such a build is tried only once."""

    def files(self, wheels: Sequence[Wheel]) -> list[Path]:
        """Returns the wheels' paths in the cache, after downloading those that are missing."""

        def fetch(wheel: Wheel) -> Path:
            if self.cancel.is_set():
                raise Cancelled
            return self.cache.wheel(wheel)

        return cancellable(lambda: in_parallel(fetch, wheels, _PARALLEL_DOWNLOADS), self.cancel)

    def can_fetch(self, wheel: Wheel) -> bool:
        try:
            self.files([wheel])
        except Cancelled:
            raise
        except NightrigError:
            return False
        return True

    def backend_key(self) -> str:
        """Returns the cache key of the backend's build, or "" if the backend is not built from source."""
        lock = self.lock
        if not lock.backend_source or not lock.device.backend:
            return ""
        torch = lock.torch, lock.torch_commit, hashes(w for w in lock.wheels if w.name == "torch")
        return self._key(self.cache.tree_key(lock.backend_source), lock.device.backend.build, torch)

    def backend(self, runner: StepRunner) -> Wheel | None:
        """Returns the lock's own build of the backend if it still exists, and builds it if not."""
        tree, backend = self.lock.backend_source, self.lock.device.backend
        if not tree or not backend:
            return None
        if (locked := locked_backend(self.lock)) and self.can_fetch(locked):
            return locked
        commit = f" at {tree.commit[:12]}" if tree.commit else ""
        build = _Build(
            check="backend-build",
            title=f"{backend.package}{commit} against torch {self.lock.torch or 'none'}",
            unpack=functools.partial(self.cache.checkout, tree),
            command=backend.build,
            package=backend.package,
        )
        return replace(self._cached(build, runner, self.backend_key()), layer="torch")

    def suite(self, runner: StepRunner) -> list[Wheel]:
        """Builds the dependencies that exist only as sdists, and then the suite's own source."""
        built: list[Wheel] = []
        installed = hashes(published(self.lock, "dependencies", "torch"))
        for source_hash, build in self._suite_builds():
            pure_key = self._key(source_hash, hashes(build_requirements(self.lock)))
            key = digest([pure_key, installed, self.backend_key()])
            built.append(self._cached(build, runner, key, pure_key, earlier=built))
        return built

    def _suite_builds(self) -> Iterator[tuple[str, _Build]]:
        for sdist in sdists(self.lock):
            unpack = functools.partial(self._unpack, sdist)
            yield sdist.sha256, _Build("install", f"{sdist.name} {sdist.version}", unpack, sdist.version)
        if (tree := self.lock.source) and self.lock.installs_source:
            checkout = functools.partial(self.cache.checkout, tree)
            build = _Build("install", "the suite's source", checkout, tree.version or "0.0.0")
            yield self.cache.tree_key(tree) + tree.version, build

    def _unpack(self, sdist: Wheel, folder: Path) -> None:
        archives.unpack(self.cache.wheel(sdist), folder)

    def _key(self, *parts: object) -> str:
        lock = self.lock
        machine = lock.settings["python"], lock.settings["arch"], lock.base_image, lock.device.activate
        return digest([self.platform, machine, parts])

    def _cached(
        self, build: _Build, runner: StepRunner, key: str, pure_key: str = "", earlier: Sequence[Wheel] = ()
    ) -> Wheel:
        """Returns the wheel that is cached under either key, and builds it if there is none.

        A wheel without compiled code is stored under `pure_key`, which stays the same for the next nightly.
        """
        folder, pure_key = self.cache.folder / "built", pure_key or key
        waiting = f"waiting for another job to build {build.title}"
        with file_lock(folder / f"{pure_key}.lock", self.cancel, lambda: self.say(waiting)):
            compiled, pure = folder / f"{key}.json", folder / f"{pure_key}.json"
            for record in filter(Path.exists, (compiled, pure)):
                wheel = msgspec.json.decode(record.read_bytes(), type=Wheel)
                if self.can_fetch(wheel):
                    return wheel
            if key in self.failures:
                raise self.failures[key]
            try:
                wheel = self._build(build, runner, earlier)
            except SetupError as error:
                self.failures[key] = error
                raise
            record = pure if wheel.filename.endswith("-none-any.whl") else compiled
            write_atomically(record, msgspec.json.encode(wheel))
            return wheel

    def _build(self, build: _Build, runner: StepRunner, earlier: Sequence[Wheel]) -> Wheel:
        self.say(f"building {build.title}")
        requirements = self.files([*earlier, *build_requirements(self.lock)])
        with self.cache.files.scratch() as work:
            (work / "built").mkdir()
            cancellable(lambda: build.unpack(work / "source"), self.cancel)
            result = runner(steps.build(work, build.command, build.version, requirements))
            _require_success(build, result)
            path, package, version = _built_wheel(work / "built", build, result.log)
            return Wheel(package, version, path.name, self.cache.add(path), "suite", built=True)


def _require_success(build: _Build, result: steps.StepResult) -> None:
    """Raises InfrastructureError if the host made the build fail, and SetupError if its source did."""
    if not result.status:
        return
    if result.out_of_memory:
        result.require(f"building {build.title}, out of memory,")
    killed = result.status < 0 or result.status in (128 + signal.SIGKILL, 128 + signal.SIGTERM)
    if killed or result.status == steps.UNFIT or "No space left on device" in result.log:
        result.require(f"building {build.title}")
    if advice := system.missing_tool(result.tail()):
        raise InfrastructureError(f"building {build.title} {advice}:\n{result.tail()}")
    raise SetupError(build.check, f"{build.title} does not build:\n{result.tail()}", result.log)


def _built_wheel(folder: Path, build: _Build, log: str) -> tuple[Path, str, str]:
    """Returns the path, package name and version of the one wheel that the build must leave."""
    found = []
    for path in folder.glob("*.whl"):
        try:
            name, version, _, _ = parse_wheel_filename(path.name)
        except InvalidWheelFilename:
            continue
        if not path.is_symlink() and name == canonicalize_name(build.package or name):
            found.append((path, str(name), str(version)))
    if len(found) != 1 or folder.is_symlink():
        problem = f"left {len(found)} wheels of that package in dist/, and must leave one"
        raise SetupError(build.check, f"building {build.title} {problem}", log)
    return found[0]
