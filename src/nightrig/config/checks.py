"""Rules for suites and profiles that their types cannot express."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from nightrig.config.yamlfile import Document
from nightrig.errors import suggest
from nightrig.templates import RUNNERS
from nightrig.values.device import Device
from nightrig.values.suite import Command, Env, Source, Suite, Variation


def check_suite(suite: Suite, document: Document, devices: list[str]) -> None:
    if not _runners(suite):
        raise document.error("a suite needs one of `pytest`, `unittest` and `commands`")
    _check_tests(suite, document)
    for name, change in suite.by_device.items():
        if name not in (known := [*devices, "accelerator"]):
            raise document.error(f"no device {name!r}; {suggest(name, known)}", "by_device", name)
        _check_tests(change, document, "by_device", name)
    if suite.source:
        _check_source(suite.source, document)
    cwd = PurePosixPath(suite.cwd)
    if cwd.is_absolute() or ".." in cwd.parts:
        raise document.error("`cwd` is a folder inside the source, such as `.` or `tests`", "cwd")


def check_device(device: Device, document: Document) -> None:
    if not re.fullmatch(r"[a-z_][a-z0-9_]*", device.type):
        raise document.error("a profile needs `type`: torch's name for the device, such as npu", "type")
    _check_env(device.env, document, "env")
    _check_env(device.cpu_env, document, "cpu_env")


def _runners(tests: Suite | Variation) -> list[str]:
    return [runner for runner in RUNNERS if getattr(tests, runner) is not None]


def _check_tests(tests: Suite | Variation, document: Document, *path: str) -> None:
    if len(runners := _runners(tests)) > 1:
        problem = f"`{runners[0]}` and `{runners[1]}` cannot both be set: make two suites"
        raise document.error(problem, *path, runners[1])
    for runner, arguments in (("pytest", tests.pytest), ("unittest", tests.unittest)):
        if arguments and len(arguments) == 1 and re.search(r"^[^\[]*\s--?[a-z]", arguments[0]):
            problem = f"`{runner}` takes a list, with each argument on its own: [tests, -k, forward]"
            raise document.error(problem, *path, runner)
    _check_env(tests.env, document, *path, "env")
    _check_patterns(tests.expect or (), document, *path, "expect")
    for name, command in (tests.commands or {}).items():
        command = Command(command) if isinstance(command, str) else command
        if not command.run.strip():
            raise document.error(f"the command {name!r} is empty", *path, "commands", name)
        _check_patterns(command.expect, document, *path, "commands", name, "expect")


def _check_env(env: Env, document: Document, *path: str) -> None:
    for name, value in env.items():
        if not re.fullmatch(r"[^=\s\0]+", name):
            raise document.error(f"{name!r} is not a variable's name: write `NAME: value`", *path, name)
        if "${{" in (value or ""):
            raise document.error("write {{ name }}, without the $ of GitHub's expressions", *path, name)


def _check_patterns(patterns: Iterable[str], document: Document, *path: str) -> None:
    for index, pattern in enumerate(patterns):
        try:
            re.compile(pattern)
        except re.error as error:
            problem = f"{pattern!r} is not a regular expression ({error}): put \\ before a literal ( [ or *"
            raise document.error(problem, *path, index) from None


def _check_source(source: Source, document: Document) -> None:
    if sum(map(bool, (source.git, source.pypi, source.path))) != 1:
        raise document.error("`source` needs exactly one of `git`, `pypi` and `path`", "source")
    if source.ref and not source.git:
        raise document.error("`ref` goes with `git`; pin a package as `pypi: NAME==VERSION`", "source", "ref")
