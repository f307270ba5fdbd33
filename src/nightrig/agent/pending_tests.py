"""Records results, and keeps track of which tests still need a first try or a retry."""

from __future__ import annotations

import os
import time
from collections import OrderedDict
from collections.abc import Container, Iterator, Mapping, Sequence

from nightrig.agent.claims import CLAIMS_VARIABLE, Claims
from nightrig.agent.context import AttemptContext, CheckFailed
from nightrig.agent.events import FAILING, Result
from nightrig.agent.keywords import keyword_matcher
from nightrig.agent.order import Selection
from nightrig.agent.pacing import AttemptPacer
from nightrig.agent.preflight import require_imported_torch
from nightrig.agent.selection import choose

_LONGEST_HEADLINE = 200
_FREE_RESTARTS = 4


class PendingTests:
    def __init__(self, context: AttemptContext) -> None:
        self._context = context
        self.opened = False
        self.waiting: OrderedDict[str, None] = OrderedDict()
        """The tests of this round that have no result yet, in the order in which they run.

        Where shards share their tests, those of the other shards come last.
        """
        self._claims_folder = os.environ.get(CLAIMS_VARIABLE, "")
        self.is_shared = bool(self._claims_folder)
        self._claims: Claims | None = None
        self._of_others: dict[str, int] = {}
        """The tests of other shards that this one has not taken, each with its shard's index."""
        self.reported: set[str] = set()
        self._retry: dict[str, None] = {}
        self._crashes = self._shortages = 0
        self._put_back = ""
        self.parameters = context.order.selection["parameters"]
        """What the ids mean that do not show their parameters. Every runner is held to this."""
        self._round = 0
        self._pacer = AttemptPacer(context.order.selection["pace"])

    def open(
        self,
        tests: Sequence[str],
        selection: Selection,
        parameters: Mapping[str, str] = {},
        marks: Mapping[str, str] = {},
        unloadable: Container[str] = (),
    ) -> None:
        """Chooses this attempt's share of the collected tests, and lists it in the event log.

        `-k` also searches a test's `marks`. It keeps the `unloadable` files, which may hold matching tests.
        """
        narrowing: dict[str, object] = {}
        if keywords := selection["keywords"]:
            matches = keyword_matcher(keywords)
            kept = {t: None for t in tests if t in unloadable or matches(f"{t} {marks.get(t, '')}")}
            narrowing = {"keywords": keywords, "unmatched": [test for test in tests if test not in kept]}
            tests = list(kept)
        share = choose(tests, selection, parameters)
        self.parameters = {**self.parameters, **parameters}
        self._context.events.write(
            "collected",
            tests=share.tests,
            total=share.total,
            digest=share.digest,
            parameters=parameters,
            **narrowing,
        )
        done = set(selection["done"])
        self.opened = True
        self.waiting = OrderedDict.fromkeys(self._pacer.in_order([t for t in share.tests if t not in done]))
        if self.is_shared:
            self._claims = Claims(self._claims_folder, selection["shards"][-1]["index"], share.digest)
            self._of_others = {test: shard for test, shard in share.others.items() if test not in done}
            self.waiting.update(dict.fromkeys(self._of_others))
        self._retry = {test: None for test in share.tests if test in selection["retries_left"]}
        self.reported.update(self._retry)
        for test, reason in share.skipped.items():
            if test in self.waiting:
                self.report(Result(test, "skipped", message=reason, ran=False))

    def may_start(self, test: str = "") -> bool:
        """Returns whether this test, or else the next one, may start. If not, it leaves out all that wait."""
        if not test:
            self._drop_taken()
            test = self.claim_next()
        if not self.waiting:
            return False
        if reason := self._pacer.reason_to_stop(test, is_retry=self._is_retry(test)):
            self._leave_out(reason)
        return not reason

    def claim_next(self, running: str = "") -> str:
        """Returns the test that runs next, or an empty string. No other shard can take that test any more."""
        while test := next((each for each in self.waiting if each != running), ""):
            if test in self._of_others and self._has_time_to_spare():
                self._take(test)
            if self.claim_own(test):
                break
        return test

    def claim_own(self, test: str) -> bool:
        """Claims a waiting test of this shard. Returns False, and stops waiting, if it is another shard's."""
        is_ours = test not in self._of_others and (self._claims is None or self._claims.claim(test))
        if not is_ours:
            del self.waiting[test]
        return is_ours

    def _has_time_to_spare(self) -> bool:
        """Returns False near the end of `timeout.job`. A shard that started later has more time left."""
        timeout = self._context.order.timeout
        return self._context.deadline - time.monotonic() > min(timeout["test"], timeout["job"] / 4)

    def _take(self, test: str) -> None:
        """Makes another shard's test one of this shard's, unless it is claimed or must stay there."""
        assert self._claims
        if not self._claims.is_taken(test) and self._claims.has_started(self._of_others[test]):
            # The event comes first. So a resume finds every claimed test, whenever the agent is killed.
            self._context.events.write("taken", id=test)
            del self._of_others[test]

    def _drop_taken(self) -> None:
        """Stops waiting for the tests that other shards have claimed."""
        for test in self._claims.taken_among(self.waiting) if self._claims else ():
            del self.waiting[test]

    def _is_retry(self, test: str) -> bool:
        return bool(self._round) or test == self._put_back

    def deadline(self, test: str) -> float:
        """Returns the time at which the test must end, if it starts now."""
        own = self._context.limit(self._context.order.timeout["test"])
        return min(own, self._pacer.deadline(is_retry=self._is_retry(test)))

    def overrun(self, test: str, seconds: float, *, has_failed: bool = False) -> str:
        """Returns the message for a test that passed its deadline.

        If it merely ran into the end of the budget, it is left out with all that wait, and this is empty.
        """
        if time.monotonic() < self._pacer.deadline(is_retry=self._is_retry(test)):
            return self._context.overrun("test")
        if message := "stopped by --budget" if has_failed else self._pacer.hang_message(test, seconds):
            return message
        self._leave_out("budget", running=test, seconds=round(seconds, 1))
        return ""

    def _leave_out(self, reason: str, **fields: object) -> None:
        """Ends this round. A test that was only waiting for a retry keeps the result that it has."""
        self._drop_taken()
        if tests := [t for t in self.waiting if t not in self.reported and t not in self._of_others]:
            self._context.events.write("stopped", reason=reason, tests=tests, **fields)
            self._context.output.say(f"--- stopping before {len(tests)} test(s): {reason}")
        self.waiting.clear()

    def start(self, test: str) -> None:
        self._context.events.write("start", id=test)
        self._context.output.say(f"--- {test}")

    def report(self, result: Result) -> None:
        """Writes a result that is not retried."""
        try:  # This comes first, because an attempt that is cut short keeps its results.
            require_imported_torch(self._context, "during the tests")
        except CheckFailed as failure:
            self._context.record_check(failure)
        result = self._context.device.observed(result)
        self._context.record_met()
        self._context.events.result(result)
        self._pacer.note(result)
        self.reported.add(result.id)
        self.waiting.pop(result.id, None)
        if result.outcome != "passed":
            line = f"--- {result.outcome.upper()} {result.id}"
            message = result.message.partition("\n")[0]
            if len(message) > _LONGEST_HEADLINE:  # Cut between words: half of a secret may not be masked.
                message = message[:_LONGEST_HEADLINE].rpartition(" ")[0] + " ..."
            self._context.output.say(f"{line}: {message}" if message else line)

    def finish(self, result: Result, *, retry: bool = False) -> None:
        """Writes the result of one try. A failure waits for the next round of retries."""
        self.report(result)
        if retry or result.outcome in FAILING:
            self._retry[result.id] = None
        else:
            self._retry.pop(result.id, None)

    def put_back(self, test: str) -> None:
        """Makes a test that has a result the first one of the next runner. This uses none of its retries."""
        self._put_back, self.waiting[test] = test, None
        self.waiting.move_to_end(test, last=False)

    def count_shortage(self, *, lacked: bool) -> bool:
        """Counts the tries in a row that lacked a resource. Returns whether a fresh process is worth a try.

        If the first few did not help, as on a chip that another program has filled, only the 8th, the 16th
        and so on get one.
        """
        self._shortages = self._shortages + 1 if lacked else 0
        return lacked and (self._shortages <= _FREE_RESTARTS or bin(self._shortages).count("1") == 1)

    def count(self, *, crashed: bool) -> None:
        """Counts the crashes in a row. After each one, the device must be checked again."""
        self._crashes = self._crashes + 1 if crashed else 0
        if crashed:
            self._context.device.doubt()

    def more_to_run(self) -> bool:
        """Returns whether any test waits for its first try, or may get another."""
        return bool(self.waiting or (self._retry and self._round < self._context.order.retries))

    def reason_to_stop(self) -> str:
        if self._context.out_of_time():
            return f"the job was {self._context.overrun('job')}"
        if self._crashes >= self._context.order.max_crashes:
            return f"the job gave up after {self._crashes} crashes in a row (max_crashes)"
        return ""

    def abandon(self, tests: Sequence[str], reason: str) -> None:
        """Gives up on these tests. One that was only waiting for a retry keeps the result that it has."""
        for test in filter(self.claim_own, tests):
            if test not in self.reported:
                self._context.events.result(Result(test, "not_run", message=reason))
                self.reported.add(test)
            del self.waiting[test]

    def rounds(self) -> Iterator[None]:
        """Yields once for the first try of every test, and once for each round of retries."""
        yield
        retries, left = self._context.order.retries, self._context.order.selection["retries_left"]
        for used in range(retries):
            self._retry = {test: None for test in self._retry if left.get(test, retries) > used}
            if not self._retry or self.reason_to_stop():
                return
            self._round += 1
            self.waiting, self._retry, self._crashes = OrderedDict(self._retry), {}, 0
            self._context.output.say(f"--- trying {len(self.waiting)} failed test(s) again")
            yield
