"""Runs unittest tests one at a time. An error in a class or module fixture goes to the test beside it."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import re
import sys
import traceback
import unittest
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from nightrig.agent.runners import RunnerSettings
from nightrig.agent.runners.channel import Channel
from nightrig.agent.runners.identity import (
    CollectedTests,
    FileNames,
    generated_class,
    generated_from,
    public_values,
    without_addresses,
)
from nightrig.agent.runners.outcomes import Outcome, error_summary, joined_failures, unittest_step

_PATTERN = "test*.py"
_WORST_FIRST = ("failed", "error", "xfailed", "passed", "skipped")
_NOT_RUN = Outcome("error", "unittest did not run the test")


def run(settings: RunnerSettings, channel: Channel) -> int:
    """Collects and runs the tests. Returns the exit status, which counts failures only for a user."""
    try:
        options = _parse(sys.argv[1:])
    except SystemExit:
        channel.finished(2)
        return 2
    del sys.argv[1:]
    sys.path.insert(0, os.getcwd())
    collector = _Collector(settings, channel, options.k)
    for path in options.paths or [Path.cwd()]:
        collector.collect(path)
    cases = collector.found.tests
    tests = channel.collected(collector.found, collector.files)
    recorder, status = _Recorder(channel, options.pdb), 0
    for test in channel.in_turn(tests):
        if not channel.start(test):
            status = int(not recorder.tear_down_early())
            break
        outcome = recorder.run(cases.pop(test), lambda: cases.get(channel.following()))
        channel.result(outcome)
        if not channel.supervised:
            status |= outcome.outcome in ("failed", "error")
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


class _Collector:
    """Finds the tests that `python -m unittest discover` finds, and those in folders that are no packages."""

    def __init__(self, settings: RunnerSettings, channel: Channel, patterns: list[str]) -> None:
        self._channel, self._names = channel, FileNames(settings["source"])
        self._loader = unittest.TestLoader()
        self._loader.testNamePatterns = [text if "*" in text else f"*{text}*" for text in patterns] or None
        self._seen: set[Path] = set()
        self._followed: set[Path] = set()
        self.found = CollectedTests[unittest.TestCase](settings["parameters"])
        self.files: list[str] = []
        """The files that were loaded without an error."""

    def collect(self, path: Path, *, discovered: bool = False, in_plain_folder: bool = False) -> None:
        """Collects a file or a folder. `discovered` says that unittest would import it as a package."""
        if path in self._seen:
            return
        self._seen.add(path)
        if not path.is_dir():
            if self._channel.wanted(self._names(path)):
                self._collect_file(path)
            return
        package = path / "__init__.py"
        is_package = package.is_file()
        may_have_tests = is_package and (discovered or b"load_tests" in package.read_bytes())
        if may_have_tests and self._collect_package(package):
            return
        for member in sorted(path.iterdir()):
            if member.is_dir() and self._may_enter(member):
                plain = in_plain_folder or not (member / "__init__.py").is_file()
                self.collect(member, discovered=not plain, in_plain_folder=plain)
            elif member.match(_PATTERN):
                self.collect(member)

    def _may_enter(self, folder: Path) -> bool:
        """Follows a link to a package, as unittest does, but only once and never back to a parent."""
        if not folder.is_symlink():
            return True
        target = folder.resolve()
        is_new = target not in self._followed and not folder.parent.resolve().is_relative_to(target)
        self._followed.add(target)
        return is_new and (folder / "__init__.py").is_file()

    def _collect_file(self, path: Path) -> None:
        with self._loading(path):
            self._add(self._loader.loadTestsFromModule(_load(path), pattern=_PATTERN), path)

    def _collect_package(self, package: Path) -> bool:
        """Collects an `__init__.py`. Returns True if its `load_tests` speaks for the whole folder."""
        name = self._names(package)
        if self._channel.excluded(name) or not self._channel.wanted_below(name.removesuffix(package.name)):
            return False
        with self._loading(package):
            module = _load(package)
            if not hasattr(module, "load_tests"):
                self._add(self._loader.loadTestsFromModule(module), package)
                return False
            # This calls `load_tests`, and keeps a `discover` inside that from calling it again.
            self._add(
                self._loader.discover(str(package.parent), _PATTERN, str(_import_root(package))), package
            )
            return True
        return False

    @contextlib.contextmanager
    def _loading(self, path: Path) -> Iterator[None]:
        file = self._names(path)
        self._channel.collecting(file)
        try:
            yield
        except unittest.SkipTest as skip:
            self._channel.unloadable(file, Outcome("skipped", str(skip)))
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            self._channel.unloadable(file, Outcome("error", error_summary(error), traceback.format_exc()))
        else:
            self.files.append(file)
        self._channel.collecting("")

    def _add(self, suite: unittest.TestSuite, path: Path) -> None:
        cases = list(_cases_of(suite))
        counts = Counter(case.id() for case in cases)
        for case in cases:
            # `load_tests` may add one test several times, each with other attributes.
            self._add_case(case, path, public_values(case) if counts[case.id()] > 1 else {})

    def _add_case(self, case: unittest.TestCase, path: Path, attributes: dict[str, object]) -> None:
        kind = type(case)
        # A test that the package found in one of its files is named after that file.
        if path.name == "__init__.py":
            own = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or path)
            if own.is_relative_to(path.parent) and own.match(_PATTERN):
                path = own
        method = case.id().removeprefix(f"{kind.__module__}.{kind.__qualname__}.")
        owner = f"{self._names(path)}::{kind.__name__}"
        function, parameters = generated_from(method, kind)
        parent, shared = generated_class(owner, kind)
        parameters += filter(None, (shared, attributes))
        self.found.add(
            without_addresses(f"{owner}::{method}", path), case, f"{parent}::{function}", parameters
        )


def _cases_of(suite: unittest.TestSuite | unittest.TestCase) -> Iterator[unittest.TestCase]:
    if isinstance(suite, unittest.TestSuite):
        for member in suite:
            yield from _cases_of(member)
    else:
        yield suite


def _import_root(path: Path) -> Path:
    return next(folder for folder in path.parents if not (folder / "__init__.py").exists())


def _load(path: Path) -> ModuleType:
    """Imports a file. Its folder becomes importable, as for a script, unless it is part of a package."""
    root = _import_root(path)
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if getattr(sys.modules.get(name), "__file__", None) == str(path):
        return sys.modules[name]
    while name in sys.modules:
        name += "_"  # A file of the same name in another folder keeps its own module fixtures.
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path.name} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        sys.modules.pop(name, None)
        raise
    return module


class _Boundary(unittest.TestCase):
    """Running this makes unittest tear down the class before it, and the module too if that differs."""

    def run(self, result: Any = None) -> None:
        pass


class _Recorder(unittest.TestResult):
    """Runs one test at a time, and turns what unittest reports about it into one outcome."""

    def __init__(self, channel: Channel, debug: bool) -> None:
        super().__init__()
        self._channel, self._debug = channel, debug
        self._outcomes: list[Outcome] = []
        self._previous = _NOT_RUN
        self._ran = self._tearing_down = False
        self._during_test = contextlib.ExitStack()
        # With this flag, a suite of one test leaves its class and module set up, as inside a larger suite.
        self._testRunEntered = True

    def run(self, case: unittest.TestCase, next_case: Callable[[], unittest.TestCase | None]) -> Outcome:
        self._outcomes, self._ran, self._tearing_down = [], False, False
        unittest.TestSuite([case]).run(self)
        if not self._outcomes:
            # A class or module fixture that failed or skipped is reported only with the first test under it.
            shared = getattr(case, "_classSetupFailed", False) or getattr(self, "_moduleSetUpFailed", False)
            self._outcomes = [self._previous if shared else _NOT_RUN]
        self._previous = self._outcomes[0]
        if type(following := next_case()) is not type(case):
            module = type(case).__module__
            self._tear_down(next_module=module if type(following).__module__ == module else __name__)
        return self._combined()._replace(ran=self._ran, used_device=self._channel.meter.take())

    def tear_down_early(self) -> bool:
        """Tears down the class and module whose other tests are left out. Returns whether that worked."""
        self._outcomes = []
        self._tear_down(next_module=__name__)
        for outcome in self._outcomes:
            print(outcome.detail)
        return not any(outcome.teardown for outcome in self._outcomes)

    def _tear_down(self, next_module: str) -> None:
        self._tearing_down = True
        unittest.TestSuite([type("Boundary", (_Boundary,), {"__module__": next_module})()]).run(self)

    def _combined(self) -> Outcome:
        worst = min(self._outcomes, key=lambda outcome: _WORST_FIRST.index(outcome.outcome))
        failures = [outcome for outcome in self._outcomes if outcome.outcome in ("failed", "error")]
        if not failures:
            return worst
        return worst._replace(
            message=joined_failures([failure.message for failure in failures]),
            detail="\n".join(failure.detail for failure in failures),
            teardown="\n".join(failure.teardown for failure in failures if failure.teardown),
            shared_teardown=any(failure.shared_teardown for failure in failures),
        )

    def _fail(self, outcome: str, error: Any, label: str = "") -> None:
        self._channel.failing(error[1])
        message, detail = error_summary(error[1]), "".join(traceback.format_exception(*error))
        step = "teardown" if self._tearing_down else unittest_step(error[1])
        if step == "setup":
            self._ran = False
        teardown = message if step == "teardown" else ""
        failure = Outcome(outcome, label + message, label + detail, teardown=teardown)
        self._outcomes.append(failure._replace(shared_teardown=self._tearing_down))
        if self._debug:
            import pdb

            print(detail)
            pdb.post_mortem(error[2])

    def startTest(self, test: unittest.TestCase) -> None:
        self._ran = True
        self._during_test.enter_context(self._channel.meter.counting())

    def stopTest(self, test: unittest.TestCase) -> None:
        self._during_test.close()

    def addSuccess(self, test: unittest.TestCase) -> None:
        self._outcomes.append(Outcome("passed"))

    def addFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._fail("failed", err)

    def addError(self, test: unittest.TestCase, err: Any) -> None:
        """Follows pytest: an exception in a test is a failure, and one in a shared fixture is an error."""
        self._fail("failed" if isinstance(test, unittest.TestCase) else "error", err)

    def addSubTest(self, test: unittest.TestCase, subtest: unittest.TestCase, err: Any) -> None:
        if err:
            label = subtest.id().removeprefix(test.id()).strip()
            self._fail("failed", err, f"{label} " if re.fullmatch(r"\[.*\]", label) else f"[{label}] ")
        elif not any(outcome.outcome == "passed" for outcome in self._outcomes):
            self.addSuccess(test)

    def addSkip(self, test: unittest.TestCase, reason: str) -> None:
        self._outcomes.append(Outcome("skipped", str(reason)))

    def addExpectedFailure(self, test: unittest.TestCase, err: Any) -> None:
        self._outcomes.append(Outcome("xfailed", error_summary(err[1])))

    def addUnexpectedSuccess(self, test: unittest.TestCase) -> None:
        self._outcomes.append(Outcome("failed", "it is marked expectedFailure, and passed"))
