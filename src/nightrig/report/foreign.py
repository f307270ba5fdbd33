"""Another tool's JUnit file as the events of one job. What cannot be read in full is never green."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import cast, get_args
from xml.etree import ElementTree

from nightrig.agent.naming import Distinct
from nightrig.report.junit import TYPE_PREFIX, XPASSED
from nightrig.report.text import counted, ends, headline
from nightrig.values.base import digest
from nightrig.values.events import Begin, Collected, End, Event, Exit, Problem, Result, TryOutcome
from nightrig.values.result import FAILING

_SUITES = ("testsuites", "testsuite")
_LAST_TRY: dict[str, TryOutcome] = {"error": "error", "failure": "failed", "skipped": "skipped"}
"""The first that a case has decides."""
_EARLIER_TRIES: dict[str, TryOutcome] = {
    "flakyFailure": "failed",
    "flakyError": "error",
    "rerunFailure": "failed",
    "rerunError": "error",
}
_OWN_TYPES = {TYPE_PREFIX + outcome: cast(TryOutcome, outcome) for outcome in get_args(TryOutcome)}
_TEXT = 16_000
_DEPTH = 200


def read_junit(path: Path) -> list[Event]:
    """The whole cases of a file that is cut short still count."""
    events: list[Event] = []
    error = ""
    try:
        events.extend(_events(path))
    except (OSError, ElementTree.ParseError, LookupError, ValueError) as cause:
        error = f"{path.name} cannot be read as JUnit XML: {cause}"
    tests = tuple(dict.fromkeys(event.id for event in events if isinstance(event, Result)))
    ending = [Exit(error=error)] if error else [End(), Exit()]
    return [Begin(attempt="junit"), Collected(tests, len(tests), digest(tests)), *events, *ending]


def _events(path: Path) -> Iterator[Result | Problem]:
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
                tries = _tries(distinct(_id(element, open_elements[-1])), element)
                found += tries[-1].outcome in FAILING
                yield from tries
                element.clear()
            elif element.tag in _SUITES:
                claimed = max(claimed, _claimed(element))
                element.clear()
    if claimed and not found:
        yield Problem(f"{path.name} reports {counted(claimed, 'failure')}, and has no case that failed")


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


def _result(
    test: str, outcome: TryOutcome, element: ElementTree.Element, case: ElementTree.Element
) -> Result:
    kind = element.get("type", "")
    exact = "xfailed" if kind == "pytest.xfail" else _OWN_TYPES.get(kind, outcome)
    if exact in FAILING or outcome == "skipped":
        outcome = exact
    detail = element.findtext("stackTrace") or element.text or ""
    output = case.findtext("system-out", "") + case.findtext("system-err", "") if outcome in FAILING else ""
    message = element.get("message") or headline(detail)
    seconds = _number(case.get("time", ""))
    return Result(test, outcome, seconds, ends(message, _TEXT), ends(detail, _TEXT), ends(output, _TEXT))


def _number(text: str) -> float:
    try:
        number = float(text.replace(",", "") if "." in text else text)
    except ValueError:
        return 0
    return number if 0 < number < 1e12 else 0
