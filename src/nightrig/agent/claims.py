"""Lets the shards of one host take tests from each other, so that no chip is idle while tests wait.

The shards share a folder. Before a shard runs a test, it claims the test by making a link there. Making a
link succeeds only once, so no lock is needed. The folder is no evidence: the judge reads only events.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable

CLAIMS_VARIABLE = "NIGHTRIG_CLAIMS"


class Claims:
    """One shard's access to the folder. A later attempt of the same shard keeps its claims."""

    def __init__(self, folder: str, shard: int, digest: str) -> None:
        """`digest` is the hash of all collected tests. Shards that disagree on it share nothing."""
        self._folder, self._shard, self._digest = folder, str(shard), digest
        self.claim(self._marker(shard))

    def has_started(self, shard: int) -> bool:
        """Returns whether that shard has collected its tests.

        One that still waits for a chip keeps its tests. Otherwise a single shard might have to run the whole
        suite within a `timeout.job` that was chosen for a part of it.
        """
        return os.path.lexists(self._path(self._marker(shard)))

    def is_taken(self, test: str) -> bool:
        """Returns whether another shard has claimed the test."""
        try:
            return os.readlink(self._path(test)) != self._shard
        except FileNotFoundError:
            return False

    def taken_among(self, tests: Iterable[str]) -> list[str]:
        return [test for test in tests if self.is_taken(test)]

    def claim(self, test: str) -> bool:
        """Claims the test. Returns False if another shard was first."""
        with contextlib.suppress(FileExistsError):
            os.symlink(self._shard, self._path(test))
            return True
        return not self.is_taken(test)

    def _marker(self, shard: int) -> str:
        return f"\0{shard} {self._digest}"

    def _path(self, name: str) -> str:
        return os.path.join(
            self._folder, hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:32]
        )
