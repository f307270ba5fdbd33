"""Keeps a restarted runner from building the tests of a `TestCase` that are not in its batch.

It only ever leaves tests out. If that loses a test of the batch, the supervisor notices before any test has
run, and starts a runner that collects whole files.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import importlib.util
import sys
import unittest
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from nightrig.agent.runners import DEVICE_TESTS
from nightrig.agent.runners.identity import without_number


class WantedNames:
    """The method names of the wanted tests.

    Names that differ only from a number on count as one, since `identity.py` tells such tests apart by
    their parameters and by their order among each other.
    """

    def __init__(self, tests: Iterable[str]) -> None:
        self._names = {without_number(test.rpartition("::")[2].partition("#")[0]) for test in tests}
        self._sorted = sorted(self._names)

    def __contains__(self, name: str) -> bool:
        return without_number(name) in self._names

    def any_starts_with(self, prefix: str) -> bool:
        prefix = without_number(prefix)
        place = bisect.bisect_left(self._sorted, prefix)
        return place < len(self._sorted) and self._sorted[place].startswith(prefix)


def narrow(tests: Iterable[str], until: contextlib.ExitStack) -> None:
    """Makes unittest, pytest and torch pass over other tests than these, until the stack is closed."""
    wanted, all_names = WantedNames(tests), unittest.TestLoader.getTestCaseNames

    def wanted_names(loader: unittest.TestLoader, kind: type[unittest.TestCase]) -> list[str]:
        return [name for name in all_names(loader, kind) if name in wanted]

    _replace(unittest.TestLoader, "getTestCaseNames", wanted_names, until)
    hook = _ImportHook(lambda module: _narrow_device_tests(module, wanted, until))
    sys.meta_path.insert(0, hook)
    until.callback(hook.remove)


def _replace(owner: type, name: str, value: object, until: contextlib.ExitStack) -> None:
    until.callback(setattr, owner, name, vars(owner)[name])
    setattr(owner, name, value)


def _narrow_device_tests(module: Any, wanted: WantedNames, until: contextlib.ExitStack) -> None:
    """Makes `instantiate_device_type_tests` generate only the wanted variants of a parametrized test."""
    try:
        base = module.DeviceTypeTestBase
        instantiate = vars(base)["instantiate_test"].__func__
    except (AttributeError, KeyError):
        return  # This torch generates its tests in another way, which only takes longer.

    def instantiate_wanted(kind: Any, /, name: str, test: Any, **options: Any) -> Any:
        if not hasattr(test, "parametrize_fn"):
            return instantiate(kind, name, test, **options)
        every_variant = test.parametrize_fn
        test.parametrize_fn = lambda *args, **kwargs: _variants(name, every_variant(*args, **kwargs), wanted)
        try:
            return instantiate(kind, name, test, **options)
        finally:
            test.parametrize_fn = every_variant

    functools.update_wrapper(instantiate_wanted, instantiate)  # torch reads its signature.
    _replace(base, "instantiate_test", classmethod(instantiate_wanted), until)


def _variants(name: str, variants: Iterator[Any], wanted: WantedNames) -> Iterator[Any]:
    """Yields the wanted variants, and always the first: making it chooses the device and names the class."""
    for number, variant in enumerate(variants):
        suffix = variant[1]
        if number == 0 or wanted.any_starts_with(f"{name}_{suffix}"):
            yield variant
        if not wanted.any_starts_with(name):
            return


class _ImportHook:
    """Calls `action` with torch's module for device tests, when the suite has imported it."""

    def __init__(self, action: Callable[[Any], None]) -> None:
        self._action = action

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != DEVICE_TESTS:
            return None
        self.remove()
        spec = importlib.util.find_spec(name)
        loader: Any = spec and spec.loader
        if getattr(loader, "name", None) == name:  # Any other loader is shared with other modules.
            execute = loader.exec_module

            def execute_and_act(module: Any) -> None:
                execute(module)
                self._action(module)

            loader.exec_module = execute_and_act
        return spec
