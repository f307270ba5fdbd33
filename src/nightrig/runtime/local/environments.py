"""Keeps the local runtime's cached environments, and runs processes in them.

An environment is a folder of identical copies, whose files are hard links into uv's cache. An attempt has
one copy to itself. A copy that a suite changed no longer matches its manifest, and is made again.
"""

import contextlib
import functools
import itertools
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import wait
from pathlib import Path
from typing import NamedTuple

import msgspec

from nightrig.cache import Cache
from nightrig.concurrency import file_lock, in_background, try_lock, wait_for
from nightrig.errors import Cancelled, InfrastructureError, SetupError
from nightrig.paths import remove_tree
from nightrig.prepare import steps, system, variables
from nightrig.prepare.wheel_builds import (
    OnWheel,
    WheelBuilder,
    hashes,
    published,
    rebuilt_notes,
    with_backend,
)
from nightrig.values.attempt import Prepared
from nightrig.values.base import Say, digest, write_atomically
from nightrig.values.host import Host
from nightrig.values.lock import Lock, Wheel

_Files = dict[bytes, tuple[int, int, int]]
"""Each file's inode, size and time of last change."""

_KILL_AFTER = 2.5
"""Seconds between SIGTERM and SIGKILL. The agent needs two to stop."""


class EnvironmentCopy(NamedTuple):
    root: Path
    descriptor: int
    """The open file that locks this copy."""

    @property
    def manifest(self) -> Path:
        return self.root.with_suffix(".manifest")

    def expected(self) -> _Files:
        if not self.manifest.exists():
            return {}
        return msgspec.msgpack.decode(self.manifest.read_bytes(), type=_Files)


class Environments:
    def __init__(self, host: Host, cache: Cache) -> None:
        self.host = host
        self.cache = cache
        self.folder = cache.folder / "environments"
        self.failures: dict[str, SetupError] = {}

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        steps.require_arch(lock.settings["arch"])
        notes = system.check_host(system.wanted(lock))
        builder = self._builder(lock, say, cancel)
        wheels, backend = self._wheels(builder)
        recipe = steps.RECIPE, lock.settings["python"], platform.machine()
        place = self.folder / digest([recipe, hashes(wheels), hashes(published(lock, "tools"))])[:24]

        waiting = "waiting for another job to make the same environment"
        with file_lock(place.with_suffix(".lock"), cancel, lambda: say(waiting)):
            if not (place / "used").exists():
                with self._free_copy(place) as copy:
                    self._restore(copy, builder)
            (place / "used").touch()
        notes += builder.notes + rebuilt_notes(lock, backend)
        return Prepared(with_backend(lock, backend), str(place), tuple(notes))

    def build_wheels(self, lock: Lock, on_wheel: OnWheel, say: Say, cancel: threading.Event) -> None:
        steps.require_arch(lock.settings["arch"])
        builder = self._builder(lock, say, cancel)
        builder.on_wheel = on_wheel
        self._wheels(builder)
        for note in builder.notes:
            say(note)

    @contextlib.contextmanager
    def use(self, prepared: Prepared, cancel: threading.Event) -> Iterator[EnvironmentCopy]:
        """Yields a copy that is exactly as it was installed, and that nobody else uses."""
        builder = self._builder(prepared.lock, lambda _: None, cancel)
        with self._free_copy(Path(prepared.place)) as copy:
            self._restore(copy, builder)
            yield copy
            # Most of torch's files are headers. They are checked only before the next use.
            if _edited_in_place(copy.expected(), _list_files(copy.root, without=b"include")):
                self._restore(copy, builder)

    def prune(self, older_than_seconds: float, say: Say) -> None:
        for place in sorted(self.folder.glob("*/")):
            with contextlib.ExitStack() as stack:
                locks = [place.with_suffix(".lock"), *place.glob("*.lock")]
                if any(stack.enter_context(try_lock(path)) is None for path in locks):
                    continue
                stamp = place / "used"
                if time.time() - (stamp if stamp.exists() else place).stat().st_mtime >= older_than_seconds:
                    stamp.unlink(missing_ok=True)
                    remove_tree(place)
                    say(f"removed environment {place.name}")

    def _builder(self, lock: Lock, say: Say, cancel: threading.Event) -> WheelBuilder:
        return WheelBuilder(lock, self.cache, " ".join(platform.libc_ver()), say, cancel, self.failures)

    def _wheels(self, builder: WheelBuilder) -> tuple[list[Wheel], Wheel | None]:
        """Returns all wheels to install, and the built backend among them."""
        wheels = published(builder.lock, "dependencies", "torch", "suite")
        backend = builder.backend(functools.partial(self._run_build, builder, wheels))
        wheels = [*wheels, backend] if backend else wheels
        return wheels + builder.suite(functools.partial(self._run_build, builder, wheels)), backend

    @contextlib.contextmanager
    def _free_copy(self, place: Path) -> Iterator[EnvironmentCopy]:
        for number in itertools.count():
            with try_lock(place / f"{number}.lock") as descriptor:
                if descriptor is not None:
                    yield EnvironmentCopy(place / str(number), descriptor)
                    return

    def _restore(self, copy: EnvironmentCopy, builder: WheelBuilder) -> None:
        """Installs the copy, unless it already matches its manifest."""
        expected, found = copy.expected(), _list_files(copy.root)
        if expected and found == expected and (copy.root / "env/bin/python").exists():
            return
        wheels, tools = self._wheels(builder)[0], published(builder.lock, "tools")
        builder.say(f"installing {len(wheels)} packages")
        remove_tree(copy.root)
        if _edited_in_place(expected, found):
            self.cache.uv("cache", "clean", *(wheel.name for wheel in wheels + tools))
        self._install(copy.root, builder, wheels, tools, [copy.descriptor])
        self._take_bytecode(copy.root, builder.lock.settings["python"])
        write_atomically(copy.manifest, msgspec.msgpack.encode(_list_files(copy.root)))

    def _take_bytecode(self, root: Path, python: str) -> None:
        """Links the bytecode that other copies have written for the same installed packages.

        Compiling torch takes several times as long as importing it. Python checks each bytecode file against
        its source's time and size, which are equal in all copies, since the sources are hard links.
        """
        inside = Path("env", "lib", f"python{python}", "site-packages")
        wanted = {file.parent for file in (root / inside).glob("*/__init__.py")}
        for manifest in sorted(self.folder.glob("*/*.manifest"), key=_time_of, reverse=True):
            for package in list(wanted):
                other = manifest.with_suffix("") / inside / package.name
                # The other copy may be removed or installed again at this moment.
                with contextlib.suppress(OSError):
                    is_same = (other / "__init__.py").samefile(package / "__init__.py")
                    if is_same and (other / "__pycache__").is_dir():
                        wanted.remove(package)
                        _link_bytecode(other, package, python)

    def _install(
        self,
        root: Path,
        builder: WheelBuilder,
        wheels: Sequence[Wheel],
        tools: Sequence[Wheel] = (),
        locks: Sequence[int] = (),
    ) -> None:
        python = builder.lock.settings["python"]
        interpreter = find_python(python)
        files = builder.files([*wheels, *tools])
        create = steps.create(python, interpreter, files[len(wheels) :])
        for step in (create, steps.install(files[: len(wheels)])):
            self._step(step, root, builder, locks).require("making the environment")

    def _run_build(
        self, builder: WheelBuilder, wheels: Sequence[Wheel], step: steps.Step
    ) -> steps.StepResult:
        """Runs a step of a build in a temporary environment that has `wheels`."""
        with contextlib.nullcontext(step.root) if step.root else self.cache.files.scratch() as root:
            self._install(root, builder, wheels)
            return self._step(step, root, builder)

    def _step(
        self, step: steps.Step, root: Path, builder: WheelBuilder, locks: Sequence[int] = ()
    ) -> steps.StepResult:
        with self.cache.files.scratch() as home:
            env = {
                **variables.of_this_machine(),
                **variables.for_build(self.host, variables.ca_bundle(self.host)),
                "HOME": str(home),
                "NIGHTRIG_ROOT": str(root),
                "UV_CACHE_DIR": str(self.cache.folder / "uv"),
                "UV_LINK_MODE": "hardlink",
            }
            command = step.command(builder.lock.device.activate)
            return run_process(command, env, builder.cancel, locks=locks).masked(self.host)


def run_process(
    command: Sequence[str],
    env: Mapping[str, str],
    cancel: threading.Event,
    *,
    locks: Sequence[int] = (),
    terminal: bool = False,
) -> steps.StepResult:
    """Runs a command that inherits the descriptors in `locks`, and kills its process group afterwards.

    Unless it gets the `terminal`, its input is a pipe from us, and a new session keeps Ctrl-C from it.
    """
    with tempfile.TemporaryFile() as log:
        output = None if terminal else log
        process = subprocess.Popen(
            command,
            env=env,
            cwd="/",
            stdin=None if terminal else subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=locks,
            start_new_session=not terminal,
        )
        # With WNOWAIT, no other process can take this id before we have killed the group.
        ended = in_background(lambda: os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT))
        with process:
            try:
                wait_for(ended, cancel)
            except Cancelled:
                os.kill(process.pid, signal.SIGTERM)
                wait([ended], _KILL_AFTER)
                raise
            finally:
                with contextlib.suppress(ProcessLookupError):
                    (os.kill if terminal else os.killpg)(process.pid, signal.SIGKILL)
        log.seek(max(0, log.seek(0, os.SEEK_END) - steps.LOG_LIMIT))
        return steps.StepResult(process.returncode, log.read().decode(errors="replace"))


def _time_of(file: Path) -> float:
    """Returns when the file was last changed, or 0 if it is gone."""
    try:
        return file.stat().st_mtime
    except OSError:
        return 0


def _link_bytecode(source: Path, target: Path, python: str) -> None:
    """Links the interpreter's own bytecode files. Those that pytest rewrites hold their folder's path."""
    ending = f".cpython-{python.replace('.', '')}.pyc"
    for folder, _, names in os.walk(source):
        cache = target / os.path.relpath(folder, source)
        if cache.name == "__pycache__" and cache.parent.is_dir():
            cache.mkdir(exist_ok=True)
            for name in names:
                if name.endswith(ending):
                    os.link(os.path.join(folder, name), cache / name)


def _list_files(root: Path, without: bytes = b"") -> _Files:
    """Lists the files below `root`, except bytecode and those in folders named `without`."""
    manifest: _Files = {}
    folders = [os.fsencode(root)] if root.is_dir() else []
    while folders:
        folder = folders.pop()
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            manifest[folder] = 0, 0, 0  # A suite changed its mode, so the copy is made again.
            continue
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    facts = entry.stat(follow_symlinks=False)
                    manifest[entry.path] = facts.st_ino, facts.st_size, facts.st_mtime_ns
                elif entry.name not in (b"__pycache__", without):
                    folders.append(entry.path)
    return manifest


def _edited_in_place(expected: _Files, found: _Files) -> bool:
    """Says whether a file changed but kept its inode. That is also uv's cached file, which is then wrong."""
    changed = expected.items() - found.items()
    return any(name in found and found[name][0] == inode for name, (inode, _, _) in changed)


def find_python(version: str) -> str:
    """Returns the orchestrator's own interpreter if it fits, or else one from PATH, uv or pyenv."""
    import uv

    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob("versions/*/bin")
    path = [Path(sys.base_prefix, "bin"), os.environ.get("PATH", ""), *sorted(pyenv, reverse=True)]
    options = ["--system", "--no-config", "--no-project", "--no-python-downloads"]
    answer = subprocess.run(
        [uv.find_uv_bin(), "python", "find", *options, f"cpython@{version}"],
        env={**os.environ, "PATH": os.pathsep.join(map(str, path)), "UV_PYTHON_PREFERENCE": "system"},
        capture_output=True,
        check=False,
    )
    if answer.returncode:
        raise InfrastructureError(
            f"the job needs Python {version}, and this host has none: run `uv python install {version}`, "
            "change the job's python axis, or use --runtime docker"
        )
    return os.fsdecode(answer.stdout.strip())
