"""Orders tests so that a failure is found early, without setting up their shared fixtures again and again.

Tests are ranked by their chance of failing for each second that they take. The ranking only decides in which
of a few passes over the suite a test runs. Within a pass, the tests of a folder, a file, a class and a
function stay together. So a fixture is set up at most once in each pass.
"""

from __future__ import annotations

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from nightrig.agent.order import Forecast

_Path = tuple[str, ...]

_PASSES = (0.02, 0.15, 1.0)
"""Each pass ends at this share of the time. The tests that are not expected to fit form a last pass."""
_NEW_TEST_CHANCE = 0.2
_EXPECTED_FAILURE_WEIGHT = 0.001
"""A test that is expected to fail can only fail in another way, which is rare."""
_LEAST_SECONDS = 0.005
_COSTLY_SETUP_SECONDS = 1.0
_COSTLY_SETUP_SHARE = 0.2


def likely_failures_first(
    tests: Sequence[str], forecast: Forecast, seconds_left: float, is_expected: Callable[[str], bool]
) -> list[str]:
    """Returns the tests in a new order. Without history, it keeps the suite's order."""
    if not tests or not forecast["seconds"]:
        return list(tests)
    typical = statistics.median(forecast["seconds"].values())
    costs = {test: max(forecast["seconds"].get(test, typical), _LEAST_SECONDS) for test in tests}
    chances = {
        test: forecast["chances"].get(test, _NEW_TEST_CHANCE)
        * (_EXPECTED_FAILURE_WEIGHT if is_expected(test) else 1)
        for test in tests
    }
    chances = _discounting_siblings(chances, costs)

    def worth(group: Sequence[str]) -> float:
        return sum(map(chances.__getitem__, group)) / sum(map(costs.__getitem__, group))

    groups = sorted(_inseparable_groups(tests, costs, seconds_left), key=worth, reverse=True)
    pass_of = _assign_passes(groups, costs, min(seconds_left, sum(costs.values())))
    passes = [[test for test in tests if pass_of[test] == number] for number in range(len(_PASSES) + 1)]
    paths = {test: _path(test) for test in tests}
    interleaved = _interleaved(paths.values())

    def best_first(own: list[str], parent: _Path) -> list[str]:
        members: dict[_Path, list[str]] = {}
        for test in own:
            members.setdefault(paths[test][: len(parent) + 1], []).append(test)
        if parent in interleaved or parent in members:
            return own
        ordered = sorted(members, key=lambda member: worth(members[member]), reverse=True)
        return [test for member in ordered for test in best_first(members[member], member)]

    return [test for each in passes for test in best_first(each, ())]


def _file(test: str) -> str:
    return test.partition("::")[0]


def _function(test: str) -> str:
    return test.partition("[")[0]


def _class(test: str) -> str:
    return _function(test).rpartition("::")[0] or test


def _discounting_siblings(chances: dict[str, float], costs: dict[str, float]) -> dict[str, float]:
    """Divides the chance of a function's n-th best case by n, since one fault often fails all its cases."""
    seen: Counter[str] = Counter()
    discounted = {}
    for test in sorted(chances, key=lambda test: chances[test] / costs[test], reverse=True):
        seen[_function(test)] += 1
        discounted[test] = chances[test] / seen[_function(test)]
    return discounted


def _inseparable_groups(
    tests: Iterable[str], costs: dict[str, float], seconds_left: float, level: int = 0
) -> Iterator[list[str]]:
    """Yields each test alone, except that a file or class with a costly set-up stays whole if it fits.

    History shows such a set-up as a first test that takes much longer than the others.
    """
    for _, members in itertools.groupby(tests, (_file, _class)[level]):
        group = list(members)
        seconds = [costs[test] for test in group]
        setup = seconds[0] - statistics.median_low(seconds)
        if (
            setup > max(_COSTLY_SETUP_SECONDS, _COSTLY_SETUP_SHARE * sum(seconds))
            and sum(seconds) < seconds_left
        ):
            yield group
        elif level == 0:
            yield from _inseparable_groups(group, costs, seconds_left, 1)
        else:
            yield from ([test] for test in group)


def _assign_passes(groups: Iterable[list[str]], costs: dict[str, float], seconds: float) -> dict[str, int]:
    """Returns the number of each test's pass. A group that does not fit leaves its time to smaller ones."""
    pass_of: dict[str, int] = {}
    used = 0.0
    for group in groups:
        cost = sum(map(costs.__getitem__, group))
        number = len(_PASSES)
        if used + cost <= seconds + _LEAST_SECONDS / 2:
            number = next(number for number, share in enumerate(_PASSES) if used <= share * seconds)
            used += cost
        pass_of.update(dict.fromkeys(group, number))
    return pass_of


def _path(test: str) -> _Path:
    """Returns the test's folders, file, classes and function."""
    file, *names = _function(test).split("::")
    return (*file.split("/"), *names)


def _interleaved(paths: Iterable[_Path]) -> set[_Path]:
    """Returns the folders, files and classes in which the suite returns to a member that it had left.

    pytest orders tests so to keep each parameter of a shared fixture set up, and that order must stay.
    """
    seen: set[_Path] = set()
    found: set[_Path] = set()
    previous: _Path = ()
    for path in paths:
        for depth in range(1, len(path) + 1):
            if path[:depth] != previous[:depth]:
                if path[:depth] in seen:
                    found.add(path[: depth - 1])
                seen.add(path[:depth])
        previous = path
    return found
