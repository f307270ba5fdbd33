"""Defines what every runtime offers, and writes the input folder that every attempt gets."""

import compileall
import functools
import shutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal, Protocol, runtime_checkable

from nightrig.cache import Cache
from nightrig.paths import PACKAGE
from nightrig.prepare import variables
from nightrig.prepare.wheel_builds import OnWheel
from nightrig.values.attempt import Attempt, AttemptExit, Order, Prepared
from nightrig.values.base import Say, Value, encode
from nightrig.values.host import Host
from nightrig.values.lock import Lock

_IN_JOB_PACKAGES = ("agent", "parity")


class Diagnosis(Value, frozen=True):
    """One line of `nightrig doctor`. A problem stops jobs; a warning costs evidence, speed or isolation."""

    check: str
    state: Literal["ok", "warning", "problem"]
    detail: str
    fix: str = ""


class Runtime(ABC):
    """Prepares locks and runs attempts. Its methods may be called from several threads at once."""

    name: ClassVar[str]
    contained: ClassVar[bool]
    """Whether jobs run in an image, and see only those files of the host that are mounted."""
    schedules: ClassVar[bool] = False
    """Whether it chooses the machine and the chips itself, so that attempts come without leases."""
    repro_runtime: ClassVar[str] = ""
    """The runtime in which `repro`, `bisect` and `debug` run its jobs again, if that is another one."""
    setup_advice: ClassVar[str] = ""
    """What `doctor` suggests if the runtime cannot be opened."""

    def __init__(self, host: Host, cache: Cache) -> None:
        self.host = host
        self.cache = cache
        self.notes = tuple(
            f"jobs never inherit {name}, whatever nightrig.yaml says" for name in variables.refused(host)
        )
        """What the user should know about running this way."""

    def pin(self, lock: Lock) -> Lock:
        """Returns the lock with its base image's digest, where that can be found without a pull."""
        return lock

    @abstractmethod
    def prepare(self, lock: Lock, say: Say, cancel: threading.Event) -> Prepared:
        """Finds or builds the lock's image or environment.

        Raises InfrastructureError, SetupError or Cancelled, or ConfigError for a faulty template.
        """

    @abstractmethod
    def build_wheels(self, lock: Lock, on_wheel: OnWheel, say: Say, cancel: threading.Event) -> None:
        """Finds or builds the wheels that the lock has only as sources. It raises what `prepare` raises."""

    @abstractmethod
    def run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        inbox: Path,
        outbox: Path,
        say: Say,
        cancel: threading.Event,
    ) -> AttemptExit:
        """Runs the attempt, whose output appears in `outbox`. A cancel ends all of it within 4 seconds."""

    @abstractmethod
    def examine(self, base_images: Sequence[tuple[str, str]]) -> Iterator[Diagnosis]:
        """Checks, for `doctor`, what this runtime needs. `base_images` pairs each device with its image."""

    @abstractmethod
    def sweep(self) -> None:
        """Removes what dead orchestrators left behind."""

    @abstractmethod
    def prune(self, older_than_seconds: float, say: Say) -> None:
        """Removes the images or environments that no job has used for that long."""


@runtime_checkable
class Detached(Protocol):
    """A runtime whose attempts keep running when the orchestrator is killed."""

    def rejoin(self, attempt: Attempt, outbox: Path, say: Say, cancel: threading.Event) -> AttemptExit | None:
        """Continues the `run` call that had this outbox. Returns None if that call had started nothing."""


def fill_inbox(folder: Path, order: Order) -> None:
    """Writes an attempt's input folder: the order, and the packages that run inside the job."""
    _compile_packages()
    library = folder / "lib" / "nightrig"
    library.mkdir(parents=True, exist_ok=True)
    shutil.copy2(PACKAGE / "__init__.py", library)
    for name in _IN_JOB_PACKAGES:
        shutil.copytree(PACKAGE / name, library / name, dirs_exist_ok=True)
    (folder / "order.json").write_bytes(encode(order))


@functools.cache
def _compile_packages() -> None:
    """Writes bytecode once. Copies keep their times, so it serves every job with the same Python version."""
    for name in _IN_JOB_PACKAGES:
        compileall.compile_dir(PACKAGE / name, quiet=2)
