"""Runs a suite's named shell commands. Each command is one test, and so is each case in its JUnit files."""

from __future__ import annotations

import glob
import os
import signal
import time
from pathlib import Path

from nightrig.agent import preflight, rank_results
from nightrig.agent.context import AttemptContext
from nightrig.agent.crashes.fatal_handler import FATAL_SIGNALS
from nightrig.agent.events import FAILING, Result
from nightrig.agent.junit import FAILED_OR_NOT_RUN, read_junit_file
from nightrig.agent.order import Command
from nightrig.agent.output import Search
from nightrig.agent.pending_tests import PendingTests
from nightrig.agent.process import Process, ProcessExit
from nightrig.agent.runners.identity import Distinct
from nightrig.agent.text import last_line

_CRASH_STATUSES = {128 + number for number in (*FATAL_SIGNALS, signal.SIGKILL)}
"""How a shell exits when one of these signals ended its last command."""
_FILE_CLOCK_STEP = 0.02


def command_of(test: str, commands: dict[str, Command]) -> str:
    """Returns the command that runs the test, which is a command itself or a case of its JUnit files."""
    if test in commands:
        return test
    return next((name for name in commands if test.startswith(f"{name}::")), test)


def run_commands(context: AttemptContext, commands: dict[str, Command]) -> None:
    """Runs the selected commands, and then tries the failed ones again as often as the suite allows."""
    tests, selection = PendingTests(context), context.order.selection.copy()
    requested = selection["only"]
    if requested is not None:
        selection["only"] = [command_of(test, commands) for test in requested]
    tests.open(list(commands), selection)
    tests.abandon([name for name in tests.waiting if name not in commands], "the suite has no such command")
    selected = set(tests.waiting)
    runners = {name: _CommandRunner(context, tests, name, command) for name, command in commands.items()}
    try:
        for _ in tests.rounds():
            while not tests.reason_to_stop() and tests.may_start():
                runners[next(iter(tests.waiting))].run()
            tests.abandon(list(tests.waiting), tests.reason_to_stop())
    finally:
        for runner in runners.values():
            runner.write_problem()
    for test in requested or ():
        if command_of(test, commands) in selected and test not in tests.reported:
            tests.report(Result(test, "not_run", message="its command did not report it"))


class _CommandRunner:
    """Runs the tries of one command."""

    def __init__(self, context: AttemptContext, tests: PendingTests, name: str, command: Command) -> None:
        self._context, self._tests, self._name, self._command = context, tests, name, command
        self._tries_left = context.order.selection["retries_left"].get(name, context.order.retries + 1)
        self._reports = _ReportFiles(context.cwd, command["junit"]) if command["junit"] else None
        self._problem = ""

    def run(self) -> None:
        context, tests = self._context, self._tests
        if self._reports:
            self._reports.set_aside_old_files()
        expected = Search(self._command["expect"])
        context.events.write("process")
        context.mark()
        tests.start(self._name)
        context.output.searches.append(expected)
        started = time.monotonic()
        with context.shell(self._command["run"]) as process:
            ending = process.wait(tests.deadline(self._name))
            duration = time.monotonic() - started
            overrun = tests.overrun(self._name, duration) if ending.timed_out else ""
            is_left_out = ending.timed_out and not overrun
            result = None if is_left_out else self._own_result(process, ending, expected, overrun)
        context.output.searches.remove(expected)
        if result is None:
            return
        result = result._replace(duration=duration, used_device=context.device.used_since(started))
        tests.count(crashed=result.outcome in ("crashed", "timeout"))
        cases: list[Result] = []
        if self._reports:
            cases, self._problem = self._report_cases(self._reports)
            result = self._in_light_of_cases(result, ending, expected, cases)
        if result.crash or any(case.outcome in ("crashed", "timeout") for case in cases):
            context.device.doubt()
        self._tries_left -= 1
        if self._tries_left <= 0:
            self.write_problem()
        shown = result if result.outcome in FAILING else result._replace(output="", crash="")
        tests.finish(shown, retry=any(case.outcome in FAILING for case in cases))
        if not context.device.proved or any(text in result.output for text in context.order.fatal):
            preflight.require_device(context)

    def write_problem(self) -> None:
        """Fails the job if the latest try had a fault that its cases do not show.

        This is an event of its own because a baseline can list a result, but not a problem.
        """
        if self._problem:
            self._context.events.write("problem", message=f"the command `{self._name}`: {self._problem}")
        self._problem = ""

    def _own_result(self, process: Process, ending: ProcessExit, expected: Search, overrun: str) -> Result:
        """Returns the command's result as its exit status and its output give it."""
        context, name = self._context, self._name
        if ending.timed_out or ending.signal or ending.code in _CRASH_STATUSES:
            crash = context.crashes.examine(process, ending, name)
            result = Result(name, "timeout", 0, "", crash.python_stack, crash.output, crash.crash)
            if ending.timed_out:
                return result._replace(message=crash.after(overrun))
            message = crash.after(f"the command ended with {crash.cause}")
            return result._replace(outcome="crashed", message=message)
        output = context.output.cut()
        child_crash = context.crashes.child_crashes(process, name, output)
        if ending.code:
            cause = "out of memory" if context.crashes.ran_out_of_memory() else last_line(output)
            message = f"exit {ending.code}: {cause}" if cause else f"exit {ending.code}"
        elif expected.missing:
            message = f"exit 0, but {_mismatch(expected)}"
        else:
            message = ""
        result = Result(name, "failed" if message else "passed", 0, message, output=output, crash=child_crash)
        return rank_results.in_light_of_ranks(context, process, result, output)

    def _report_cases(self, reports: _ReportFiles) -> tuple[list[Result], str]:
        """Reports the cases in the JUnit files. Returns each case's last try, and the files' first fault."""
        paths = reports.new_files()
        if not paths:
            return [], f"{reports.pattern} was not written"
        unique, problem = Distinct(), ""
        cases: dict[str, Result] = {}
        for path in paths:
            file = read_junit_file(path, f"{self._name}::", unique)
            for case in (rank_results.unless_skipped_for_chips(self._context, each) for each in file.results):
                self._tests.report(case)
                cases[case.id] = case
            if file.problem and not problem:
                problem = f"{os.path.relpath(path, self._context.cwd)} {file.problem}"
        if not cases and not problem:
            problem = f"{reports.pattern} holds no test case"
        return list(cases.values()), problem

    def _in_light_of_cases(
        self, result: Result, ending: ProcessExit, expected: Search, cases: list[Result]
    ) -> Result:
        """Returns the command's result, corrected by its cases. Notes a failure that they do not explain."""
        if result.outcome == "passed" and self._problem:
            return result._replace(outcome="error", message=self._problem)
        if result.outcome == "passed" and all(case.outcome == "skipped" or not case.ran for case in cases):
            return result._replace(outcome="skipped", message=f"no case in {self._command['junit']} ran")
        result = result._replace(
            ran=not cases or any(case.ran and case.outcome != "skipped" for case in cases)
        )
        if result.outcome != "failed" or self._problem or not (ending.code or expected.missing):
            return result
        if ending.code and not any(case.outcome in FAILED_OR_NOT_RUN for case in cases):
            self._problem = f"exit {ending.code}, although no case in {self._command['junit']} failed"
        elif expected.missing:
            self._problem = _mismatch(expected)
        elif not self._context.crashes.ran_out_of_memory():
            # The message stays the same from night to night, so that a baseline can record it.
            assert self._reports
            return result._replace(
                message=f"exit {ending.code}, with failed cases in {self._reports.words()}"
            )
        return result


def _mismatch(expected: Search) -> str:
    return f"the output does not match `{next(iter(expected.missing))}`"


class _ReportFiles:
    """The files that a command's `junit` names, as a path or a glob. Only those that it wrote count."""

    def __init__(self, cwd: Path, pattern: str) -> None:
        self.pattern = pattern
        self._literal = cwd / pattern
        self._glob = os.path.join(glob.escape(str(cwd)), pattern)
        self._old: set[tuple[int, int, int]] = set()
        self._written: list[Path] = []

    def set_aside_old_files(self) -> None:
        """Deletes the files that are known to be this command's, and remembers the other matches.

        A glob may also match files that are no reports, so those must not be deleted.
        """
        for path in (self._literal, *self._written):
            if path.is_file() and os.access(path.parent, os.W_OK):
                path.unlink()
        self._old = set(map(_version, self._matches()))
        if self._old:
            time.sleep(_FILE_CLOCK_STEP)  # A file that is written again must get a later time.

    def new_files(self) -> list[Path]:
        self._written = [path for path in self._matches() if _version(path) not in self._old]
        return self._written

    def words(self) -> str:
        """Names the written files. A glob's are counted, so that a baseline does not excuse a lost one."""
        return (
            "its JUnit file"
            if self._written == [self._literal]
            else f"its {len(self._written)} JUnit file(s)"
        )

    def _matches(self) -> list[Path]:
        """Returns the matching files in order of name. A file that links lead to is returned once."""
        paths = [self._literal, *map(Path, sorted(glob.glob(self._glob, recursive=True)))]
        return list({path.resolve(): path for path in paths if path.is_file()}.values())


def _version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns, status.st_size
