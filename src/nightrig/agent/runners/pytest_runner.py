"""Runs pytest with a plugin that no option of the suite can switch off."""

from __future__ import annotations

import importlib.util
import os
import sys
import traceback
import unittest
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest

from nightrig.agent.runners import Settings, forking, pytest_config, pytest_reports
from nightrig.agent.runners.channel import Channel, Outcome, summary
from nightrig.agent.runners.identity import Distinct, FileNames

_Wrapper = Generator[None, Any, None]


def run(settings: Settings, channel: Channel) -> int:
    arguments = pytest_config.confined(sys.argv[1:], Path(settings["source"]))
    collector = _Collector(channel, FileNames(settings["source"]))
    status = int(pytest.main(arguments, plugins=[_Options(channel), collector, _Loop(channel, collector)]))
    channel.claim_faults()
    channel.finished(status)
    return status


class _Options:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> _Wrapper:
        # pytest's capture holds all output in memory, and loses the last words of a process that dies.
        if self._channel.supervised:
            early_config.known_args_namespace.capture = "no"
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> _Wrapper:
        pytest_config.override(config, supervised=self._channel.supervised)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._channel.claim_faults()
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._channel.supervised:
            terminal.showfspath = False


class _Collector:
    """Collects only the wanted files, and says which one is being imported."""

    def __init__(self, channel: Channel, names: FileNames) -> None:
        self._channel, self._names = channel, names
        self._positions: dict[int, int] = {}
        self.files: list[str] = []

    def name(self, node: pytest.Item | pytest.Collector) -> str:
        return "".join((self._names(node.path), *node.nodeid.partition("::")[1:]))

    def named(self, items: list[pytest.Item]) -> dict[str, pytest.Item]:
        """Twins are numbered as they were collected, whatever order a plugin shuffled them into."""
        distinct = Distinct()
        places = sorted(
            range(len(items)), key=lambda place: self._positions.get(id(items[place]), sys.maxsize)
        )
        names = {place: distinct(self.name(items[place])) for place in places}
        return {names[place]: item for place, item in enumerate(items)}

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> _Wrapper:
        # pytest refuses a node id whose file yields nothing.
        config = session.config
        config.args[:] = [text for text in config.args if "::" not in text or self._wanted_node(text, config)]
        yield

    def _wanted_node(self, argument: str, config: pytest.Config) -> bool:
        path = argument.partition("::")[0]
        if config.option.pyargs and not os.path.exists(path):
            try:
                path = getattr(importlib.util.find_spec(path), "origin", None) or path
            except (ImportError, ValueError, AttributeError):
                return True
        return not os.path.isfile(path) or self._channel.wanted(self._names(Path(os.path.abspath(path))))

    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return self._channel.excluded(self._names(collection_path)) or None

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> _Wrapper:
        file = "" if isinstance(collector, pytest.Session) else self._names(collector.path)
        is_file = isinstance(collector, pytest.File) and not isinstance(collector, pytest.Package)
        if is_file and not self._channel.wanted(file):
            vars(collector)["collect"] = list
            yield
            return
        self._channel.collecting(file)
        answer = yield
        if answer.excinfo:
            error = answer.excinfo[1]
            outcome = Outcome("error", summary(error), "".join(traceback.format_exception(*answer.excinfo)))
        elif (report := answer.get_result()).passed:
            outcome = Outcome("passed")
        else:
            detail = report.longreprtext if report.failed else ""
            outcome = Outcome("error" if report.failed else "skipped", pytest_reports.message(report), detail)
        if outcome.outcome != "passed":
            self._channel.unloadable(self.name(collector), outcome)
        elif not isinstance(collector, pytest.Session):
            self.files.append(self.name(collector))
        self._channel.collecting("")

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._positions.setdefault(id(item), len(self._positions))


class _Loop:
    """Runs the tests that the supervisor names, and reports each try."""

    def __init__(self, channel: Channel, collector: _Collector) -> None:
        self._channel, self._collector = channel, collector
        self._test = ""
        self._item: pytest.Item | None = None
        self._reports: list[pytest.TestReport] = []
        self._raised: list[str] = []
        self._set_up = self._asking = False
        self._report_try: Callable[[Outcome], None] = self._between_tries

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = self._collector.named(session.items)
        tests = self._channel.collected(list(items), self._collector.files)
        session.items[:] = [items[test] for test in tests]
        session.testscollected = len(tests)
        self._channel.claim_faults()
        if session.config.option.collectonly:
            return True
        forked = _take_over_forking(session)
        for test, following in zip(tests, [*session.items[1:], None]):
            self._test, self._item = test, items[test]
            self._channel.start(test)
            if self._item in forked:
                self._run_forked(self._item)
            else:
                self._run(self._item, None if following in forked else following)
            self._item = None
            if session.shouldstop or session.shouldfail:
                break
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None) -> None:
        try:
            outcome = self._last_try(item, following)
        except BaseException as error:
            message = "; ".join([*self._raised, f"pytest was stopped in this test by {summary(error)}"])
            self._channel.result(Outcome("error", message, traceback.format_exc(-10)), aborts=True)
            raise
        self._channel.result(outcome)

    def _run_forked(self, item: pytest.Item) -> None:
        def in_child(report: Callable[[Outcome], None]) -> None:
            self._report_try = report
            report(self._last_try(item, None))

        *earlier, last = forking.tries_in_child(in_child)
        for outcome in earlier:
            self._between_tries(outcome)
        self._channel.result(last)

    def _last_try(self, item: pytest.Item, following: pytest.Item | None) -> Outcome:
        self._reports, self._raised, self._set_up = [], [], False
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        return pytest_reports.fold(self._reports, self._raised)

    def _between_tries(self, outcome: Outcome) -> None:
        self._channel.result(outcome)
        self._channel.start(self._test)

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> _Wrapper:
        """A second set-up means that a plugin is running the test again; some hide the failed try."""
        if self._set_up and item is self._item:
            outcome = pytest_reports.fold(self._reports, self._raised)
            if self._raised and not outcome.detail and outcome.outcome == "error":
                outcome = Outcome("failed", "\n".join(self._raised))
            self._report_try(outcome)
            self._reports, self._raised = [], []
        self._set_up = True
        yield

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """Called after unittest's failure has been filled in, and before the report is formatted."""
        if call.excinfo and not call.excinfo.errisinstance((pytest.skip.Exception, unittest.SkipTest)):
            self._raised.append(summary(call.excinfo.value))
            self._channel.failing(call.excinfo.value)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any, config: pytest.Config) -> tuple[str, str, str] | None:
        """pytest's progress letters would end up in the test's own output. A plain pass needs no plugin."""
        if self._item is None or self._asking or not self._channel.supervised:
            return None
        plain = type(report) is pytest.TestReport and not (self._raised or hasattr(report, "wasxfail"))
        if plain and report.passed:
            return "passed" if report.when == "call" else "", "", ""
        self._asking = True
        try:
            return config.hook.pytest_report_teststatus(report=report, config=config)[0], "", ""
        finally:
            self._asking = False


def _take_over_forking(session: pytest.Session) -> set[pytest.Item]:
    """The tests that pytest-forked would have forked for."""
    plugins = session.config.pluginmanager
    for plugin in plugins.get_plugins():
        if getattr(plugin, "__name__", None) == "pytest_forked":
            plugins.unregister(plugin)
            every = session.config.option.forked
            return {item for item in session.items if every or item.get_closest_marker("forked")}
    return set()
