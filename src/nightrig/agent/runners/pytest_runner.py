"""Runs pytest, one test at a time, with plugins that no option of the suite can switch off."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import traceback
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import pytest

from nightrig.agent.events import FAILING
from nightrig.agent.runners import RunnerSettings, device, pytest_reports
from nightrig.agent.runners.channel import Channel
from nightrig.agent.runners.outcomes import Outcome, error_summary
from nightrig.agent.runners.pytest_collection import (
    CollectionPlugin,
    HookWrapper,
    OptionsPlugin,
    confine_to_source,
)


def run(settings: RunnerSettings, channel: Channel) -> int:
    arguments = confine_to_source(sys.argv[1:], Path(settings["source"]))
    collector = CollectionPlugin(channel, settings)
    plugins = [OptionsPlugin(channel, settings.get("continues", False)), collector, _Loop(channel, collector)]
    if device.DEVICE != "cpu":
        plugins.append(_DeviceUse(channel.meter))
    status = int(pytest.main(arguments, plugins=plugins))
    channel.enable_faulthandler()
    channel.finished(status)
    return status


class _Loop:
    """Runs the tests that the supervisor names, and reports each try."""

    def __init__(self, channel: Channel, collector: CollectionPlugin) -> None:
        self._channel, self._collector = channel, collector
        self._test = ""
        self._item: pytest.Item | None = None
        self._try = pytest_reports.PytestTry()
        self._failures_reported = 0
        """How many of the failures that pytest has counted are in the results of tests or files."""
        self._set_up = self._asking = self._any_failure = False
        self._report_try: Callable[[Outcome], None] = self._between_tries

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        found = self._collector.identify(session.items)
        items, tests = found.tests, self._channel.collected(found, self._collector.files)
        session.items[:] = [items[test] for test in tests]
        session.testscollected = len(tests)
        self._channel.enable_faulthandler()
        if session.config.option.collectonly:
            return True
        self._failures_reported = session.testsfailed
        forked = _take_over_forking(session)
        unforked = {test: item for test, item in items.items() if item not in forked}
        if self._channel.is_shared:
            _choose_next_at_teardown(session, lambda: unforked.get(self._channel.following()))
        for test in self._channel.in_turn(tests):
            if not self._channel.start(test):
                break
            self._test, self._item = test, items[test]
            if self._item in forked:
                self._run_forked(self._item)
            else:
                self._run(self._item, unforked.get(self._channel.likely_following()))
            self._item = None
            if reason := session.shouldfail or session.shouldstop:
                raise session.Failed(reason)  # A plugin has failed the session. The next runner goes on.
        if self._channel.supervised:
            # pytest now ends as if these tests had passed. So any other status comes from a check of the
            # whole session, such as a limit on coverage, which a known failure must not hide.
            session.testsfailed = max(0, session.testsfailed - self._failures_reported)
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None) -> None:
        try:
            outcome = self._last_try(item, following)
        except BaseException as error:
            self._channel.result(self._stopped_by(error), aborts=True)
            raise
        self._channel.result(outcome)

    def _stopped_by(self, error: BaseException) -> Outcome:
        message = "; ".join([*self._try.errors, f"pytest was stopped in this test by {error_summary(error)}"])
        return Outcome("error", message, traceback.format_exc(-10))

    def _run_forked(self, item: pytest.Item) -> None:
        """Runs the test in a forked child, which writes each try to a file and ends it with `null`."""
        with tempfile.TemporaryFile("w+", buffering=1) as file:
            if (child := os.fork()) == 0:
                self._run_in_child(item, file)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            file.seek(0)
            lines = [json.loads(line) for line in file if line.endswith("\n")]
        tries = [Outcome(*line) for line in lines if line]
        if not tries or lines[-1] is not None:
            from nightrig.agent.process import signal_name

            cause = signal_name(-status) if status < 0 else f"exit {status}"
            tries.append(Outcome("crashed", f"the forked process ended with {cause}"))
        for outcome in tries[:-1]:
            self._between_tries(outcome)
        self._channel.result(tries[-1])

    def _run_in_child(self, item: pytest.Item, file: IO[str]) -> None:
        pid = os.getpid()

        def write(outcome: Outcome | None) -> None:
            if os.getpid() == pid:  # The test may fork again.
                print(json.dumps(outcome), file=file)

        try:
            self._report_try = write
            self._channel.meter.adopt_process()
            try:
                write(self._last_try(item, None))
            except BaseException as error:
                write(self._stopped_by(error))
            write(None)
            sys.stdout.flush()
        finally:
            os._exit(0)

    def _last_try(self, item: pytest.Item, following: pytest.Item | None) -> Outcome:
        self._try, self._set_up, self._any_failure = pytest_reports.PytestTry(), False, False
        failures_before = item.session.testsfailed
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        outcome = self._end_try()
        if self._any_failure:
            self._failures_reported += item.session.testsfailed - failures_before
        return outcome

    def _end_try(self) -> Outcome:
        outcome = self._try.outcome()._replace(used_device=self._channel.meter.take())
        self._any_failure |= outcome.outcome in FAILING
        return outcome

    def _between_tries(self, outcome: Outcome) -> None:
        self._channel.result(outcome)
        self._channel.start(self._test)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> HookWrapper:
        """Reports the earlier try when a plugin runs a test again. Some plugins would hide its failure."""
        if self._set_up and item is self._item:
            outcome = self._end_try()
            if self._try.errors and not outcome.detail and outcome.outcome == "error":
                outcome = outcome._replace(outcome="failed", message="\n".join(self._try.errors))
            self._report_try(outcome)
            self._try = pytest_reports.PytestTry()
        self._set_up = True
        yield

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """Notes the step's exception. This runs before pytest formats it, and after unittest has set it."""
        self._try.ran |= call.when == "call"
        if call.excinfo and not call.excinfo.errisinstance((pytest.skip.Exception, unittest.SkipTest)):
            self._try.add_error(call.excinfo.value, call.when)
            self._channel.failing(call.excinfo.value)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._try.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any, config: pytest.Config) -> tuple[str, str, str] | None:
        """Removes pytest's progress letters, which would appear in the test's own output."""
        if self._item is None or self._asking or not self._channel.supervised:
            return None
        is_plain = type(report) is pytest.TestReport and not (self._try.errors or hasattr(report, "wasxfail"))
        if is_plain and report.passed:  # Asking the other plugins costs more than a small test does.
            return "passed" if report.when == "call" else "", "", ""
        self._asking = True
        try:
            return config.hook.pytest_report_teststatus(report=report, config=config)[0], "", ""
        finally:
            self._asking = False


class _DeviceUse:
    """Counts the device use of a test's body, and of the fixtures that the test asks for and has alone.

    Other fixtures often only look whether the device is there, and that says nothing about the test.
    """

    def __init__(self, meter: device.UseMeter) -> None:
        self._meter = meter

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtest_call(self) -> HookWrapper:
        with self._meter.counting():
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> HookWrapper:
        counts = fixturedef.scope == "function"
        if counts and not self._meter.is_counting:
            counts = fixturedef.argname in _requested_fixtures(request.node)
        with self._meter.counting(counts):
            yield


def _requested_fixtures(item: Any) -> list[str]:
    """Returns the fixtures that a test names, and those that they name in turn."""
    info = getattr(item, "_fixtureinfo", None)
    if info is None:
        return []
    names = [*info.argnames, *(name for mark in item.iter_markers("usefixtures") for name in mark.args)]
    for name in names:
        for definition in info.name2fixturedefs.get(name, ()):
            names += [other for other in definition.argnames if other not in names]
    return names


def _choose_next_at_teardown(session: pytest.Session, choose: Callable[[], pytest.Item | None]) -> None:
    """Makes pytest keep the fixtures of the test that `choose` returns when the current test is torn down.

    pytest wants to know the next test before the current one starts. If it were claimed so early, it would
    wait behind a long test while other shards are idle.
    """
    state = session._setupstate
    tear_down = state.teardown_exact

    def teardown_exact(nextitem: pytest.Item | None) -> None:
        __tracebackhide__ = True
        tear_down(nextitem and choose())

    vars(state)["teardown_exact"] = teardown_exact


def _take_over_forking(session: pytest.Session) -> set[pytest.Item]:
    """Switches pytest-forked off, and returns the tests that it would have run in a child.

    That plugin passes a test whose subtests failed, and takes a crash in an xfail test as expected.
    """
    plugins = session.config.pluginmanager
    for plugin in plugins.get_plugins():
        if getattr(plugin, "__name__", None) == "pytest_forked":
            plugins.unregister(plugin)
            every = session.config.option.forked
            return {item for item in session.items if every or item.get_closest_marker("forked")}
    return set()
