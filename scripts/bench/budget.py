"""The time to the first real failure in the order of `--budget`, beside the suite's own order.

The suite and its 30 nights are drawn from a seed. The forecast and the ordering are nightrig's own code.
No test runs: a time is the sum of the tests' seconds, and of a file's set-up each time that the order
enters the file.
"""

import math
import random
import statistics
from collections.abc import Iterable

from measure import row

from nightrig.agent.order import Forecast
from nightrig.agent.ordering import likely_failures_first
from nightrig.judge.forecast import forecast_from
from nightrig.values.history import Record
from nightrig.values.result import Outcome

SUITES, NIGHTS, FAULTS = 20, 30, 200
FILES = 60
FRAGILE = "a function that is drawn as the history's faults are"
ANY_FUNCTION = "any function, unforeseeable"
ANY_CASE = "any single test, unforeseeable"


class Suite:
    """About 5,000 tests with skewed durations. A fifth of the files have a costly fixture."""

    def __init__(self, seed: int) -> None:
        self.draw = draw = random.Random(seed)
        self.seconds: dict[str, float] = {}
        self.setup: dict[str, float] = {}
        self.functions: list[list[str]] = []
        for number in range(FILES):
            file = f"tests/part{number // 10}/test_{number}.py"
            self.setup[file] = draw.uniform(2, 30) if draw.random() < 0.2 else 0
            for function in range(draw.randint(3, 20)):
                typical = draw.lognormvariate(-1.5, 1.2)
                cases = [f"{file}::test_{function}[{n}]" for n in range(draw.choice([1, 1, 2, 4, 12, 24]))]
                self.seconds |= {case: typical * draw.lognormvariate(0, 0.5) for case in cases}
                self.functions.append(cases)
        # Zipf's law: the function of rank n breaks 1/n as often as the most fragile one.
        ranks = draw.sample(range(1, len(self.functions) + 1), len(self.functions))
        self.fragility = [1 / rank for rank in ranks]
        self.known = set(draw.sample(list(self.seconds), len(self.seconds) // 50))

    def fault(self, kind: str) -> set[str]:
        """Returns the tests that one fault fails. Each case of a function has a chance of a half."""
        while True:
            if kind == ANY_CASE:
                failed = {self.draw.choice(list(self.seconds))}
            else:
                (cases,) = self.draw.choices(self.functions, self.fragility if kind == FRAGILE else None)
                failed = {case for case in cases if self.draw.random() < 0.5}
            if failed := failed - self.known:
                return failed

    def timed(self, order: Iterable[str]) -> dict[str, float]:
        """Returns the seconds of each test in this order, with the set-up that it causes."""
        seconds, current = {}, ""
        for test in order:
            file = test.partition("::")[0]
            seconds[test] = self.seconds[test] + (self.setup[file] if file != current else 0)
            current = file
        return seconds

    def history(self) -> list[Record]:
        """Returns nights with none to three new faults, each of which lasts one to three nights."""
        failing: list[set[str]] = [set(self.known) for _ in range(NIGHTS + 2)]
        records = []
        for night in range(NIGHTS):
            for _ in range(self.draw.randint(0, 3)):
                fault = self.fault(FRAGILE)
                for later in range(night, night + self.draw.randint(1, 3)):
                    failing[later] |= fault
            tests: dict[Outcome, dict[str, float]] = {"passed": {}, "failed": {}}
            for test, seconds in self.timed(self.seconds).items():
                outcome: Outcome = "failed" if test in failing[night] else "passed"
                tests[outcome][test] = seconds * self.draw.lognormvariate(0, 0.2)
            records.append(
                Record(run=f"{night:02}", job="job", verdict="fail", complete=True, executed=1, tests=tests)
            )
        return records


def finishing_times(suite: Suite, order: Iterable[str]) -> dict[str, float]:
    clock, times = 0.0, {}
    for test, seconds in suite.timed(order).items():
        times[test] = clock = clock + seconds
    return times


waits: dict[str, list[tuple[float, float]]] = {FRAGILE: [], ANY_FUNCTION: [], ANY_CASE: []}
wholes = []
for seed in range(SUITES):
    suite = Suite(seed)
    expected = forecast_from(suite.history())
    told = Forecast(format=expected.format, chances=expected.chances, seconds=expected.seconds)
    ours = finishing_times(
        suite, likely_failures_first(list(suite.seconds), told, math.inf, suite.known.__contains__)
    )
    plain = finishing_times(suite, suite.seconds)
    wholes.append((max(ours.values()), max(plain.values())))
    for kind, pairs in waits.items():
        for fault in (suite.fault(kind) for _ in range(FAULTS)):
            pairs.append((min(ours[test] for test in fault), min(plain[test] for test in fault)))

for kind, pairs in waits.items():
    for name, average in (("median", statistics.median), ("mean", statistics.mean)):
        row(
            f"first failure in {kind}, {name}",
            average(a for a, _ in pairs),
            average(b for _, b in pairs),
            0.2,
        )
row(
    "the whole suite, mean", statistics.mean(a for a, _ in wholes), statistics.mean(b for _, b in wholes), 1.1
)
