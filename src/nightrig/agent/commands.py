"""Runs named shell commands, each as one test."""

from __future__ import annotations

import signal
import time
from pathlib import Path

from nightrig.agent import preflight
from nightrig.agent.context import AttemptContext
from nightrig.agent.crashes.fatal_handler import FATAL_SIGNALS
from nightrig.agent.events import FAILING, Result
from nightrig.agent.order import Command
from nightrig.agent.output import Search
from nightrig.agent.pending_tests import PendingTests
from nightrig.agent.process import Process, ProcessExit
from nightrig.agent.text import last_line

_SHELL_DEATHS = {128 + number for number in (*FATAL_SIGNALS, signal.SIGKILL)}


def command_of(test: str, commands: dict[str, Command]) -> str:
    """A case of a JUnit file can be run only by running its command."""
    return (
        test if test in commands else next((name for name in commands if test.startswith(f"{name}::")), test)
    )


def run_commands(context: AttemptContext, commands: dict[str, Command]) -> None:
    tests, selection = PendingTests(context), context.order.selection.copy()
    asked = selection["only"]
    if asked is not None:
        selection["only"] = [command_of(test, commands) for test in asked]
    tests.open(list(commands), selection)
    tests.abandon([name for name in tests.waiting if name not in commands], "the suite has no such command")
    ours = set(tests.waiting)
    for _ in tests.rounds():
        while tests.waiting and not tests.reason_to_stop():
            name = next(iter(tests.waiting))
            _run(context, tests, name, commands[name])
        tests.abandon(list(tests.waiting), tests.reason_to_stop())
    for test in asked or ():
        if command_of(test, commands) in ours and test not in tests.reported:
            tests.report(Result(test, "not_run", message="its command did not report it"))


def _run(context: AttemptContext, tests: PendingTests, name: str, command: Command) -> None:
    report = context.cwd / command["junit"]
    if report.is_file():
        report.unlink()
    expected = Search(command["expect"])
    context.events.write("process")
    context.mark()
    tests.start(name)
    context.output.searches.append(expected)
    started = time.monotonic()
    with context.shell(command["run"]) as process:
        ending = process.wait(context.limit(context.order.timeout["test"]))
        duration = time.monotonic() - started
        result = _result(context, process, ending, name, expected)._replace(duration=duration)
        result = result._replace(used_device=context.device.used_since(started))
    context.output.searches.remove(expected)
    tests.count(crashed=result.outcome in ("crashed", "timeout"))
    failed_case = False
    if command["junit"]:
        result, failed_case = _with_cases(tests, result, report, command["junit"])
    tests.finish(result if result.outcome in FAILING else result._replace(output=""), retry=failed_case)
    if not context.device.proved or any(text in result.output for text in context.order.fatal):
        preflight.require_device(context)


def _with_cases(tests: PendingTests, result: Result, report: Path, shown: str) -> tuple[Result, bool]:
    """Reports the file's cases. A command is no greener than they are. Also says whether one failed."""
    from nightrig.agent.junit import UnusableJUnit, read_cases

    last: dict[str, str] = {}
    problem = "" if report.is_file() else "was not written"
    try:
        for case in () if problem else read_cases(report, f"{result.id}::"):
            last[case.id] = case.outcome
            tests.report(case)
    except UnusableJUnit as error:
        problem = str(error)
    if result.outcome == "passed" and (problem or not last):
        result = result._replace(outcome="error", message=f"{shown} {problem or 'holds no test case'}")
    elif result.outcome == "passed" and set(last.values()) == {"skipped"}:
        result = result._replace(outcome="skipped", message=f"every case in {shown} was skipped")
    return result, any(outcome in FAILING for outcome in last.values())


def _result(
    context: AttemptContext, process: Process, ending: ProcessExit, name: str, expected: Search
) -> Result:
    if ending.timed_out or ending.signal or ending.code in _SHELL_DEATHS:
        overrun = context.overrun("test")
        death = context.crashes.examine(process, ending, name)
        outcome = "timeout" if ending.timed_out else "crashed"
        message = overrun if ending.timed_out else f"the command ended with {death.cause}"
        return Result(name, outcome, 0, message, death.python_stack, death.output, death.crash)
    output = context.output.cut()
    crash = context.crashes.child_crashes(process, name, output)
    if ending.code:
        cause = "out of memory" if context.crashes.ran_out_of_memory() else last_line(output)
        message = f"exit {ending.code}{': ' * bool(cause)}{cause}"
        return Result(name, "failed", message=message, output=output, crash=crash)
    if expected.missing:
        message = f"exit 0, but the output does not match `{next(iter(expected.missing))}`"
        return Result(name, "failed", message=message, output=output, crash=crash)
    return Result(name, "passed", output=output)
