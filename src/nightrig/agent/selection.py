"""Decides which of the collected tests this attempt is responsible for."""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nightrig.agent.matching import Disabled, Patterns
from nightrig.agent.order import Selection, Shard, Skips

_SHORTEST = 0.001
"""The least weight of a test, so that tests that took no time are still spread over the shards."""


class Share(NamedTuple):
    tests: list[str]
    total: int
    digest: str
    skipped: dict[str, str]
    """Those of `tests` that must not run, with the reason."""


def choose(collected: Sequence[str], selection: Selection, parameters: Mapping[str, str]) -> Share:
    tests = list(collected if selection["only"] is None else dict.fromkeys(selection["only"]))
    skipped = _skipped(tests, selection["skips"])
    if selection["skips"]["inverted"]:
        tests, skipped = list(skipped), {}
    identities = sorted(test + parameters.get(test, "") for test in tests)
    total, digest = len(tests), hashlib.sha256("\0".join(identities).encode()).hexdigest()
    for shard in selection["shards"]:
        tests = split(tests, selection["durations"], shard)
    return Share(tests, total, digest, {test: skipped[test] for test in tests if test in skipped})


def split(tests: Sequence[str], durations: Mapping[str, float], shard: Shard) -> list[str]:
    """Returns one shard's tests, in the given order. Each test, longest first, joins the lightest shard."""
    known = sorted(durations[test] for test in tests if test in durations)
    median = known[len(known) // 2] if known else 1
    weights = {test: max(durations.get(test, median), _SHORTEST) for test in tests}
    loads = [(0.0, index) for index in range(1, shard["count"] + 1)]
    ours = set()
    for test in sorted(tests, key=lambda test: (-weights[test], test)):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + weights[test], index))
        if index == shard["index"]:
            ours.add(test)
    return [test for test in tests if test in ours]


def _skipped(tests: Sequence[str], skips: Skips) -> dict[str, str]:
    patterns, disabled = Patterns(skips["patterns"]), Disabled(skips["disabled"])
    reasons = {}
    for test in tests:
        if (key := patterns.match(test)) is not None:
            reasons[test] = skips["patterns"][key] or "skipped by the baseline"
        elif (key := disabled.match(test)) is not None:
            reasons[test] = skips["disabled"][key] or "listed as disabled"
    return reasons
