"""The order of tests under `--budget`, its forecast, and the expression of `-k`."""

import itertools
import math
import random

import msgspec
import pytest
from _pytest.mark.expression import Expression

from nightrig.agent.keywords import keyword_matcher
from nightrig.agent.ordering import likely_failures_first
from nightrig.judge.forecast import forecast_from
from nightrig.values.history import Record


def order(seconds, chances=None, left=math.inf, new=(), expected=()):
    known = {"seconds": seconds, "chances": dict.fromkeys(seconds, 0.001) | (chances or {})}
    return likely_failures_first([*seconds, *new], known, left, expected.__contains__)


def setups(tests, fixture):
    return [name for name, _ in itertools.groupby(tests, fixture)]


def test_new_and_fragile_tests_come_first_and_known_failures_do_not():
    seconds = {f"test_a.py::test_{number}": 1.0 for number in range(100)}
    fragile, known = "test_a.py::test_70", "test_a.py::test_5"
    tests = order(seconds, {fragile: 0.3, known: 0.8}, new=["test_b.py::test_new"], expected=[known])
    assert set(tests[:3]) > {fragile, "test_b.py::test_new"}
    assert tests[-1] == known


def test_without_history_the_order_stays():
    assert order({}, new=["b", "a", "c"]) == ["b", "a", "c"]


def test_a_test_that_cannot_fit_does_not_take_the_time_of_others():
    assert order({"long": 100.0, "a": 4.0, "b": 4.0}, {"long": 0.8}, left=10) == ["a", "b", "long"]


@pytest.mark.parametrize("seed", range(20))
def test_every_test_stays_and_no_fixture_is_set_up_more_than_four_times(seed):
    draw = random.Random(seed)
    plain = [f"{d}/test_{f}.py::{c}::test_{n}[{p}]" for d, f, c, n, p in itertools.product(*["abc"] * 5)]
    # pytest groups tests by the parameter of a session's fixture, and of a module's.
    by_session = sorted(plain, key=lambda test: test[-2])
    by_module = sorted(plain, key=lambda test: (test.partition("::")[0], test[-2]))
    scopes = [lambda test, end=end: test[:end] for end in (1, 11, 14)]
    for suite, fixtures in (
        (plain, scopes),
        (by_session, [lambda test: test[-2]]),
        (by_module, [lambda test: (test[:11], test[-2])]),
    ):
        seconds = {test: draw.expovariate(1) for test in suite}
        tests = order(seconds, {test: draw.random() ** 8 for test in suite}, left=draw.uniform(1, 400))
        assert sorted(tests) == sorted(suite)
        for fixture in fixtures:
            made = setups(tests, fixture)
            assert max(map(made.count, made)) <= 4


def test_a_file_with_a_costly_fixture_is_visited_once():
    seconds = {f"test_{file}.py::test_{number}": 1.0 for file in "ab" for number in range(50)}
    seconds["test_b.py::test_0"] = 60
    tests = order(seconds, {"test_b.py::test_7": 0.5, "test_a.py::test_7": 0.5})
    assert setups(tests, lambda test: test[:9]).count("test_b.py") == 1


def test_the_forecast_counts_recent_breaks_and_not_long_failures_or_retries():
    failing = {"a::old": {1}, "b::recent": {8}, "c::long": {1, 2, 3, 4}, "d::still": {9}, "e::retried": set()}
    records = []
    for night in range(10):
        tests = {"passed": {"b::neighbour": 1}, "failed": {}, "flaky": {}, "skipped": {"f::skipped": 0}}
        for test, nights in failing.items():
            tests["failed" if night in nights else "flaky" if test == "e::retried" else "passed"][test] = 2
        records.append(
            Record(run=str(night), job="j", verdict="pass", complete=True, executed=6, tests=tests)
        )
    found = msgspec.to_builtins(forecast_from(records))
    chances = found["chances"]
    assert chances["d::still"] > chances["b::recent"] > chances["a::old"] == chances["c::long"]
    assert chances["c::long"] > chances["b::neighbour"] > chances["e::retried"] > chances["f::skipped"]
    assert found["seconds"]["a::old"] == 2


def test_keywords_mean_what_they_mean_to_pytest():
    draw, accepted = random.Random(0), 0
    for _ in range(3000):
        text = " ".join(draw.choices(["a", "B", "c[1]", "and", "or", "not", "(", " )"], k=draw.randint(1, 6)))
        text = text.replace("a (", "a not (").replace("B (", "B not (").replace("] (", "] not (")
        try:
            theirs = Expression.compile(text)
        except Exception:
            with pytest.raises(ValueError):
                keyword_matcher(text)
            continue
        accepted += 1
        for name in ("a", "b", "Ab", "c[1]", "x"):
            assert keyword_matcher(text)(name) == theirs.evaluate(
                lambda w, name=name: w.lower() in name.lower()
            )
    assert accepted > 100
    with pytest.raises(ValueError, match="nested"):
        keyword_matcher("(" * 500)
