"""Runs a pytest or unittest suite to its end, in as many runner processes as that takes.

The runner asks before each test, so every result is on disk, and all output is pinned on its test, before
the next test starts. `runners/channel.py` lists the messages.
"""

from __future__ import annotations

import json
import re
import time

from nightrig.agent import preflight
from nightrig.agent.context import AttemptContext
from nightrig.agent.crashes.evidence import CrashInfo
from nightrig.agent.crashes.investigator import CrashSummary
from nightrig.agent.events import FAILING, Result
from nightrig.agent.output import Search
from nightrig.agent.pending_tests import PendingTests
from nightrig.agent.process import Message, ProcessExit
from nightrig.agent.text import clipped, last_line

_PROBE_LIMIT = 60
_EXIT_LIMIT = 300
_OWN_TIMEOUT = re.compile(r"^\++ Timeout \++$|^Timeout \(\d+:\d\d:\d\d[.\d]*\)!$", re.MULTILINE)
"""What pytest-timeout and faulthandler print before they end the process with status 1."""


def run_suite(job: AttemptContext, task: str, arguments: list[str]) -> None:
    ledger = PendingTests(job)
    unloadable: dict[str, Result] = {}
    for _ in ledger.rounds():
        reason = ""
        while (ledger.waiting or not ledger.opened) and not (reason := reason or ledger.reason_to_stop()):
            reason = _Runner(job, ledger, unloadable).run(task, arguments)
        if not ledger.opened:
            for result in unloadable.values():
                ledger.report(result)
            job.events.write("problem", message=f"no test was collected: {reason}")
        if ledger.waiting and ledger.crashed_out():
            preflight.require_device(job)
        ledger.abandon(list(ledger.waiting), reason)


def _file(test: str) -> str:
    return test.partition("::")[0]


class _Runner:
    """The life of one runner process."""

    def __init__(self, job: AttemptContext, ledger: PendingTests, unloadable: dict[str, Result]) -> None:
        self._job, self._ledger = job, ledger
        self._unloadable = unloadable
        """Files and classes that gave no tests, in this process or an earlier one."""
        self._phase = "starting"
        self._deadline = job.limit(job.order.timeout["startup"])
        self._subject = ""
        """The file that is being collected, or the test that is running."""
        self._since = 0.0
        self._failures: list[Message] = []
        self._unprobed: Result | None = None
        self._status: int | None = None
        self._progress = self._failed = self._aborted = self._poisoned = False
        self._fatal_texts = {re.escape(text): text for text in job.order.fatal}
        self._fatal = Search(self._fatal_texts)

    def run(self, task: str, arguments: list[str]) -> str:
        """Gives the reason if another runner would get no further."""
        job = self._job
        job.events.write("process")
        with job.runner(task, arguments, files=self._files(), excluded=self._excluded()) as self._process:
            job.output.searches.append(self._fatal)
            while not self._poisoned:
                step = self._process.next(self._deadline)
                if isinstance(step, ProcessExit):
                    self._ended(step)
                    break
                getattr(self, f"_on_{step['kind']}")(step)
            job.output.searches.remove(self._fatal)
        if self._poisoned:
            preflight.require_device(job)
        return "" if self._progress else self._ledger.reason_to_stop() or "the runner ended before any test"

    def _files(self) -> list[str] | None:
        tests = self._ledger.waiting if self._ledger.opened else self._job.order.selection["only"]
        return None if tests is None else sorted(set(map(_file, tests)))

    def _excluded(self) -> list[str]:
        """A file that stands as a test in `done` failed to load in an earlier attempt."""
        return [test for test in (*self._unloadable, *self._job.order.selection["done"]) if "::" not in test]

    def _enter(self, phase: str, limit: float, subject: str = "") -> None:
        self._phase, self._subject, self._since = phase, subject, time.monotonic()
        self._deadline = self._job.limit(limit)

    def _rest(self) -> None:
        self._enter("resting", min(self._job.order.timeout["test"], _EXIT_LIMIT))

    def _on_collecting(self, message: Message) -> None:
        self._subject, self._since = message["id"], time.monotonic()

    def _on_unloadable(self, message: Message) -> None:
        self._progress |= message["id"] not in self._unloadable
        self._failed |= message["outcome"] in FAILING
        self._unloadable[message["id"]] = Result(
            message["id"], message["outcome"], message=message["message"], detail=message["detail"]
        )

    def _on_collected(self, message: Message) -> None:
        ledger, selection = self._ledger, self._job.order.selection
        tests, files = set(message["tests"]), set(message["files"])
        if not ledger.opened:
            ledger.open(
                list(dict.fromkeys([*self._excluded(), *self._unloadable, *message["tests"]])), selection
            )
        missing = [test for test in ledger.waiting if test not in tests]
        for test in missing:
            if test in self._unloadable:
                ledger.report(self._unloadable[test])
            elif test in files:
                ledger.report(Result(test, "passed", message="the file was collected without an error"))
            else:
                self._give_up(test)
        self._progress = not ledger.waiting
        self._rest()
        self._process.answer(json.dumps(list(ledger.waiting)).encode())

    def _give_up(self, test: str) -> None:
        ledger, cause = self._ledger, self._unloadable.get(_file(test))
        if cause and cause.outcome == "skipped" and test not in ledger.reported:
            ledger.report(cause._replace(id=test))
        elif cause:
            if cause.id not in ledger.reported:
                ledger.report(cause)
            ledger.abandon([test], f"its file could not be collected: {cause.message}")
        else:
            ledger.abandon(
                [test], "this process did not collect it: it is gone, or its id varies between runs"
            )

    def _on_start(self, message: Message) -> None:
        self._job.mark()
        self._enter("testing", self._job.order.timeout["test"], message["id"])
        self._process.answer()  # The runner need not wait for the rest: its output is read only after this.
        self._ledger.start(message["id"])
        self._failures = []

    def _on_failing(self, message: Message) -> None:
        self._failures.append(message)

    def _on_result(self, message: Message) -> None:
        job, test, outcome = self._job, self._subject, message["outcome"]
        duration, output = time.monotonic() - self._since, job.output.cut()
        result = Result(test, outcome, duration, message["message"], message["detail"])
        crash = job.crashes.child_crashes(self._process, test, output)
        if outcome in FAILING:
            self._failed = True
            result = result._replace(output=output + clipped(message["log"], 8000), crash=crash)
            if job.crashes.ran_out_of_memory():
                result = _remark(result, "A process was killed during this test: out of memory.")
        self._aborted = message["aborts"]
        if outcome != "skipped":
            self._ledger.count(crashed=self._aborted)
        if result.message:
            self._fatal.feed(f"{result.message}\n{result.detail}\n".encode(errors="replace"))
        self._progress = True
        self._unprobed = result
        if self._fatal.found:
            self._settle(f"it reported `{self._fatal_texts[self._fatal.found[0]]}`")
        elif message["probing"]:
            self._enter("probing", min(job.order.timeout["test"], _PROBE_LIMIT))
        else:
            self._settle("")

    def _on_probed(self, message: Message) -> None:
        self._settle(message["problem"])

    def _settle(self, poison: str) -> None:
        """Writes the result, now that it is known whether the device survived the test."""
        result, self._unprobed = self._unprobed, None
        assert result is not None
        if poison:
            self._poisoned = True
            note = (
                f"This test left the device unusable in its process ({poison}). The rest ran in a fresh one."
            )
            self._job.output.say(f"--- {note}")
            scene = CrashInfo("poisoned device", result.id, result.output, self._process.started, note=note)
            result = _remark(result, note)._replace(crash=self._job.crashes.record(scene))
        self._ledger.finish(result)
        self._rest()

    def _on_finished(self, message: Message) -> None:
        self._status = message["status"]
        if self._phase != "testing":
            self._subject = ""

    def _ended(self, ending: ProcessExit) -> None:
        if self._phase == "probing":
            self._settle(f"the probe ended with {ending.cause}")
        elif self._phase == "testing":
            self._ledger.finish(self._death_of_subject(ending, "test"))
        elif self._subject and self._to_blame(ending):
            self._unloadable[self._subject] = self._death_of_subject(ending, "startup")
        elif self._status is not None and ending == ProcessExit(code=self._status):
            self._exited(self._status)
        else:
            self._death_of_nobody(ending)

    def _to_blame(self, ending: ProcessExit) -> bool:
        """When collecting is merely slow, the file that the limit happens to fall on is not at fault."""
        slow = time.monotonic() - self._since > self._job.order.timeout["startup"] / 2
        return self._subject not in self._unloadable and (slow or not ending.timed_out)

    def _exited(self, status: int) -> None:
        """pytest's 1 is explained by a failure, and its 5, no tests, is for the judge."""
        if self._phase == "starting" and self._progress:
            return  # a node id among the arguments is in an unloadable file; the next runner leaves it out
        if self._phase == "starting" or not (
            status in (0, 5) or (status == 1 and self._failed) or self._aborted
        ):
            output = clipped(self._job.output.cut().strip(), 2000)
            self._job.events.write("problem", message=f"the runner exited with status {status}:\n{output}")

    def _death_of_subject(self, ending: ProcessExit, limit: str) -> Result:
        duration = time.monotonic() - self._since
        overrun = self._job.overrun(limit)
        death = self._examine(ending, self._subject)
        self._progress = True
        if death.cause == "timeout":
            outcome, message = (
                "timeout",
                overrun if ending.timed_out else "stopped at the suite's own time limit",
            )
        else:
            outcome, message = "crashed", f"the process ended with {death.cause}"
        if self._failures:
            message += f", after: {'; '.join(failure['message'] for failure in self._failures)}"
        detail = "\n".join([*(failure["detail"] for failure in self._failures), death.python_stack]).strip()
        return Result(self._subject, outcome, duration, message, detail, death.output, death.crash)

    def _death_of_nobody(self, ending: ProcessExit) -> None:
        starting = self._phase == "starting"
        when = "as it started" if starting else "between tests" if self._ledger.waiting else "at exit"
        overrun = self._job.overrun("startup") if starting or self._job.out_of_time() else "it hung"
        death = self._examine(ending, "")
        what = f"was killed {when}: {overrun}" if ending.timed_out else f"ended with {death.cause} {when}"
        words = f"; its last output: {last_line(death.output)}" if starting and death.output.strip() else ""
        self._job.events.write("problem", message=f"the runner {what}{words}", crash=death.crash)

    def _examine(self, ending: ProcessExit, test: str) -> CrashSummary:
        self._ledger.count(crashed=True)
        own_timeout = ending.code == 1 and _OWN_TIMEOUT.search(self._job.output.tail())
        return self._job.crashes.examine(self._process, ending, test, "timeout" if own_timeout else "")


def _remark(result: Result, note: str) -> Result:
    return result._replace(detail=f"{result.detail}\n\n{note}".strip())
