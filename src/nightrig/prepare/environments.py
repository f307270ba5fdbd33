"""Cached environments on this host.

An environment is a folder of identical copies, whose files are hard links into uv's cache. An attempt has
one copy to itself. A copy that a suite changed no longer matches its manifest, and is made again.
"""

import contextlib
import itertools
import os
import platform
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from nightrig.cache import Cache
from nightrig.concurrency import file_lock, try_lock
from nightrig.errors import InfrastructureError, SetupError
from nightrig.paths import remove_tree
from nightrig.prepare import process, steps, system, variables
from nightrig.prepare.wheels import Supply, Workshop, hashes, published, rebuilt_notes, with_backend
from nightrig.values.attempt import Prepared
from nightrig.values.base import Say, digest, write_atomically
from nightrig.values.host import Host
from nightrig.values.lock import Lock, Wheel

Manifest = dict[bytes, tuple[int, int, int]]
"""Each file's inode, size and time of last change."""


class Copy(NamedTuple):
    root: Path
    descriptor: int
    """Of its lock."""

    @property
    def record(self) -> Path:
        return self.root.with_suffix(".manifest")

    def expected(self) -> Manifest:
        return msgspec.msgpack.decode(self.record.read_bytes(), type=Manifest) if self.record.exists() else {}


class Environments:
    def __init__(self, host: Host, cache: Cache) -> None:
        self.host = host
        self.cache = cache
        self.folder = cache.folder / "environments"
        self.failures: dict[str, SetupError] = {}

    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        steps.require_arch(lock.settings["arch"])
        notes = system.check_host(system.wanted(lock))
        supply = self._supply(lock, say, cancel)
        wheels, backend = self._wheels(supply)
        recipe = steps.RECIPE, lock.settings["python"], platform.machine()
        place = self.folder / digest([recipe, hashes(wheels), hashes(published(lock, "tools"))])[:24]

        waiting = "waiting for another job to make the same environment"
        with file_lock(self._gate(place), cancel, lambda: say(waiting)):
            if not (place / "used").exists():
                with self._claim(place) as copy:
                    self._restore(copy, supply)
            (place / "used").touch()
        return Prepared(with_backend(lock, backend), str(place), (*notes, *rebuilt_notes(lock, backend)))

    @contextlib.contextmanager
    def use(self, prepared: Prepared, cancel: threading.Event) -> Iterator[Copy]:
        """A copy that is as it was installed, and that nobody else uses."""
        supply = self._supply(prepared.lock, lambda _: None, cancel)
        with self._claim(Path(prepared.place)) as copy:
            self._restore(copy, supply)
            yield copy
            # Most of torch's files are headers. They can wait for the check before the next use.
            if _edited(copy.expected(), _manifest(copy.root, but=b"include")):
                self._restore(copy, supply)

    def prune(self, older_than_seconds: float, say: Say) -> None:
        for place in sorted(self.folder.glob("*/")):
            with contextlib.ExitStack() as stack:
                locks = [self._gate(place), *place.glob("*.lock")]
                if any(stack.enter_context(try_lock(path)) is None for path in locks):
                    continue
                stamp = place / "used"
                if time.time() - (stamp if stamp.exists() else place).stat().st_mtime >= older_than_seconds:
                    stamp.unlink(missing_ok=True)
                    remove_tree(place)
                    say(f"removed environment {place.name}")

    def _gate(self, place: Path) -> Path:
        return place.with_suffix(".lock")

    def _supply(self, lock: Lock, say: Say, cancel: threading.Event) -> Supply:
        return Supply(lock, self.cache, " ".join(platform.libc_ver()), say, cancel, self.failures)

    def _wheels(self, supply: Supply) -> tuple[list[Wheel], Wheel | None]:
        """All that is to be installed, and the built backend among them."""
        wheels = published(supply.lock, "dependencies", "torch", "suite")
        backend = supply.backend(self._workshop(supply, wheels))
        wheels = [*wheels, backend] if backend else wheels
        return wheels + supply.suite(self._workshop(supply, wheels)), backend

    @contextlib.contextmanager
    def _claim(self, place: Path) -> Iterator[Copy]:
        for number in itertools.count():
            with try_lock(place / f"{number}.lock") as descriptor:
                if descriptor is not None:
                    yield Copy(place / str(number), descriptor)
                    return

    def _restore(self, copy: Copy, supply: Supply) -> None:
        expected, found = copy.expected(), _manifest(copy.root)
        if expected and found == expected and (copy.root / "env/bin/python").exists():
            return
        wheels, tools = self._wheels(supply)[0], published(supply.lock, "tools")
        supply.say(f"installing {len(wheels)} packages")
        remove_tree(copy.root)
        if _edited(expected, found):
            self.cache.uv("cache", "clean", *(wheel.name for wheel in wheels + tools))
        self._install(copy.root, supply, wheels, tools, [copy.descriptor])
        write_atomically(copy.record, msgspec.msgpack.encode(_manifest(copy.root)))

    def _install(
        self,
        root: Path,
        supply: Supply,
        wheels: Sequence[Wheel],
        tools: Sequence[Wheel] = (),
        holding: Sequence[int] = (),
    ) -> None:
        python = supply.lock.settings["python"]
        interpreter = _interpreter(python)
        files = supply.files([*wheels, *tools])
        create = steps.create(python, interpreter, files[len(wheels) :])
        for step in (create, steps.install(files[: len(wheels)])):
            self._step(step, root, supply, holding).require("making the environment")

    def _workshop(self, supply: Supply, wheels: Sequence[Wheel]) -> Workshop:
        def run(step: steps.Step) -> steps.StepResult:
            with self.cache.files.scratch() as root:
                self._install(root, supply, wheels)
                return self._step(step, root, supply)

        return run

    def _step(
        self, step: steps.Step, root: Path, supply: Supply, holding: Sequence[int] = ()
    ) -> steps.StepResult:
        with self.cache.files.scratch() as home:
            settings = {
                **variables.of_this_machine(),
                **variables.for_build(self.host, variables.ca_bundle(self.host)),
                "HOME": str(home),
                "NIGHTRIG_ROOT": str(root),
                "UV_CACHE_DIR": str(self.cache.folder / "uv"),
                "UV_LINK_MODE": "hardlink",
            }
            command = step.command(supply.lock.device.activate)
            outcome = process.run(command, settings, supply.cancel, holding=holding)
        return steps.StepResult(outcome.status, variables.masked(outcome.log, self.host))


def _manifest(root: Path, but: bytes = b"") -> Manifest:
    """Without the folders named `but`, or the bytecode, which a copy is meant to gather."""
    manifest: Manifest = {}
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
                elif entry.name not in (b"__pycache__", but):
                    folders.append(entry.path)
    return manifest


def _edited(expected: Manifest, found: Manifest) -> bool:
    """A file that was changed in place is the same file in uv's cache, which must then unpack it again."""
    return any(
        found[name][0] == facts[0] for name, facts in expected.items() - found.items() if name in found
    )


def _interpreter(version: str) -> str:
    """The orchestrator's own if it fits, then whatever uv finds, then one of pyenv's."""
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
