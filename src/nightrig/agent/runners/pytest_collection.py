"""Configures pytest from the suite's own files, and collects and names its tests."""

from __future__ import annotations

import importlib.util
import os
import re
import shlex
import sys
import traceback
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from nightrig.agent.runners import RunnerSettings, identity, pytest_reports
from nightrig.agent.runners.channel import Channel
from nightrig.agent.runners.outcomes import Outcome, error_summary

HookWrapper = Generator[None, Any, None]

_CONFIG_FILES = {
    "pytest.toml": "",
    ".pytest.toml": "",
    "pytest.ini": "",
    ".pytest.ini": "",
    "pyproject.toml": r"^\s*\[\s*tool\.pytest\b",
    "tox.ini": r"^\[pytest\]",
    "setup.cfg": r"^\[tool:pytest\]",
}
_OVERRIDES: dict[str, object] = {
    # One process at a time has the chip, and its crash must be one test's. Use shards instead.
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
    # Every selected test gets a result, and a restart must select what the first process did.
    "maxfail": 0,
    "continue_on_collection_errors": True,
    "lf": False,
    "stepwise": False,
}


def confine_to_source(arguments: Sequence[str], source: Path) -> list[str]:
    """Returns arguments that keep pytest from reading configuration and conftest.py above the source."""
    given = [*shlex.split(os.environ.get("PYTEST_ADDOPTS", "")), *arguments]
    options = {argument.partition("=")[0] for argument in given}
    if "--config-file" in options or any(option.startswith("-c") for option in options):
        return list(arguments)
    config = next(_config_files(arguments, source), None)
    root = config.parent if config else source
    ours = {"--rootdir": root, "--confcutdir": root}
    extra = [f"{option}={value}" for option, value in ours.items() if option not in options]
    return ["-c", str(config or os.devnull), *extra, *arguments]


def _config_files(arguments: Sequence[str], source: Path) -> Iterator[Path]:
    """Yields the files in pytest's order: above the arguments' common folder, then above each argument."""
    paths = [Path(os.path.abspath(text.partition("::")[0])) for text in arguments if not text.startswith("-")]
    paths = [path for path in paths if os.path.exists(path) and path.is_relative_to(source)] or [Path.cwd()]
    for start in (Path(os.path.commonpath(paths)), *paths):
        for folder in (start, *start.parents):
            if not folder.is_relative_to(source):
                break
            for name, section in _CONFIG_FILES.items():
                file = folder / name
                known = not name.endswith("pytest.toml") or pytest.version_tuple >= (9,)
                if known and file.is_file() and re.search(section.encode(), file.read_bytes(), re.MULTILINE):
                    yield file


def _override(config: pytest.Config, *, supervised: bool) -> None:
    option = config.option
    if getattr(option, "numprocesses", None):
        print("nightrig: xdist's workers are off; the suite's `shards` runs tests in parallel")
    for name, value in _OVERRIDES.items():
        if hasattr(option, name):
            setattr(option, name, value)
    # The long style prints each test's arguments, and the repr of a tensor on a broken device can crash.
    if getattr(option, "tbstyle", None) == "auto":
        option.tbstyle = "short"
    if supervised:
        option.capture = "no"
        option.usepdb = option.trace = False
    seed = int(os.environ["NIGHTRIG_SEED"])
    if getattr(option, "randomly_seed", None) == "default":
        option.randomly_seed = seed
    if str(getattr(option, "random_order_seed", "")).startswith("default:"):
        option.random_order_seed = f"default:{seed}"


class OptionsPlugin:
    """Overrides the few options of a suite that do not work under supervision."""

    def __init__(self, channel: Channel, continues: bool) -> None:
        self._channel, self._continues = channel, continues

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> HookWrapper:
        # pytest's capture holds all output in memory, and loses it when the process crashes.
        if self._channel.supervised:
            early_config.known_args_namespace.capture = "no"
        # pytest-cov must add to what earlier runners measured, or a retry would miss `--cov-fail-under`.
        if self._continues and hasattr(early_config.known_args_namespace, "cov_append"):
            early_config.known_args_namespace.cov_append = True
        yield

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> HookWrapper:
        _override(config, supervised=self._channel.supervised)
        yield

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._channel.enable_faulthandler()
        terminal: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if terminal and self._channel.supervised:
            terminal.showfspath = False


class CollectionPlugin:
    """Collects only the wanted files, and says which one is being imported."""

    def __init__(self, channel: Channel, settings: RunnerSettings) -> None:
        self._channel, self._names = channel, identity.FileNames(settings["source"])
        self._earlier_parameters = settings["parameters"]
        self._wants_marks = settings.get("wants_marks", False)
        self._positions: dict[int, int] = {}
        self.files: list[str] = []

    def name(self, node: Any) -> str:
        return "".join((self._names(node.path), *node.nodeid.partition("::")[1:]))

    def identify(self, items: list[pytest.Item]) -> identity.CollectedTests[pytest.Item]:
        """Gives each item its id. Equal ids are numbered as collected, however a plugin shuffled them."""
        found = identity.CollectedTests[pytest.Item](self._earlier_parameters)
        for item in sorted(items, key=lambda item: self._positions.get(id(item), sys.maxsize)):
            name = identity.without_addresses(self.name(item), item.path)
            parameters: object
            if hasattr(item, "callspec"):
                function, parameters = getattr(item, "originalname", ""), item.callspec.params
            else:
                owner = getattr(item, "cls", None) or getattr(item, "module", None)
                function, parameters = identity.generated_from(item.name, owner)
            parent, shared = identity.generated_class(
                self.name(item.parent or item), getattr(item, "cls", None)
            )
            found.add(name, item, f"{parent}::{function}", (parameters, shared) if shared else parameters)
        places = {id(item): place for place, item in enumerate(items)}
        found.tests = dict(sorted(found.tests.items(), key=lambda pair: places[id(pair[1])]))
        if self._wants_marks:
            for test, item in found.tests.items():
                found.marks[test] = " ".join(mark.name for mark in item.iter_markers())
        return found

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> HookWrapper:
        # pytest refuses a node id whose file is not collected.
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
    def pytest_make_collect_report(self, collector: pytest.Collector) -> HookWrapper:
        file = "" if isinstance(collector, pytest.Session) else self._names(collector.path)
        is_file = isinstance(collector, pytest.File) and not isinstance(collector, pytest.Package)
        if is_file and not self._channel.wanted(file):
            vars(collector)["collect"] = list
            yield
            return
        self._channel.collecting(file)
        answer = yield
        if answer.excinfo:
            detail = "".join(traceback.format_exception(*answer.excinfo))
            outcome = Outcome("error", error_summary(answer.excinfo[1]), detail)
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
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> HookWrapper:
        """Sorts a set of objects that is given to `parametrize`, since its order follows their addresses."""
        parametrize = metafunc.parametrize

        def in_fixed_order(argnames: Any, argvalues: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True
            if isinstance(argvalues, (set, frozenset)):
                describe = identity.Descriptions()
                if any(map(describe, argvalues)):
                    argvalues = sorted(argvalues, key=lambda value: describe(value) or repr(value))
            parametrize(argnames, argvalues, *args, **kwargs)

        vars(metafunc)["parametrize"] = in_fixed_order
        yield

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._positions.setdefault(id(item), len(self._positions))
