"""Gets the wheels of a lock: it fetches the published ones, and finds or builds the others."""

import functools
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from nightrig.cache import Cache, archives
from nightrig.cache.builds import BuildRecord
from nightrig.concurrency import cancellable, file_lock, in_parallel
from nightrig.errors import Cancelled, InfrastructureError, NightrigError, SetupError
from nightrig.prepare import steps, system
from nightrig.templates import suite_for
from nightrig.values.base import Say, digest
from nightrig.values.lock import Lock, Wheel
from nightrig.values.suite import Env, build_variables

StepRunner = Callable[[steps.Step], steps.StepResult]
"""Runs a step in a temporary copy of the job's environment."""

OnWheel = Callable[[BuildRecord], object]
"""Is called for each build as soon as it has been found or made."""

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


def suite_variables(lock: Lock) -> Env:
    """Returns the variables for the builds of the suite's source and sdists."""
    return build_variables(lock.device.env | suite_for(lock.suite, lock.device.type, lock.settings).env)


@dataclass(frozen=True)
class _Build:
    check: str
    """The name of the check that fails if the build does."""
    title: str
    project: str
    """Builds with the same name here use the same folders."""
    unpack: Callable[[Path], object]
    env: Env
    version: str = ""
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
    on_wheel: OnWheel = lambda record: None
    notes: list[str] = field(default_factory=list)
    _toolkit: str | None = None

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

    def backend_inputs(self) -> str:
        """Returns a hash of what the lock says of the backend's build, or "" if it has no such build.

        Nothing of the suite is in it, so that all suites share one build.
        """
        lock, tree, backend = self.lock, self.lock.backend_source, self.lock.device.backend
        if not tree or not backend:
            return ""
        torch = lock.torch, lock.torch_commit, hashes(w for w in lock.wheels if w.name == "torch")
        recipe = backend.package, backend.build, backend.build_requires, build_variables(lock.device.env)
        return digest([self.cache.tree_key(tree), tree.version, recipe, torch])

    def backend(self, runner: StepRunner) -> Wheel | None:
        """Returns the lock's own build of the backend if it still exists, and finds or builds one if not."""
        tree, backend = self.lock.backend_source, self.lock.device.backend
        if not tree or not backend:
            return None
        if (locked := locked_backend(self.lock)) and self.can_fetch(locked):
            return locked
        commit = f" at {tree.commit[:12]}" if tree.commit else ""
        build = _Build(
            check="backend-build",
            title=f"{backend.package}{commit} against torch {self.lock.torch or 'none'}",
            project=canonicalize_name(backend.package),
            unpack=functools.partial(self.cache.checkout, tree),
            env=build_variables(self.lock.device.env),
            version=tree.version,
            command=backend.build,
            package=backend.package,
        )
        key = self._key(runner, self.backend_inputs())
        return replace(self._find_or_build(build, runner, key, key), layer="torch")

    def suite(self, runner: StepRunner) -> list[Wheel]:
        """Builds the dependencies that exist only as sdists, and then the suite's own source."""
        built: list[Wheel] = []
        installed = hashes(published(self.lock, "dependencies", "torch"))
        for source, build in self._suite_builds():
            pure_key = self._key(runner, source, build.env, hashes(build_requirements(self.lock)))
            key = digest([pure_key, installed, hashes(sdists(self.lock)), self.backend_inputs()])
            built.append(self._find_or_build(build, runner, key, pure_key, earlier=built))
        return built

    def _suite_builds(self) -> Iterator[tuple[object, _Build]]:
        """Yields each build of the suite, after a value that identifies its source."""
        env = suite_variables(self.lock)
        for sdist in sdists(self.lock):
            title, unpack = f"{sdist.name} {sdist.version}", functools.partial(self._unpack, sdist)
            build = _Build("install", title, sdist.name, unpack, env, sdist.version)
            yield (sdist.sha256, sdist.version), build
        if (tree := self.lock.source) and self.lock.installs_source:
            project = f"suite-{self.lock.settings.get('suite', '')}"
            checkout = functools.partial(self.cache.checkout, tree)
            build = _Build("install", "the suite's source", project, checkout, env, tree.version)
            yield (self.cache.tree_key(tree), tree.version), build

    def _unpack(self, sdist: Wheel, folder: Path) -> None:
        archives.unpack(self.cache.wheel(sdist), folder)

    def _key(self, runner: StepRunner, *inputs: object) -> str:
        """Returns a build's key: a hash of its own inputs, and of the system that it is built on."""
        lock, device = self.lock, self.lock.device
        machine = self.platform, lock.settings["python"], lock.settings["arch"], lock.base_image
        tools = lock.template, device.system, device.install, device.activate, self._toolkit_version(runner)
        return digest([machine, tools, inputs])

    def _toolkit_version(self, runner: StepRunner) -> str:
        """Returns what the profile's `toolkit` command prints. An upgrade in place changes nothing else."""
        device = self.lock.device
        if device.toolkit and self._toolkit is None:
            result = runner(steps.toolkit_version(device.toolkit, build_variables(device.env)))
            if result.status == steps.UNFIT:
                result.require("reading the toolkit's version")
            self._toolkit = "" if result.status else result.log.removesuffix("\n").rpartition("\n")[2].strip()
            if not self._toolkit:
                self.notes.append(
                    "the profile's `toolkit` command gave no version before the build, "
                    "so an upgrade of the toolkit will not cause a new build"
                )
        return self._toolkit or ""

    def _find_or_build(
        self, build: _Build, runner: StepRunner, key: str, pure_key: str, earlier: Sequence[Wheel] = ()
    ) -> Wheel:
        """Returns the wheel that this host or the store has under either key, and builds it if none has.

        A wheel that has no compiled code, and whose build did not import torch, is kept under `pure_key`.
        That key stays the same for the next nightly.
        """
        waiting = f"waiting for another job to build {build.title}"
        lock_file = self.cache.files.section("locks") / pure_key
        with file_lock(lock_file, self.cancel, lambda: self.say(waiting)):
            record = self._find(build, list(dict.fromkeys([key, pure_key])))
            if record is None:
                if key in self.failures:
                    raise self.failures[key]
                try:
                    wheel, is_pure = self._build(build, runner, earlier)
                except SetupError as error:
                    self.failures[key] = error
                    raise
                record = self.cache.builds.remember(pure_key if is_pure else key, wheel)
        self.on_wheel(record)
        return record.wheel

    def _find(self, build: _Build, keys: Sequence[str]) -> BuildRecord | None:
        """Looks for a build on this host, and then in the store. A fault of the store costs only time."""
        builds = self.cache.builds
        if record := next(filter(None, map(builds.on_this_host, keys)), None):
            return record
        try:
            record = cancellable(lambda: next(filter(None, map(builds.from_store, keys)), None), self.cancel)
        except Cancelled:
            raise
        except NightrigError as error:
            self.notes.append(f"{build.title} could not be taken from the store, and was built here: {error}")
        if record:
            self.say(f"took {record.wheel.filename} from the store")
        return record

    def _build(self, build: _Build, runner: StepRunner, earlier: Sequence[Wheel]) -> tuple[Wheel, bool]:
        """Runs a build. Returns its wheel, and whether that is independent of the other packages."""
        self.say(f"building {build.title}")
        requirements = self.files([*earlier, *build_requirements(self.lock)])
        with self.cache.builds.folders(build.project) as folders:
            work = folders.work
            (work / "built").mkdir()
            cancellable(lambda: build.unpack(work / "source"), self.cancel)
            result = runner(steps.build(folders, build.command, build.version, build.env, requirements))
            _require_success(build, result)
            path, package, version = _built_wheel(work / "built", build, result.log)
            is_pure = path.name.endswith("-none-any.whl") and not (work / steps.IMPORTED_TORCH).exists()
            return Wheel(package, version, path.name, self.cache.add(path), "suite", built=True), is_pure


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
