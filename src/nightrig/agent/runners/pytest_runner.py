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

from nightrig.agent.events import FAILING
from nightrig.agent.runners import Settings, device, forking, pytest_config, pytest_reports
from nightrig.agent.runners.channel import Channel
from nightrig.agent.runners.identity import (
    CollectedTests,
    Descriptions,
    FileNames,
    generated_from,
    without_addresses,
)
from nightrig.agent.runners.outcomes import Outcome, error_summary

_Wrapper = Generator[None, Any, None]


def run(settings: Settings, channel: Channel) -> int:
    arguments = pytest_config.confined(sys.argv[1:], Path(settings["source"]))
    collector = _Collector(channel, FileNames(settings["source"]), settings["parameters"])
    plugins = [_Options(channel, settings.get("continues", False)), collector, _Loop(channel, collector)]
    if device.DEVICE != "cpu":
        plugins.append(_DeviceUse(channel.meter))
    status = int(pytest.main(arguments, plugins=plugins))
    channel.enable_faulthandler()
    channel.finished(status)
    return status


class _Options:
    def __init__(self, channel: Channel, continues: bool) -> None:
        self._channel, self._continues = channel, continues

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> _Wrapper:
        # pytest's capture holds all output in memory, and loses the last words of a process that dies.
        if self._channel.supervised:
            early_config.known_args_namespace.capture = "no"
        # pytest-cov must add to what earlier runners measured, or a retry would miss `--cov-fail-under`.
        if self._continues and hasattr(early_config.known_args_namespace, "cov_append"):
            early_config.known_args_namespace.cov_append = True
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> _Wrapper:
        pytest_config.override(config, supervised=self._channel.supervised)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._channel.enable_faulthandler()
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._channel.supervised:
            terminal.showfspath = False


class _Collector:
    """Collects only the wanted files, and says which one is being imported."""

    def __init__(self, channel: Channel, names: FileNames, parameters: dict[str, str]) -> None:
        self._channel, self._names, self._earlier_parameters = channel, names, parameters
        self._positions: dict[int, int] = {}
        self.files: list[str] = []

    def name(self, node: Any) -> str:
        return "".join((self._names(node.path), *node.nodeid.partition("::")[1:]))

    def identify(self, items: list[pytest.Item]) -> CollectedTests[pytest.Item]:
        """Gives each item its id. Equal ids are numbered as collected, however a plugin shuffled them."""
        found = CollectedTests[pytest.Item](self._earlier_parameters)
        for item in sorted(items, key=lambda item: self._positions.get(id(item), sys.maxsize)):
            name = without_addresses(self.name(item), item.path)
            parameters: object
            if hasattr(item, "callspec"):
                function, parameters = getattr(item, "originalname", ""), item.callspec.params
            else:
                owner = getattr(item, "cls", None) or getattr(item, "module", None)
                function, parameters = generated_from(item.name, owner)
            found.add(name, item, f"{self.name(item.parent or item)}::{function}", parameters)
        places = {id(item): place for place, item in enumerate(items)}
        found.tests = dict(sorted(found.tests.items(), key=lambda pair: places[id(pair[1])]))
        return found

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
            outcome = Outcome(
                "error", error_summary(error), "".join(traceback.format_exception(*answer.excinfo))
            )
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

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> _Wrapper:
        """Sorts a set of objects that is given to `parametrize`, since its order follows their addresses."""
        parametrize = metafunc.parametrize

        def in_fixed_order(argnames: Any, argvalues: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if isinstance(argvalues, (set, frozenset)):
                describe = Descriptions()
                if any(map(describe, argvalues)):
                    argvalues = sorted(argvalues, key=lambda value: describe(value) or repr(value))
            parametrize(argnames, argvalues, *args, **kwargs)

        vars(metafunc)["parametrize"] = in_fixed_order
        yield

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._positions.setdefault(id(item), len(self._positions))


class _Loop:
    """Runs the tests that the supervisor names, and reports each try."""

    def __init__(self, channel: Channel, collector: _Collector) -> None:
        self._channel, self._collector = channel, collector
        self._test = ""
        self._item: pytest.Item | None = None
        self._try = pytest_reports.Try()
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
        if self._channel.supervised:
            # pytest now ends as if these tests had passed. So any other status comes from a check of the
            # whole session, such as a limit on coverage, which a known failure must not hide.
            session.testsfailed = max(0, session.testsfailed - self._failures_reported)
        return True

    def _run(self, item: pytest.Item, following: pytest.Item | None) -> None:
        try:
            outcome = self._last_try(item, following)
        except BaseException as error:
            message = "; ".join(
                [*self._try.errors, f"pytest was stopped in this test by {error_summary(error)}"]
            )
            self._channel.result(Outcome("error", message, traceback.format_exc(-10)), aborts=True)
            raise
        self._channel.result(outcome)

    def _run_forked(self, item: pytest.Item) -> None:
        def in_child(report: Callable[[Outcome], None]) -> None:
            self._report_try = report
            self._channel.meter.adopt_process()
            report(self._last_try(item, None))

        *earlier, last = forking.tries_in_child(in_child)
        for outcome in earlier:
            self._between_tries(outcome)
        self._channel.result(last)

    def _last_try(self, item: pytest.Item, following: pytest.Item | None) -> Outcome:
        self._try, self._set_up, self._any_failure = pytest_reports.Try(), False, False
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
    def pytest_runtest_setup(self, item: pytest.Item) -> _Wrapper:
        """A second set-up means that a plugin is running the test again; some hide the failed try."""
        if self._set_up and item is self._item:
            outcome = self._end_try()
            if self._try.errors and not outcome.detail and outcome.outcome == "error":
                outcome = outcome._replace(outcome="failed", message="\n".join(self._try.errors))
            self._report_try(outcome)
            self._try = pytest_reports.Try()
        self._set_up = True
        yield

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        """Called after unittest's failure has been filled in, and before the report is formatted."""
        self._try.ran |= call.when == "call"
        if call.excinfo and not call.excinfo.errisinstance((pytest.skip.Exception, unittest.SkipTest)):
            self._try.add_error(call.excinfo.value, call.when)
            self._channel.failing(call.excinfo.value)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._try.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report: Any, config: pytest.Config) -> tuple[str, str, str] | None:
        """pytest's progress letters would end up in the test's own output. A plain pass needs no plugin."""
        if self._item is None or self._asking or not self._channel.supervised:
            return None
        plain = type(report) is pytest.TestReport and not (self._try.errors or hasattr(report, "wasxfail"))
        if plain and report.passed:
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
    def pytest_runtest_call(self) -> _Wrapper:
        with self._meter.counting():
            yield

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> _Wrapper:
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


def _take_over_forking(session: pytest.Session) -> set[pytest.Item]:
    """The tests that pytest-forked would have forked for."""
    plugins = session.config.pluginmanager
    for plugin in plugins.get_plugins():
        if getattr(plugin, "__name__", None) == "pytest_forked":
            plugins.unregister(plugin)
            every = session.config.option.forked
            return {item for item in session.items if every or item.get_closest_marker("forked")}
    return set()
