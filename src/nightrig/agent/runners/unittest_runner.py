"""Runs unittest files one test at a time, with class and module fixtures charged to the test beside them."""

from __future__ import annotations

import argparse
import importlib.util
import os
import sys
import traceback
import unittest
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from nightrig.agent.runners import Settings
from nightrig.agent.runners.channel import Channel, Outcome, summary
from nightrig.agent.runners.identity import Distinct, FileNames

_SEVERITY = ("failed", "error", "xfailed", "passed", "skipped")
_NOT_RUN = Outcome("error", "unittest did not run the test")


def run(settings: Settings, channel: Channel) -> int:
    try:
        options = _parse(sys.argv[1:])
    except SystemExit:
        channel.finished(2)
        return 2
    del sys.argv[1:]
    sys.path.insert(0, os.getcwd())
    loader = unittest.TestLoader()
    loader.testNamePatterns = [text if "*" in text else f"*{text}*" for text in options.k] or None
    cases, files = _collect(options.paths or [Path.cwd()], loader, FileNames(settings["source"]), channel)
    tests = channel.collected(list(cases), files)
    recorder, status = _Recorder(channel, options.pdb), 0
    for test, following in zip(tests, [*tests[1:], ""]):
        channel.start(test)
        outcome = recorder.run(cases.pop(test), cases.get(following))
        channel.result(outcome)
        status |= outcome.outcome in ("failed", "error")
        if not channel.supervised:
            print(f"{outcome.outcome.upper()} {test}\n{outcome.detail}".strip())
    channel.finished(status)
    return status


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="unittest", add_help=False)
    parser.add_argument("paths", nargs="*", type=lambda text: Path(os.path.abspath(text)))
    parser.add_argument("-k", action="append", default=[])
    parser.add_argument("--pdb", action="store_true")
    parser.add_argument(
        "-v", "--verbose", "-q", "--quiet", "-b", "--buffer", "-f", "--failfast", action="count"
    )
    options = parser.parse_intermixed_args(arguments)
    for path in options.paths:
        if not path.exists():
            parser.error(f"no such file or folder: {os.path.relpath(path)}")
    return options


def _collect(
    paths: list[Path], loader: unittest.TestLoader, names: FileNames, channel: Channel
) -> tuple[dict[str, unittest.TestCase], list[str]]:
    cases, files, distinct = {}, [], Distinct()
    found = (file for path in paths for file in (sorted(path.rglob("test*.py")) if path.is_dir() else [path]))
    for path in dict.fromkeys(found):
        file = names(path)
        if not channel.wanted(file):
            continue
        channel.collecting(file)
        try:
            suite = loader.loadTestsFromModule(_load(path))
        except unittest.SkipTest as skip:
            channel.unloadable(file, Outcome("skipped", str(skip)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            channel.unloadable(file, Outcome("error", summary(error), traceback.format_exc()))
        else:
            files.append(file)
            cases.update({distinct(f"{file}::{_name(case)}"): case for case in _flat(suite)})
        channel.collecting("")
    return cases, files


def _load(path: Path) -> ModuleType:
    """Its folder is importable, as for a script, unless it is part of a package."""
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    name = ".".join(path.relative_to(root).with_suffix("").parts)
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules:
        name += "_"  # a namesake in another folder keeps its own module fixtures
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path.name} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _flat(suite: unittest.TestSuite | unittest.TestCase) -> Iterator[unittest.TestCase]:
    if isinstance(suite, unittest.TestSuite):
        for member in suite:
            yield from _flat(member)
    else:
        yield suite


def _name(case: unittest.TestCase) -> str:
    kind = type(case)
    return f"{kind.__name__}::{case.id().removeprefix(f'{kind.__module__}.{kind.__qualname__}.')}"


class _Boundary(unittest.TestCase):
    """Running this makes unittest tear down the class before it, and the module if that differs too."""

    def run(self, result: Any = None) -> None:
        pass


class _Recorder(unittest.TestResult):
    def __init__(self, channel: Channel, debug: bool) -> None:
        super().__init__()
        self._channel, self._debug = channel, debug
        self._outcomes: list[Outcome] = []
        self._previous = _NOT_RUN
        # As inside an outer suite: each small suite leaves its class and module set up.
        self._testRunEntered = True

    def run(self, case: unittest.TestCase, following: unittest.TestCase | None) -> Outcome:
        self._outcomes = []
        unittest.TestSuite([case]).run(self)
        # A class or module fixture that failed or skipped is reported only with the first test under it.
        shares = getattr(case, "_classSetupFailed", False) or getattr(self, "_moduleSetUpFailed", False)
        self._outcomes = self._outcomes or [self._previous if shares else _NOT_RUN]
        self._previous = self._outcomes[0]
        if type(following) is not type(case):
            same = type(following).__module__ == type(case).__module__
            boundary = type(
                "Boundary", (_Boundary,), {"__module__": type(case).__module__ if same else __name__}
            )
            unittest.TestSuite([boundary()]).run(self)
        failures = [outcome for outcome in self._outcomes if outcome.outcome in ("failed", "error")]
        worst = min(self._outcomes, key=lambda outcome: _SEVERITY.index(outcome.outcome))
        if len(failures) < 2:
            return worst
        messages, details = ("\n".join(failure[field] for failure in failures) for field in (1, 2))
        return Outcome(worst.outcome, messages, details)

    def _fail(self, outcome: str, error: Any, label: str = "") -> None:
        self._channel.failing(error[1])
        detail = "".join(traceback.format_exception(*error))
        self._outcomes.append(Outcome(outcome, label + summary(error[1]), label + detail))
        if self._debug:
            import pdb

            print(detail)
            pdb.post_mortem(error[2])

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._outcomes.append(Outcome("passed"))

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._fail("failed", err)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        """As under pytest, an exception in a test is a failure, and one in a shared fixture an error."""
        self._fail("failed" if isinstance(test, unittest.TestCase) else "error", err)

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            self._fail("failed", err, f"{subtest.id().removeprefix(test.id()).strip()} ")
        elif not any(outcome.outcome == "passed" for outcome in self._outcomes):
            self.addSuccess(test)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self._outcomes.append(Outcome("skipped", str(reason)))

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._outcomes.append(Outcome("xfailed", summary(err[1])))

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._outcomes.append(Outcome("failed", "it is marked expectedFailure, and passed"))
