"""Reads the JUnit file that a command wrote, one case at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from nightrig.agent.events import FAILING, Result
from nightrig.agent.naming import Distinct
from nightrig.agent.text import DETAIL_LIMIT, clipped, last_line

_OUTCOMES = {"error": "error", "failure": "failed", "skipped": "skipped"}


class UnusableJUnit(Exception):
    pass


def read_cases(path: Path, command: str) -> Iterator[Result]:
    """The whole cases of a file that is cut short still count, before the error."""
    distinct, count = Distinct(), 0
    if not path.is_file():
        raise UnusableJUnit("was not written")
    try:
        for _, element in ElementTree.iterparse(path):
            if element.tag == "testcase":
                count += 1
                names = (command, element.get("classname"), element.get("name") or "(unnamed)")
                yield _result(distinct("::".join(filter(None, names))), element)
                element.clear()
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise UnusableJUnit(f"cannot be read: {error}") from None
    if not count:
        raise UnusableJUnit("holds no test case")


def _result(test: str, case: ElementTree.Element) -> Result:
    duration = _seconds(case.get("time", ""))
    for tag, outcome in _OUTCOMES.items():
        found = case.findall(tag)
        if found:
            detail = "\n".join(entry.text or "" for entry in found)
            if found[0].get("type") == "pytest.xfail":
                outcome = "xfailed"
            printed = case.findtext("system-out", "") + case.findtext("system-err", "")
            output = clipped(printed, DETAIL_LIMIT) if outcome in FAILING else ""
            return Result(
                test, outcome, duration, found[0].get("message") or last_line(detail), detail, output
            )
    if not case.get("name"):
        return Result(test, "error", message="a case without a name: its runner was stopped in this test")
    if case.get("status") in ("notrun", "disabled"):
        return Result(test, "skipped", message="disabled")
    return Result(test, "passed", duration)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        return 0
    return seconds if math.isfinite(seconds) and seconds > 0 else 0
