"""Gives each job its own chips, among all the threads, processes and users of a host.

Leases and waiting requests are locks on files, so the kernel releases them when their process dies.
"""

import contextlib
import fcntl
import json
import os
import secrets
import stat
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from nightrig.concurrency import POLL, try_flock
from nightrig.devices.discovery import allowed_chips, chip_ids, chip_states, describe_problems, has_chips
from nightrig.devices.readings import Chip, HostReader
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.values.base import Say
from nightrig.values.device import Access

_RECHECK = 2.0
"""Seconds between two checks of the chips that other programs use."""

_released = threading.Condition()
"""Wakes this process's waiting threads at once. Other processes notice a release by polling."""


def leases_folder() -> Path:
    # TMPDIR is not used, because it differs between the users and CI runners of one host.
    return Path(os.environ.get("NIGHTRIG_LEASES") or "/tmp/nightrig-leases").absolute()


def _open(path: Path) -> int:
    """Opens a file for locking, and creates it if it is missing. Any other user can then do the same."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        return os.open(path, flags)
    except FileNotFoundError:
        pass
    # Under a strict umask the file must get its mode before it gets its name.
    draft = path.with_name(f".{secrets.token_hex(8)}")
    draft.touch(exist_ok=False)
    try:
        draft.chmod(0o644)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)
    finally:
        draft.unlink()
    return os.open(path, flags)


def _lock(path: Path) -> int | None:
    """Returns the descriptor of an exclusive lock on the file, or None if someone else holds it."""
    with contextlib.ExitStack() as on_failure:
        descriptor = _open(path)
        on_failure.callback(os.close, descriptor)
        if not try_flock(descriptor):
            return None
        on_failure.pop_all()
    return descriptor


def _unlock(descriptor: int) -> None:
    # Closing alone would leave the lock with a child process that is between fork and exec.
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _is_unlocked(path: Path) -> bool:
    descriptor = _lock(path)
    if descriptor is not None:
        _unlock(descriptor)
    return descriptor is not None


class _ChipPool:
    """The lock files of one kind of chip."""

    def __init__(self, name: str) -> None:
        self.folder = leases_folder() / quote(name, safe="")
        self.folder.parent.parent.mkdir(parents=True, exist_ok=True)
        for folder in (self.folder.parent, self.folder):
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(0o777 | stat.S_ISVTX)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[bool]:
        """Keeps all other callers out. Yields False if another one, maybe suspended, does not leave."""
        for _ in range(50):
            if (descriptor := _lock(self.folder / "turn")) is not None:
                try:
                    yield True
                finally:
                    _unlock(descriptor)
                return
            time.sleep(0.002)
        yield False

    def free(self, chips: Sequence[str]) -> list[str]:
        return [chip for chip in chips if _is_unlocked(self.chip_file(chip))]

    def chip_file(self, chip: str) -> Path:
        return self.folder / f"chip-{quote(chip, safe='')}"

    def older_requests(self, than: Path) -> Iterator[tuple[int, list[str]]]:
        """Yields how many chips each earlier request needs and which it could use, oldest first."""
        for path in sorted(self.folder.glob("request-*")):
            if path.name >= than.name:
                return
            if _is_unlocked(path):  # Its process has died.
                with contextlib.suppress(OSError):  # Only its owner can remove it.
                    path.unlink()
            else:
                # A request can leave the queue at any moment.
                with contextlib.suppress(FileNotFoundError, ValueError):
                    count, chips = json.loads(path.read_bytes())
                    yield count, chips


def _in_whole_modules(chips: Sequence[str], size: int) -> list[str]:
    """Returns the chips whose module is complete among `chips`. A module is `size` neighbouring ids."""
    if size == 1:
        return list(chips)
    modules = Counter(int(chip) // size for chip in chips if chip.isdecimal())
    return [chip for chip in chips if chip.isdecimal() and modules[int(chip) // size] == size]


class _LeaseRequest:
    """A place in a pool's queue. It takes all its chips at once, and none that an older one waits for."""

    def __init__(self, pool: _ChipPool, count: int, module_size: int) -> None:
        self._pool = pool
        self._module_size = module_size
        self._count = count
        self._path = pool.folder / f"request-{time.monotonic_ns():020}-{secrets.token_hex(4)}"
        self._descriptor: int | None = None
        self._announced: list[str] | None = None

    def take(self, chips: Sequence[str]) -> dict[str, int]:
        """Locks `count` of these chips, or locks none and stays in the queue for them."""
        chips = _in_whole_modules(chips, self._module_size)
        with self._pool.exclusive() as ours:
            if not ours:
                return {}
            # While too few chips are usable at all, this request reserves none of them.
            self._announce(list(chips) if len(chips) >= self._count else [])
            left = _in_whole_modules(self._unreserved(chips), self._module_size)
            if len(left) < self._count:
                return {}
            tries = {chip: _lock(self._pool.chip_file(chip)) for chip in left[: self._count]}
            locks = {chip: descriptor for chip, descriptor in tries.items() if descriptor is not None}
            if len(locks) == self._count:
                self._announce([])
                return locks
            _release(locks)
            return {}

    def _unreserved(self, chips: Sequence[str]) -> list[str]:
        free = self._pool.free(chips)
        if len(free) < self._count:
            return free
        reserved: set[str] = set()
        for count, wanted in self._pool.older_requests(self._path):
            reserved.update(self._pool.free([chip for chip in wanted if chip not in reserved])[:count])
            if reserved.issuperset(free):
                break
        return [chip for chip in free if chip not in reserved]

    def _announce(self, chips: list[str]) -> None:
        if self._descriptor is None:
            self._descriptor = _lock(self._path)
        if chips != self._announced:
            self._path.write_text(json.dumps([self._count, chips]))
            self._announced = chips

    def leave(self) -> None:
        if self._descriptor is not None:
            self._path.unlink(missing_ok=True)
            _unlock(self._descriptor)


class Leases:
    """Leases the chips of one device."""

    def __init__(self, name: str, access: Access, device_ids: Sequence[str] | None = None) -> None:
        self._name = name
        self._access = access
        self._device_ids = device_ids

    def usable(self) -> tuple[str, ...]:
        """Returns the healthy chips that no other program uses, including those that our jobs hold."""
        if not has_chips(self._access):
            return ()
        with _lease_errors():
            chips = self._chips()
            unusable = self._unusable(self._pool(), chips)
        return tuple(chip for chip in chips if chip not in unusable)

    def free(self) -> list[str]:
        """Returns the usable chips that no job holds right now."""
        usable = self.usable()
        with _lease_errors():
            pool = self._pool()
            with pool.exclusive():
                return pool.free(usable)

    @contextlib.contextmanager
    def hold(self, count: int, cancel: threading.Event, say: Say) -> Iterator[tuple[str, ...]]:
        """Waits for `count` chips, first come first served, and yields their ids. The CPU gives none."""
        if not count or not has_chips(self._access):
            yield ()
            return
        with _lease_errors():
            pool = self._pool()
            request = _LeaseRequest(pool, count, self._module_size(count))
            try:
                locks = self._wait(pool, request, count, cancel, say)
            finally:
                request.leave()
        try:
            yield tuple(locks)
        finally:
            _release(locks)

    def _pool(self) -> _ChipPool:
        # The pool is named after the hardware, so that a profile and one that extends it share it.
        return _ChipPool(self._access.node or self._access.visible or self._name)

    def _chips(self) -> tuple[str, ...]:
        return allowed_chips(self._name, self._access, chip_ids(self._access, HostReader()), self._device_ids)

    def _module_size(self, count: int) -> int:
        """Returns the size of the modules that a lease of `count` chips must take whole, or 1."""
        size = self._access.module_size
        return 1 if count % size else size

    def _leasable(self, count: int, chips: Sequence[str], without: Collection[str]) -> int:
        """Returns how many of the chips, apart from those in `without`, could be part of such a lease."""
        left = [chip for chip in chips if chip not in without]
        return len(_in_whole_modules(left, self._module_size(count)))

    def _with_problems(self, ids: Sequence[str]) -> dict[str, Chip]:
        return {chip.id: chip for chip in chip_states(self._access, ids, HostReader()) if chip.problem}

    def _unusable(self, pool: _ChipPool, ids: Sequence[str]) -> dict[str, Chip]:
        """Returns the chips to pass over. A chip that is busy with a job's lease is not one of them."""
        unusable = self._with_problems(ids)
        if not unusable:
            return {}
        with pool.exclusive():
            unleased = pool.free(list(unusable))
        return {id: chip for id, chip in unusable.items() if not chip.busy or id in unleased}

    def _wait(
        self, pool: _ChipPool, request: _LeaseRequest, count: int, cancel: threading.Event, say: Say
    ) -> dict[str, int]:
        chips = self._chips()
        unusable: dict[str, Chip] = {}
        checked = None
        enough_at = time.monotonic()
        said = ""
        while not cancel.is_set():
            self._check_possible(count, chips, unusable, time.monotonic() - enough_at)
            if locks := request.take([chip for chip in chips if chip not in unusable]):
                if not (found := self._verify(locks)):
                    return locks
                unusable |= found
                continue
            if checked is None or (unusable and time.monotonic() - checked > _RECHECK):
                unusable = self._unusable(pool, chips if checked is None else list(unusable))
                checked = time.monotonic()
                self._check_possible(count, chips, unusable, 0)
            if self._leasable(count, chips, unusable) >= count:
                enough_at = time.monotonic()
            why = f" ({describe_problems(list(unusable.values()))})" if unusable else ""
            waiting = f"waiting for {self._amount(count)}{why}"
            if waiting != said:
                say(waiting)
                said = waiting
            with _released:
                _released.wait(POLL)
        raise Cancelled

    def _verify(self, locks: dict[str, int]) -> dict[str, Chip]:
        """Checks chips that were just locked. If any is unusable, it releases all and returns those."""
        try:
            unusable = self._with_problems(list(locks))
        except BaseException:
            _release(locks)
            raise
        if unusable:
            _release(locks)
        return unusable

    def _check_possible(
        self, count: int, chips: Sequence[str], unusable: dict[str, Chip], waited: float
    ) -> None:
        """Raises if too few chips are healthy, or if other programs use them for too long."""
        faulty = [chip for chip in unusable.values() if not chip.busy]
        if (healthy := self._leasable(count, chips, [chip.id for chip in faulty])) < count:
            why = f" ({describe_problems(faulty)})" if faulty else ""
            raise InfrastructureError(
                f"the job needs {self._amount(count)}, and {healthy} can be used here{why}:"
                " lower the suite's `devices`, allow more with --device-ids, or run on another host"
            )
        if self._leasable(count, chips, unusable) < count and waited > self._access.busy_timeout:
            raise InfrastructureError(
                f"gave up waiting for {self._amount(count)} after {waited:.0f} s:"
                f" {describe_problems(list(unusable.values()))}. Stop those programs,"
                f" or raise host.busy_timeout in images/{self._name}.yaml"
            )

    def _amount(self, count: int) -> str:
        size = self._module_size(count)
        modules = f" in whole modules of {size}" if size > 1 else ""
        return f"{count} {self._name} {'chip' if count == 1 else 'chips'}{modules}"


def _release(locks: dict[str, int]) -> None:
    for descriptor in locks.values():
        _unlock(descriptor)
    with _released:
        _released.notify_all()


@contextlib.contextmanager
def _lease_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InfrastructureError(
            f"cannot keep chip leases in {leases_folder()}: {error}. Make that folder writable by all users"
            " (mode 1777), or set NIGHTRIG_LEASES to another for everyone on this host"
        ) from None
