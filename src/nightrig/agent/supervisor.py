"""Runs a pytest or unittest suite to its end, in as many runner processes as that takes.

The runner asks before each test. So every result is on disk, and all output belongs to its test, before the
next test starts. `runners/channel.py` sends the messages, and each `_on_KIND` method here handles one kind.
"""

from __future__ import annotations

import json
import re
import time

from nightrig.agent import leaks, preflight, process_tree, rank_results
from nightrig.agent.batches import Batches
from nightrig.agent.context import AttemptContext
from nightrig.agent.crashes.evidence import CrashInfo
from nightrig.agent.crashes.investigator import CrashSummary
from nightrig.agent.events import FAILING, Result
from nightrig.agent.output import Search
from nightrig.agent.pending_tests import PendingTests
from nightrig.agent.process import Message, ProcessExit
from nightrig.agent.text import clipped, last_line

_PROBE_SECONDS = 60
_EXIT_SECONDS = 300
_LEFTOVER_SECONDS = 30
"""How long a runner may tear down its fixtures before the processes that a failed test left are killed."""
_NO_TESTS_STATUS = 5
_SUITES_OWN_TIMEOUT = re.compile(r"^\++ Timeout \++$|^Timeout \(\d+:\d\d:\d\d[.\d]*\)!$", re.MULTILINE)
"""What pytest-timeout and faulthandler print before they end the process with status 1."""


def run_suite(context: AttemptContext, task: str, arguments: list[str]) -> None:
    """Starts runners until every test has its last result, or until another runner would not help."""
    tests, batches = PendingTests(context), Batches()
    unloadable: dict[str, Result] = {}
    for _ in tests.rounds():
        reason = ""
        while not reason and (not tests.opened or tests.may_start()):
            runner = _Runner(context, tests, batches, unloadable)
            reason = tests.reason_to_stop() or runner.run(task, arguments)
        if not tests.opened:
            for result in unloadable.values():
                tests.report(result)
            context.events.write("problem", message=f"no test was collected: {reason}")
        tests.abandon(list(tests.waiting), reason)


def _file(test: str) -> str:
    return test.partition("::")[0]


def _with_note(result: Result, note: str) -> Result:
    return result._replace(detail=f"{result.detail}\n\n{note}".strip())


class _Runner:
    """Supervises one runner process, from its start to its end."""

    def __init__(
        self, context: AttemptContext, tests: PendingTests, batches: Batches, unloadable: dict[str, Result]
    ) -> None:
        self._context, self._tests, self._batches = context, tests, batches
        self._batch = batches.take(tests.waiting) if tests.opened else None
        """The only tests that this process collects and runs, or None for all that wait."""
        self._unloadable = unloadable
        """The files and classes that gave no tests, in this process or an earlier one."""
        self._phase = "starting"
        """`starting`, `checking` the device, `testing`, `probing` after a failure, or `idle`."""
        self._deadline = context.limit(context.order.timeout["startup"])
        self._subject = ""
        """The file that is being collected, or the test that is running."""
        self._importing = ""
        """The file that was being collected when the runner imported torch."""
        self._has_device_tests = False
        """Whether the suite uses PyTorch's device tests, which ask torch whether the device is there."""
        self._since = 0.0
        self._start_tick = 0
        self._leftovers_since = 0
        """The start of a failed test that has left processes running, or 0. They may hold a port or a chip.

        The runner then ends normally before the next test. They are killed after its teardowns, since one of
        them may be the server of a shared fixture.
        """
        self._is_used_up = False
        """Whether a test has lacked a resource. The runner then ends normally before the next test."""
        self._leak_victim = ""
        """That test, if it is to be tried again because earlier tests hold the resource."""
        self._failures: list[Message] = []
        """The exceptions that the running test has raised so far."""
        self._held_result: Result | None = None
        """A result that is written once it is known whether the device survived the test."""
        self._problem: dict[str, str] = {}
        """A fault that belongs to no test. It is written unless a broken backend explains it."""
        self._status: int | None = None
        self._made_progress = self._aborted = self._must_end = self._poisoned = False
        self._fatal_texts = {re.escape(text): text for text in context.order.fatal}
        self._fatal = Search(self._fatal_texts)

    def run(self, task: str, arguments: list[str]) -> str:
        """Runs the process. Returns the reason if another runner would get no further."""
        context, tests = self._context, self._tests
        context.events.write("process")
        selection = context.order.selection
        asked_for = None if selection["collect_all"] else selection["only"]
        wanted = self._own_tests() if tests.opened else asked_for
        with context.runner(
            task,
            *arguments,
            files=None if wanted is None else sorted(set(map(_file, wanted))),
            batch=self._batch and list(self._batch),
            excluded=self._excluded(),
            parameters=tests.parameters,
            checks_on_import=tests.opened and not context.device.proved,
            continues=tests.opened,
            is_shared=tests.is_shared,
            wants_marks=bool(context.order.selection["keywords"]),
        ) as self._process:
            self._holdings = leaks.Holdings(self._process.pid, context.services)
            context.output.searches.append(self._fatal)
            while not self._must_end:
                step = self._process.next(self._deadline)
                if not isinstance(step, ProcessExit):
                    getattr(self, f"_on_{step['kind']}")(step)
                elif step.timed_out and self._leftovers_since and self._phase == "idle":
                    self._kill_leftovers()  # A teardown may be waiting for them.
                else:
                    self._ended(step)
                    break
            context.output.searches.remove(self._fatal)
        if self._leak_victim:
            tests.put_back(self._leak_victim)
        self._batches.early_ends += bool(self._own_tests())
        self._write_problem_and_check_device()
        return "" if self._made_progress else tests.reason_to_stop() or "the runner ended before any test"

    def _write_problem_and_check_device(self) -> None:
        """Checks the device before the next runner starts, since a suite may choose the CPU as it loads.

        PyTorch's device tests choose only after `import torch`. So their next runner does the check at the
        end of that import, which saves a process.
        """
        context, tests = self._context, self._tests
        if not tests.opened:
            preflight.require_device(context)
        if self._problem:
            context.events.write("problem", **self._problem)
        if self._has_device_tests and tests.waiting and not tests.reason_to_stop():
            return
        if not context.device.proved and (self._poisoned or tests.more_to_run()):
            preflight.require_device(context)

    def _own_tests(self) -> list[str]:
        """Returns the waiting tests that this process is to run."""
        return [test for test in self._tests.waiting if self._batch is None or test in self._batch]

    def _give_up_batch(self) -> None:
        """Ends this runner before its first test. Only a whole collection shows that a test is gone."""
        self._context.output.say("--- not all tests were found in a short collection; collecting whole files")
        self._batches.are_usable = False
        self._must_end = self._made_progress = True

    def _excluded(self) -> list[str]:
        """Returns the files that failed to load. Those of an earlier attempt stand as tests in `done`."""
        done = self._context.order.selection["done"]
        return [test for test in (*self._unloadable, *done) if "::" not in test]

    def _enter(self, phase: str, seconds: float, subject: str = "") -> None:
        self._phase, self._subject, self._since = phase, subject, time.monotonic()
        self._deadline = self._context.limit(seconds)

    def _become_idle(self) -> None:
        seconds = _LEFTOVER_SECONDS if self._leftovers_since else _EXIT_SECONDS
        self._enter("idle", min(self._context.order.timeout["test"], seconds))

    def _answer(self, value: object) -> None:
        self._process.answer(json.dumps(value).encode())

    def _ask_for_check(self) -> bool:
        """Makes the runner check the device if that is due, and returns True then. It will ask again."""
        if self._context.device.proved:
            return False
        self._context.output.say(f"--- checking {self._context.order.device}")
        self._enter("checking", self._context.order.timeout["startup"])
        self._answer("check")
        return True

    def _on_imported(self, message: Message) -> None:
        self._importing = self._importing or self._subject
        if not self._ask_for_check():
            self._enter("starting", self._context.order.timeout["startup"], self._importing)
            self._answer("go")

    def _on_checked(self, message: Message) -> None:
        if message["problem"]:
            self._check_failed(message["problem"])
        else:
            self._context.device_works(message["name"], message["observable"], message["detector_problem"])
            self._become_idle()

    def _check_failed(self, problem: str) -> None:
        """Ends this runner. A fresh process then decides whether the device or the backend is at fault."""
        self._context.output.say(f"--- the check failed in the runner: {problem}")
        self._must_end = self._made_progress = True

    def _on_collecting(self, message: Message) -> None:
        self._subject, self._since = message["id"], time.monotonic()

    def _on_unloadable(self, message: Message) -> None:
        name = message["id"]
        if self._batch:
            return  # The error may come from the tests that were left out.
        self._made_progress |= name not in self._unloadable
        result = Result(name, message["outcome"], 0, message["message"], message["detail"], ran=False)
        self._unloadable[name] = rank_results.unless_skipped_for_chips(self._context, result)

    def _on_collected(self, message: Message) -> None:
        if self._ask_for_check():
            return
        tests, self._has_device_tests = self._tests, message["has_device_tests"]
        if not tests.opened:
            unloadable = dict.fromkeys([*self._excluded(), *self._unloadable])
            names = dict.fromkeys([*unloadable, *message["tests"]])
            selection = self._context.order.selection
            tests.open(list(names), selection, message["parameters"], message["marks"], unloadable)
        collected, files = set(message["tests"]), set(message["files"])
        missing = [test for test in self._own_tests() if test not in collected]
        if self._batch and any(_file(test) not in self._unloadable for test in missing):
            self._give_up_batch()
            return
        for test in filter(tests.claim_own, missing):
            if test in self._unloadable:
                tests.report(self._unloadable[test])
            elif test in files:
                tests.report(Result(test, "passed", message="the file was collected without an error"))
            else:
                self._report_missing(test)
        may_start = tests.may_start()  # This can take tests out of those that wait, so it comes first.
        own = self._own_tests()
        self._made_progress = not (may_start and own)
        self._become_idle()
        self._answer(own)

    def _report_missing(self, test: str) -> None:
        tests, cause = self._tests, self._unloadable.get(_file(test))
        if cause and cause.outcome == "skipped" and test not in tests.reported:
            tests.report(cause._replace(id=test))
        elif cause:
            if cause.id not in tests.reported:
                tests.report(cause)
            tests.abandon([test], f"its file could not be collected: {cause.message}")
        else:
            reason = "it is gone, or its id or its parameters differ from one process to the next"
            tests.abandon([test], f"this process did not collect it: {reason}")

    def _on_start(self, message: Message) -> None:
        # A test that no longer waits is being run again by a plugin, which cannot be interrupted.
        is_new = message["id"] in self._tests.waiting
        needs_fresh_process = is_new and (self._is_used_up or self._leftovers_since)
        if not needs_fresh_process and self._ask_for_check():
            return
        if needs_fresh_process or (is_new and not self._tests.may_start(message["id"])):
            self._made_progress = True
            self._become_idle()
            self._answer("stop")
            return
        self._context.mark()
        self._enter("testing", self._context.order.timeout["test"], message["id"])
        self._deadline = self._tests.deadline(message["id"])
        self._start_tick = process_tree.ticks()
        self._holdings.before(message["id"], self._start_tick, message["memory"])
        self._answer("go")  # The runner need not wait for the rest: its output is read only after this.
        self._tests.start(message["id"])
        self._batches.started += 1
        self._failures = []

    def _on_following(self, message: Message) -> None:
        self._answer(self._tests.claim_next(running=self._subject))

    def _on_failing(self, message: Message) -> None:
        self._failures.append(message)

    def _on_result(self, message: Message) -> None:
        context, test, outcome = self._context, self._subject, message["outcome"]
        duration, output = time.monotonic() - self._since, context.output.cut()
        names = ("message", "detail", "used_device", "ran", "teardown", "shared_teardown")
        reported = {name: message[name] for name in names}
        result = Result(test, outcome, duration, **reported)
        crash = context.crashes.child_crashes(self._process, test, output)
        if outcome in FAILING:
            result = result._replace(output=output + clipped(message["log"], 8000), crash=crash)
            if context.crashes.ran_out_of_memory():
                result = _with_note(result, "A process was killed during this test: out of memory.")
        result = rank_results.in_light_of_ranks(context, self._process, result, output)
        if result.outcome in (*FAILING, "xfailed"):
            result = self._note_leftovers(result)
        if outcome != "skipped":
            result = self._note_shortage(result)
        if crash or result.outcome in ("crashed", "timeout"):
            context.device.doubt()
        self._aborted = message["aborts"]
        if outcome != "skipped":
            self._tests.count(crashed=self._aborted)
        if result.message:
            self._fatal.feed(f"{result.message}\n{result.detail}\n".encode(errors="replace"))
        self._made_progress = True
        self._held_result = result
        if self._fatal.found:
            self._write_result(f"it reported `{self._fatal_texts[self._fatal.found[0]]}`")
        elif message["probing"]:
            self._enter("probing", min(context.order.timeout["test"], _PROBE_SECONDS))
        else:
            self._write_result("")

    def _note_leftovers(self, result: Result) -> Result:
        """Looks for processes that the failed test has left running, and returns its result with a note."""
        left = process_tree.left_running(self._start_tick, self._process.pid, self._context.services)
        if not left:
            return result
        self._leftovers_since = self._leftovers_since or self._start_tick
        note = f"This test left {len(left)} process(es) running. They are ended before the next test."
        self._context.output.say(f"--- {note}")
        return _with_note(result, note)

    def _kill_leftovers(self) -> None:
        left = process_tree.left_running(self._leftovers_since, self._process.pid, self._context.services)
        self._context.ranks.forget(left)
        process_tree.kill_each(left)
        self._leftovers_since = 0
        self._become_idle()

    def _note_shortage(self, result: Result) -> Result:
        """Has the runner replaced if the test lacked a resource, and returns its result with the cause."""
        lacked, self._leak_victim = leaks.lacked_resource(result), ""
        if not self._tests.count_shortage(lacked=bool(lacked)):
            return result
        self._is_used_up = True
        if lacked == leaks.FILES:
            self._holdings.allow_more_files()
        found = self._holdings.diagnose(lacked, result.message)
        if found.is_leak:
            self._leak_victim, result = result.id, result._replace(leak=found.text)
            note = f"This test lacked {lacked}: {found.text}. It is tried again in a fresh process."
        else:
            note = f"This test lacked {lacked}, and {found.text}. The rest runs in a fresh process."
        self._context.output.say(f"--- {note}")
        return _with_note(result, note)

    def _on_waiting(self, message: Message) -> None:
        self._answer("go")

    def _on_probed(self, message: Message) -> None:
        self._write_result(message["problem"])

    def _write_result(self, device_problem: str) -> None:
        result, self._held_result = self._held_result, None
        assert result is not None
        if self._is_used_up and leaks.resource_in(device_problem) == leaks.MEMORY:
            self._context.device.doubt()  # The device is only full, but nothing has shown that it works.
        elif device_problem:
            self._must_end = self._poisoned = True
            self._context.device.doubt()
            note = f"This test left the device unusable in its process ({device_problem}). "
            note += "The rest ran in a fresh one."
            self._context.output.say(f"--- {note}")
            crash = CrashInfo("poisoned device", result.id, result.output, self._process.started, note=note)
            result = _with_note(result, note)._replace(crash=self._context.crashes.record(crash))
        self._tests.finish(result)
        self._become_idle()

    def _on_finished(self, message: Message) -> None:
        self._status = message["status"]
        if self._phase != "testing":
            self._subject = ""
        if self._leftovers_since and self._phase == "idle":
            self._kill_leftovers()  # Python would wait for the children of `multiprocessing` as it exits.

    def _ended(self, ending: ProcessExit) -> None:
        if self._phase == "checking":
            self._check_failed(f"it ended with {ending.cause}")
        elif self._phase == "probing":
            self._write_result(f"the probe ended with {ending.cause}")
        elif self._phase == "testing":
            self._ended_in_test(ending)
        elif self._subject and self._file_is_to_blame(ending):
            overrun = self._context.overrun("startup")
            self._unloadable[self._subject] = self._crash_of_subject(ending, overrun)._replace(ran=False)
        elif self._status is not None and ending == ProcessExit(code=self._status):
            self._exited(self._status)
        else:
            self._crash_outside_tests(ending)

    def _ended_in_test(self, ending: ProcessExit) -> None:
        overrun, seconds = "", time.monotonic() - self._since
        if ending.timed_out:
            overrun = self._tests.overrun(self._subject, seconds, has_failed=bool(self._failures))
        if overrun or not ending.timed_out:
            self._tests.finish(self._crash_of_subject(ending, overrun))
        self._made_progress = True

    def _file_is_to_blame(self, ending: ProcessExit) -> bool:
        """Returns False for a file that happened to be loading when a slow collection ran out of time."""
        slow = time.monotonic() - self._since > self._context.order.timeout["startup"] / 2
        return self._subject not in self._unloadable and (slow or not ending.timed_out)

    def _exited(self, status: int) -> None:
        """Judges an ordinary exit. Runners keep failed tests out of their status, so it has another cause."""
        starting = self._phase == "starting"
        if starting and self._batch:
            self._give_up_batch()  # pytest refuses a node id among the arguments that was left out.
        if starting and self._made_progress:
            return  # A node id among the arguments is in an unloadable file. The next runner leaves it out.
        if starting or not (status in (0, _NO_TESTS_STATUS) or self._aborted):
            output = clipped(self._context.output.cut().strip(), 2000)
            self._problem = {"message": f"the runner exited with status {status}:\n{output}"}

    def _crash_of_subject(self, ending: ProcessExit, overrun: str) -> Result:
        duration = time.monotonic() - self._since
        crash = self._examine(ending, self._subject)
        self._made_progress = True
        if crash.cause != "timeout":
            outcome, message = "crashed", f"the process ended with {crash.cause}"
        elif ending.timed_out:
            outcome, message = "timeout", overrun
        else:
            outcome, message = "timeout", "stopped at the suite's own time limit"
        message = crash.after(message)
        if self._failures:
            message += f", after: {'; '.join(failure['message'] for failure in self._failures)}"
        detail = "\n".join([*(failure["detail"] for failure in self._failures), crash.python_stack]).strip()
        return Result(self._subject, outcome, duration, message, detail, crash.output, crash.crash)

    def _crash_outside_tests(self, ending: ProcessExit) -> None:
        context, starting = self._context, self._phase == "starting"
        when = "between tests" if self._tests.waiting else "at exit"
        if starting:
            when = "as it started"
        overrun = context.overrun("startup") if starting or context.out_of_time() else "it hung"
        crash = self._examine(ending, "")
        if ending.timed_out:
            message = f"the runner was killed {when}: {overrun}"
        else:
            message = f"the runner ended with {crash.cause} {when}"
        if starting and crash.output.strip():
            message += f"; its last output: {last_line(crash.output)}"
        self._problem = {"message": message, "crash": crash.crash}

    def _examine(self, ending: ProcessExit, test: str) -> CrashSummary:
        self._tests.count(crashed=True)
        own_timeout = ending.code == 1 and _SUITES_OWN_TIMEOUT.search(self._context.output.tail())
        return self._context.crashes.examine(self._process, ending, test, "timeout" if own_timeout else "")
