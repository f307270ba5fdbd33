"""Waiting for the other end of the channel."""

from __future__ import annotations

import select
from os import sched_yield  # tests may patch the modules' own
from time import perf_counter

_EAGER_SECONDS = 0.001


def ready(poll: select.poll, seconds: float | None) -> list[tuple[int, int]]:
    """Stays awake for a moment first: waking a sleeping core twice a test costs more than a trivial test."""
    until = perf_counter() + _EAGER_SECONDS
    while seconds != 0 and perf_counter() < until:
        if found := poll.poll(0):
            return found
        sched_yield()
    return poll.poll(None if seconds is None else seconds * 1000)
