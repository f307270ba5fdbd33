"""Reads a JUnit file, one case at a time: what a suite's command wrote, or what `report` is given."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from nightrig.agent.events import FAILING, Result
from nightrig.agent.runners.identity import Distinct
from nightrig.agent.text import clipped

TYPE_PREFIX = "nightrig."
"""Starts the `type` of a result in our own JUnit files; the exact outcome follows."""
XPASSED = "nightrig: passed, though expected to fail"

_FAILING = (*FAILING, "not_run")
_SUITES = ("testsuites", "testsuite")
_LAST_TRY = {"error": "error", "failure": "failed", "skipped": "skipped"}
"""The first that a case has decides."""
_EARLIER_TRIES = {
    "flakyFailure": "failed",
    "flakyError": "error",
    "rerunFailure": "failed",
    "rerunError": "error",
}
_OWN_TYPES = {TYPE_PREFIX + outcome: outcome for outcome in (*_FAILING, "skipped", "xfailed")}
_TEXT = 16_000
_DEPTH = 200


class UnusableJUnit(Exception):
    pass


class HiddenFailures(UnusableJUnit):
    """The file is whole, and claims failures that none of its cases shows."""


def read_cases(path: Path, prefix: str = "") -> Iterator[Result]:
    """Each try of each case. The whole cases of a file that is cut short still count, before the error."""
    try:
        yield from _cases(path, prefix)
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as error:
        raise UnusableJUnit(f"cannot be read as JUnit XML: {error}") from None


def _cases(path: Path, prefix: str) -> Iterator[Result]:
    distinct = Distinct()
    open_elements: list[ElementTree.Element] = []
    claimed = found = 0
    with path.open("rb") as file:
        for edge, element in ElementTree.iterparse(file, ("start", "end")):
            if edge == "start":
                element.tag = element.tag.rpartition("}")[2]
                _check_place(element, len(open_elements))
                open_elements.append(element)
                continue
            open_elements.pop()
            if element.tag == "testcase":
                tries = _tries(distinct(prefix + _id(element, open_elements[-1])), element)
                found += tries[-1].outcome in _FAILING
                yield from tries
                element.clear()
            elif element.tag in _SUITES:
                claimed = max(claimed, _claimed(element))
                element.clear()
    if claimed and not found:
        raise HiddenFailures(f"reports {claimed} failure{'s' * (claimed > 1)}, and has no case that failed")


def _check_place(element: ElementTree.Element, depth: int) -> None:
    if not depth and element.tag not in _SUITES:
        raise ValueError(f"it starts with <{element.tag}>, not <testsuites> or <testsuite>")
    if depth > _DEPTH:
        raise ValueError(f"it nests more than {_DEPTH} elements deep")


def _claimed(suite: ElementTree.Element) -> int:
    """Some tools put a fault of the whole suite in its header, or beside its cases."""
    header = math.ceil(_number(suite.get("failures", ""))) + math.ceil(_number(suite.get("errors", "")))
    return header or sum(child.tag in ("error", "failure") for child in suite)


def _id(case: ElementTree.Element, suite: ElementTree.Element) -> str:
    names = case.get("classname") or suite.get("name"), case.get("name") or "(unnamed)"
    return "::".join(filter(None, names))


def _tries(test: str, case: ElementTree.Element) -> list[Result]:
    earlier = [
        _result(test, _EARLIER_TRIES[child.tag], child, child)
        for child in case
        if child.tag in _EARLIER_TRIES
    ]
    for tag, outcome in _LAST_TRY.items():
        if (child := case.find(tag)) is not None:
            return [*earlier, _result(test, outcome, child, case)]
    seconds = _number(case.get("time", ""))
    if not case.get("name"):
        return [Result(test, "error", seconds, "a case without a name: its runner was stopped in this test")]
    if case.get("status") in ("disabled", "notrun"):
        return [Result(test, "skipped", seconds, "disabled")]
    xpassed = case.findtext("system-out", "").startswith(XPASSED)
    return [*earlier, Result(test, "xpassed" if xpassed else "passed", seconds)]


def _result(test: str, outcome: str, element: ElementTree.Element, case: ElementTree.Element) -> Result:
    kind = element.get("type", "")
    exact = "xfailed" if kind == "pytest.xfail" else _OWN_TYPES.get(kind, outcome)
    if exact in _FAILING or outcome == "skipped":
        outcome = exact
    detail = element.findtext("stackTrace") or element.text or ""
    output = case.findtext("system-out", "") + case.findtext("system-err", "") if outcome in _FAILING else ""
    message = element.get("message") or detail.strip().partition("\n")[0]
    seconds = _number(case.get("time", ""))
    return Result(
        test, outcome, seconds, clipped(message, _TEXT), clipped(detail, _TEXT), clipped(output, _TEXT)
    )


def _number(text: str) -> float:
    try:
        number = float(text.replace(",", "") if "." in text else text)
    except ValueError:
        return 0
    return number if 0 < number < 1e12 else 0
