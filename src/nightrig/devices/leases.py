"""Gives each job chips of its own, among all the threads, processes and users of a host."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from nightrig.devices.chip import Chip
from nightrig.devices.discovery import allowed, chip_ids, described, examine, has_chips
from nightrig.devices.locks import Claim, Pool, Request, leases_folder
from nightrig.devices.readings import Reader
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.values.base import Say
from nightrig.values.device import Access

_POLL = 0.05
"""Seconds between looks at what other processes hold. Threads of this one are woken at once."""
_RECHECK = 2.0
"""Seconds between looks at chips that other programs use."""

_released = threading.Condition()


class Leases:
    def __init__(self, name: str, access: Access, device_ids: Sequence[str] | None = None) -> None:
        self._name = name
        self._access = access
        self._device_ids = device_ids

    def usable(self) -> tuple[str, ...]:
        """The healthy chips that no other program uses. One that a nightrig job holds counts."""
        if not has_chips(self._access):
            return ()
        with _lease_errors():
            chips = self._chips()
            troubled = self._troubled(self._pool(), chips)
        return tuple(chip for chip in chips if chip not in troubled)

    def free(self) -> list[str]:
        """The usable chips that no job holds just now."""
        usable = self.usable()
        with _lease_errors():
            pool = self._pool()
            with pool.turn():
                return pool.free(usable)

    @contextlib.contextmanager
    def hold(self, count: int, cancel: threading.Event, say: Say) -> Iterator[tuple[str, ...]]:
        """Wait for `count` chips, first come first served. A device without chips gives none."""
        if not count or not has_chips(self._access):
            yield ()
            return
        with _lease_errors():
            pool = self._pool()
            request = Request(pool, count)
            try:
                claims = self._wait(pool, request, count, cancel, say)
            finally:
                request.leave()
        try:
            yield tuple(claims)
        finally:
            _release(claims)

    def _pool(self) -> Pool:
        # Named after the hardware, so that a profile and one that extends it share their leases.
        return Pool(self._access.node or self._access.visible or self._name)

    def _chips(self) -> tuple[str, ...]:
        return allowed(self._name, self._access, chip_ids(self._access, Reader()), self._device_ids)

    def _troubled(self, pool: Pool, ids: Sequence[str]) -> dict[str, Chip]:
        """A chip that is busy under a lease is not troubled: its turn will come."""
        troubled = {chip.id: chip for chip in examine(self._access, ids, Reader()) if chip.problem}
        if not troubled:
            return {}
        with pool.turn():
            unleased = pool.free(list(troubled))
        return {id: chip for id, chip in troubled.items() if not chip.busy or id in unleased}

    def _wait(
        self, pool: Pool, request: Request, count: int, cancel: threading.Event, say: Say
    ) -> dict[str, Claim]:
        chips = self._chips()
        troubled: dict[str, Chip] = {}
        checked = None
        enough_at = time.monotonic()
        said = ""
        while not cancel.is_set():
            self._refuse_if_hopeless(count, chips, troubled, time.monotonic() - enough_at)
            if claims := request.take([chip for chip in chips if chip not in troubled]):
                if not (found := self._verify(claims)):
                    return claims
                troubled |= found
                continue
            if checked is None or (troubled and time.monotonic() - checked > _RECHECK):
                troubled = self._troubled(pool, chips if checked is None else list(troubled))
                checked = time.monotonic()
                self._refuse_if_hopeless(count, chips, troubled, 0)
            if len(chips) - len(troubled) >= count:
                enough_at = time.monotonic()
            why = f" ({described(list(troubled.values()))})" if troubled else ""
            if said != (waiting := f"waiting for {self._amount(count)}{why}"):
                say(said := waiting)
            with _released:
                _released.wait(_POLL)
        raise Cancelled

    def _verify(self, claims: dict[str, Claim]) -> dict[str, Chip]:
        """Look at chips once they are ours, and give them all back if any is troubled."""
        try:
            troubled = {
                chip.id: chip for chip in examine(self._access, list(claims), Reader()) if chip.problem
            }
        except BaseException:
            _release(claims)
            raise
        if troubled:
            _release(claims)
        return troubled

    def _refuse_if_hopeless(
        self, count: int, chips: Sequence[str], troubled: dict[str, Chip], waited: float
    ) -> None:
        faulty = [chip for chip in troubled.values() if not chip.busy]
        if len(chips) - len(faulty) < count:
            why = f" ({described(faulty)})" if faulty else ""
            raise InfrastructureError(
                f"the job needs {self._amount(count)}, and {len(chips) - len(faulty)} can be used here{why}:"
                " lower the suite's `devices`, allow more with --device-ids, or run on another host"
            )
        if len(chips) - len(troubled) < count and waited > self._access.busy_timeout:
            raise InfrastructureError(
                f"gave up waiting for {self._amount(count)} after {waited:.0f} s:"
                f" {described(list(troubled.values()))}. Stop those programs, or raise host.busy_timeout"
                f" in images/{self._name}.yaml"
            )

    def _amount(self, count: int) -> str:
        return f"{count} {self._name} chip{'s' * (count != 1)}"


def _release(claims: dict[str, Claim]) -> None:
    for claim in claims.values():
        claim.release()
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
