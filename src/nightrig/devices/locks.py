"""The host-wide record of who holds and who awaits each chip.

All of it is `flock` on files, so the kernel withdraws a claim when its process dies, however it dies.
filelock is no use here: it opens files for writing, which another user's files in /tmp refuse.
"""

import contextlib
import fcntl
import json
import os
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote


def leases_folder() -> Path:
    # Not TMPDIR, which differs between the users and CI runners of one host.
    return Path(os.environ.get("NIGHTRIG_LEASES") or "/tmp/nightrig-leases").absolute()


def _open(path: Path) -> int:
    """Open a file for locking, making it first if need be. Any user can then do the same."""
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


class Claim:
    """An exclusive lock on one file."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    @classmethod
    def on(cls, path: Path) -> "Claim | None":
        descriptor = _open(path)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise
        return cls(descriptor)

    def release(self) -> None:
        # Closing alone would leave the lock with a child that is between fork and exec.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)


class Pool:
    """One kind of chip. A request takes all its chips at once, and none that an older one is waiting for."""

    def __init__(self, name: str) -> None:
        self.folder = leases_folder() / quote(name, safe="")
        self.folder.parent.parent.mkdir(parents=True, exist_ok=True)
        for folder in (self.folder.parent, self.folder):
            with contextlib.suppress(FileExistsError):
                folder.mkdir()
                folder.chmod(0o777 | stat.S_ISVTX)

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Excludes all other callers. False if one keeps its turn, as a suspended process might."""
        for _ in range(50):
            if claim := Claim.on(self.folder / "turn"):
                try:
                    yield True
                finally:
                    claim.release()
                return
            time.sleep(0.002)
        yield False

    def free(self, chips: Sequence[str]) -> list[str]:
        free = []
        for chip in chips:
            if claim := self.claim(chip):
                claim.release()
                free.append(chip)
        return free

    def claim(self, chip: str) -> Claim | None:
        return Claim.on(self.folder / f"chip-{quote(chip, safe='')}")

    def older_requests(self, than: Path) -> Iterator[tuple[int, list[str]]]:
        """How many chips each live one needs and which it could use, oldest first."""
        for path in sorted(self.folder.glob("request-*")):
            if path.name >= than.name:
                return
            if abandoned := Claim.on(path):
                abandoned.release()
                with contextlib.suppress(OSError):  # Only its owner can remove it.
                    path.unlink()
            else:
                # A request leaves the line without waiting for a turn.
                with contextlib.suppress(FileNotFoundError, ValueError):
                    count, chips = json.loads(path.read_bytes())
                    yield count, chips


class Request:
    """A place in a pool's line."""

    def __init__(self, pool: Pool, count: int) -> None:
        self._pool = pool
        self._count = count
        self._path = pool.folder / f"request-{time.monotonic_ns():020}-{secrets.token_hex(4)}"
        self._place: Claim | None = None
        self._announced: list[str] | None = None

    def take(self, chips: Sequence[str]) -> dict[str, Claim]:
        """Lock `count` of these chips, or none, and then stay in line for them."""
        with self._pool.turn() as ours:
            if not ours:
                return {}
            # While too few chips can be had at all, it keeps none from the requests behind it.
            self._announce(list(chips) if len(chips) >= self._count else [])
            left = self._not_promised(chips)
            if len(left) < self._count:
                return {}
            claims = {chip: claim for chip in left[: self._count] if (claim := self._pool.claim(chip))}
            if len(claims) == self._count:
                self._announce([])
                return claims
            for claim in claims.values():
                claim.release()
            return {}

    def _not_promised(self, chips: Sequence[str]) -> list[str]:
        free = self._pool.free(chips)
        if len(free) < self._count:
            return free
        promised: set[str] = set()
        for count, wanted in self._pool.older_requests(self._path):
            promised.update(self._pool.free([chip for chip in wanted if chip not in promised])[:count])
            if promised.issuperset(free):
                break
        return [chip for chip in free if chip not in promised]

    def _announce(self, chips: list[str]) -> None:
        self._place = self._place or Claim.on(self._path)
        if chips != self._announced:
            self._path.write_text(json.dumps([self._count, chips]))
            self._announced = chips

    def leave(self) -> None:
        if self._place:
            self._path.unlink(missing_ok=True)
            self._place.release()
