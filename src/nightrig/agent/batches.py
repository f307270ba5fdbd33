"""Decides how many of the waiting tests a runner collects, once an earlier runner has ended early.

Collecting a large file takes far longer than importing torch, and a crash loses all of it. So after a crash,
the next runner collects only about as many tests as it is likely to reach. `runners/narrowing.py` does that.

Forking runners from a process that has collected would cost less, but does not work on a real chip:
PyTorch's test files open the device while they are imported, and a forked child cannot use it then.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

_SMALLEST = 1000
_FACTOR = 4
"""A batch is this many times the tests that a runner has reached on average. Most then end in a crash, not
at their last test, so few runners start only because a batch was too small."""


class Batches:
    def __init__(self) -> None:
        self.started = 0
        """How many tries have started in this attempt."""
        self.early_ends = 0
        """How many runners have ended before their last test."""
        self.are_usable = True
        """False once a runner has not found a test of its batch. Later runners then collect whole files."""

    def take(self, waiting: Iterable[str]) -> dict[str, None] | None:
        """Returns the tests for the next runner, or None if it must collect every file with tests left."""
        if not self.are_usable:
            return None
        size = max(_SMALLEST, _FACTOR * self.started // self.early_ends) if self.early_ends else None
        return dict.fromkeys(itertools.islice(waiting, size))
