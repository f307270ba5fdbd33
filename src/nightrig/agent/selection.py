"""Decides which of the collected tests this attempt is responsible for."""

from __future__ import annotations

import hashlib
import heapq
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nightrig.agent.matching import Disabled, Patterns
from nightrig.agent.order import Selection, Skips

_SHORTEST = 0.001
"""The least weight of a test, so that tests that took no time are still spread over the shards."""


class Share(NamedTuple):
    tests: list[str]
    total: int
    digest: str
    skipped: dict[str, str]
    """Those of `tests` that must not run, with the reason."""
    others: dict[str, int]
    """The tests that the last split gave to other shards and that may run, each with its shard's index."""


def choose(collected: Sequence[str], selection: Selection, parameters: Mapping[str, str]) -> Share:
    tests = list(collected if selection["only"] is None else dict.fromkeys(selection["only"]))
    skipped = _skipped(tests, selection["skips"])
    if selection["skips"]["inverted"]:
        tests, skipped = list(skipped), {}
    identities = sorted(test + parameters.get(test, "") for test in tests)
    total, digest = len(tests), hashlib.sha256("\0".join(identities).encode()).hexdigest()
    homes: dict[str, int] = {}
    for shard in selection["shards"]:
        homes = split(tests, selection["durations"], shard["count"])
        tests = [test for test in tests if homes[test] == shard["index"]]
    own = dict.fromkeys([*(test for test in selection["taken"] if test in homes), *tests])
    others = {test: index for test, index in homes.items() if test not in own and test not in skipped}
    return Share(list(own), total, digest, {test: skipped[test] for test in own if test in skipped}, others)


def split(tests: Sequence[str], durations: Mapping[str, float], count: int) -> dict[str, int]:
    """Returns each test's shard, in the given order. Each test, longest first, joins the lightest shard."""
    known = sorted(durations[test] for test in tests if test in durations)
    median = known[len(known) // 2] if known else 1
    weights = {test: max(durations.get(test, median), _SHORTEST) for test in tests}
    loads = [(0.0, index) for index in range(1, count + 1)]
    homes = dict.fromkeys(tests, 0)
    for test in sorted(tests, key=lambda test: (-weights[test], test)):
        load, index = loads[0]
        heapq.heapreplace(loads, (load + weights[test], index))
        homes[test] = index
    return homes


def _skipped(tests: Sequence[str], skips: Skips) -> dict[str, str]:
    patterns, disabled = Patterns(skips["patterns"]), Disabled(skips["disabled"])
    reasons = {}
    for test in tests:
        if (key := patterns.match(test)) is not None:
            reasons[test] = skips["patterns"][key] or "skipped by the baseline"
        elif (key := disabled.match(test)) is not None:
            reasons[test] = skips["disabled"][key] or "listed as disabled"
    return reasons
