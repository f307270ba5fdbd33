"""Reads a JUnit file: one that a suite's command wrote, or one that is given to `nightrig report`.

JUnit XML has no standard, so each writer has a dialect. Every `testcase` counts once, at any depth. `error`
decides before `failure`, `failure` before `skipped`, and these before the `status` and `result` attributes.

Some failures never reach the file: CTest's failed tries under `--repeat`, a failure in GoogleTest's
`SetUpTestSuite` or `TearDownTestSuite`, and the tests that pytest leaves out after `-x`. nightrig's own files
carry no baseline, so a known failure in them reads as new.
"""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element, ParseError, iterparse

from nightrig.agent.events import FAILING, Result
from nightrig.agent.runners.identity import PRINTED_ADDRESS, Distinct
from nightrig.agent.text import clipped, last_line

TYPE_PREFIX = "nightrig."
"""In our own JUnit files, the `type` of a result is this prefix and then the exact outcome."""
XPASSED = "nightrig: passed, though expected to fail"
FAILED_OR_NOT_RUN = (*FAILING, "not_run")

_TEXT_LIMIT = 16_000
_DEPTH_LIMIT = 200
_SUITE_TAGS = ("testsuites", "testsuite")
_FAILURE_TAGS = {"error": "error", "failure": "failed"}
_FLAKY_TAGS = {"flakyFailure": "failed", "flakyError": "error"}
"""Surefire's failed tries of a test that passed in the end."""
_RERUN_TAGS = {"rerunFailure": "failed", "rerunError": "error"}
"""Surefire's further tries of a test that never passed."""
_OTHER_TRY_TAGS = {**_FLAKY_TAGS, **_RERUN_TAGS}
_TYPES = {TYPE_PREFIX + outcome: outcome for outcome in (*FAILED_OR_NOT_RUN, "skipped", "xfailed")}
_TYPES["pytest.xfail"] = "xfailed"
_STATUSES = {
    **dict.fromkeys(("fail", "failed", "failure"), "failed"),
    **dict.fromkeys(("error", "interrupted", "cancelled"), "error"),
    **dict.fromkeys(("disabled", "notrun", "suppressed", "filtered", "skip", "skipped"), "skipped"),
}
"""What a case's `status` or `result` attribute means, when the case has no element that says more."""
_CTEST_FAILURES = {
    "Timeout": "timeout",
    **dict.fromkeys(("SEGFAULT", "ILLEGAL", "NUMERICAL", "Subprocess aborted"), "crashed"),
    **dict.fromkeys(("Subprocess killed", "Bus error"), "crashed"),
}
_PYTEST_TEARDOWN = ("failed on teardown with", "test teardown failure")
_PYTEST_BEFORE_TEST = ("collection failure", "failed on setup with", "test setup failure")
_GOOGLETEST_LOCATION = re.compile(r"\A[^\n]*(:\d+|unknown file)\n(?=.)")
_GOOGLETEST_NEVER_STARTED = re.compile(r"(1970-01-01|1969-12-31)T\d\d:\d\d:00(\.000)?")
"""A start time of zero, in any time zone."""

_Tries = list[Result]
"""The tries of one case, in order."""


class JUnitFile(NamedTuple):
    results: list[Result]
    """Each try of each case. A file that is cut short still gives its complete cases."""
    problem: str
    """Why the file cannot be trusted, as words that follow its name. Empty if it can."""
    readable: bool
    """True if the XML was read to its end."""


def read_junit_file(path: Path, prefix: str = "", unique: Distinct | None = None) -> JUnitFile:
    """Reads the file, and puts `prefix` before each id. Files that share `unique` never share an id."""
    parser, readable = _Parser(), True
    try:
        parser.parse(path)
    except (OSError, ParseError, LookupError, ValueError) as error:
        parser.problem, readable = f"cannot be read as JUnit XML: {error}", False
    unique = unique or Distinct()
    results = []
    for tries in parser.cases:
        test = unique(prefix + PRINTED_ADDRESS.sub("", tries[0].id))
        results += [result._replace(id=test) for result in tries]
    return JUnitFile(results, parser.problem, readable)


class _Parser:
    """Reads one case at a time, and checks each suite's header against the cases in it."""

    def __init__(self) -> None:
        self.cases: list[_Tries] = []
        self.problem = ""
        self._failures = 0
        self._total_counts_cases = True

    def parse(self, path: Path) -> None:
        parents: list[Element] = []
        suite_starts: list[tuple[int, int]] = []
        with path.open("rb") as file:
            for edge, element in iterparse(file, ("start", "end")):
                if edge == "start":
                    element.tag = element.tag.rpartition("}")[2]
                    _check_depth(element, len(parents))
                    parents.append(element)
                    if element.tag in _SUITE_TAGS:
                        suite_starts.append((len(self.cases), self._failures))
                    continue
                parents.pop()
                if element.tag == "testcase":
                    self._end_case(element, parents[-1])
                    element.clear()
                elif element.tag in _SUITE_TAGS:
                    self._end_suite(element, parents[0] if parents else element, *suite_starts.pop())
                    element.clear()

    def _end_case(self, case: Element, suite: Element) -> None:
        names = case.get("classname") or suite.get("name"), case.get("name") or "(unnamed)"
        tries = _tries("::".join(filter(None, names)), case)
        self.cases.append(tries)
        if len(tries) > 1:
            self._total_counts_cases = False  # Surefire counts every try in `tests`.
        # A header may count failed cases, failed tries or failed assertions.
        elements = sum(child.tag in _FAILURE_TAGS or child.tag in _OTHER_TRY_TAGS for child in case)
        self._failures += elements or tries[-1].outcome in FAILED_OR_NOT_RUN

    def _end_suite(self, suite: Element, root: Element, first_case: int, earlier_failures: int) -> None:
        from_pytest = suite.tag == "testsuite" and (
            suite.get("name") == "pytest" or root.get("name") == "pytest tests"
        )
        # In `tests`, pytest also counts subtests, and Catch2 and doctest count assertions.
        if from_pytest or suite.get("hostname") == "tbd" or "doctest_version" in suite.attrib:
            self._total_counts_cases = False
        if not self.problem:
            cases, failures = len(self.cases) - first_case, self._failures - earlier_failures
            self.problem = self._disagreement(suite, cases, failures)
        if from_pytest:
            self.cases[first_case:] = _join_pytest_cases(self.cases[first_case:], _count(suite, "tests"))

    def _disagreement(self, suite: Element, cases: int, failures: int) -> str:
        """Describes a failure or a test that the suite reports and that none of its cases shows."""
        where = f" in the suite {suite.get('name')!r}" if suite.get("name") else ""
        for child in suite:
            if child.tag in _FAILURE_TAGS:
                return f"reports an error{where} that belongs to no case: {last_line(_message(child))}"
        claimed = _count(suite, "failures") + _count(suite, "errors")
        if claimed > failures:
            return f"counts {claimed} failure(s){where}, but its cases show {failures}"
        executed = _count(suite, "tests") - _count(suite, "skipped") - _count(suite, "disabled")
        if executed > cases and (self._total_counts_cases or not cases):
            return f"counts {_count(suite, 'tests')} test(s){where}, but lists {cases}"
        return ""


def _check_depth(element: Element, depth: int) -> None:
    if depth == 0 and element.tag not in _SUITE_TAGS:
        raise ValueError(f"it starts with <{element.tag}>, not <testsuites> or <testsuite>")
    if depth > _DEPTH_LIMIT:
        raise ValueError(f"it nests more than {_DEPTH_LIMIT} elements deep")


def _join_pytest_cases(cases: list[_Tries], total: int) -> list[_Tries]:
    """Joins the cases that pytest writes for a single test.

    A failed test gets a second case if its teardown fails too. Each try that pytest-rerunfailures repeats
    is written as if it had passed, and is left out of the header's total.
    """
    may_have_reruns = total != len(cases)
    joined: list[_Tries] = []
    latest: dict[str, _Tries] = {}
    for tries in cases:
        result = tries[-1]
        before = latest.get(result.id)
        if before and before[-1].outcome == "failed" and result.teardown:
            detail = f"{before[-1].detail}\n\n{result.detail}"
            before[-1] = before[-1]._replace(teardown=result.teardown, detail=detail)
        elif before and before[-1].outcome == "passed" and may_have_reruns:
            if result.outcome in FAILING:
                before.clear()  # Only the last try says what the failure is.
            else:
                message = "this try failed and was repeated; pytest's JUnit file does not say why it failed"
                before[-1] = before[-1]._replace(outcome="failed", message=message)
            before += tries
        else:
            joined.append(tries)
            latest[result.id] = tries
    return joined


def _tries(test: str, case: Element) -> _Tries:
    others = [child for child in case if child.tag in _OTHER_TRY_TAGS]
    tries = [_from_element(test, _OTHER_TRY_TAGS[child.tag], child, child) for child in others]
    last = _failure(test, case) or _skip(test, case) or _from_attributes(test, case)
    if last.outcome == "passed" and others and all(child.tag in _RERUN_TAGS for child in others):
        return tries
    return [*tries, last]


def _failure(test: str, case: Element) -> Result | None:
    """Returns the result of a case that has `error` or `failure` elements. An error decides first."""
    elements = case.findall("error") + case.findall("failure")
    if not elements:
        return None
    result = _from_element(test, _FAILURE_TAGS[elements[0].tag], elements[0], case)
    if case.get("status") == "fail":
        result = result._replace(outcome=_CTEST_FAILURES.get(result.message, result.outcome))
    if len(elements) > 1:
        detail = "\n\n".join(element.text or _message(element) for element in elements)
        message = f"{result.message} (and {len(elements) - 1} more)"
        result = result._replace(message=message, detail=clipped(detail, _TEXT_LIMIT))
    teardowns = [text for text in map(_message, elements) if text.startswith(_PYTEST_TEARDOWN)]
    never_started = result.outcome == "error" and result.message.startswith(_PYTEST_BEFORE_TEST)
    return result._replace(teardown=teardowns[0] if teardowns else "", ran=not never_started)


def _skip(test: str, case: Element) -> Result | None:
    """Returns the result of a case that has a `skipped` element."""
    element = case.find("skipped")
    if element is None:
        return None
    reason = element.get("message", "")
    from_ctest = case.get("status") == "notrun" and "result" not in case.attrib
    if from_ctest and reason and not reason.startswith(("SKIP_", "Disabled")):
        # CTest fails a test that it could not start, and yet writes it as skipped.
        return _from_element(test, "error", element, case)._replace(ran=False)
    result = _from_element(test, "skipped", element, case)
    return result._replace(ran=not (result.outcome == "xfailed" and reason.startswith("[NOTRUN]")))


def _from_attributes(test: str, case: Element) -> Result:
    """Returns the result of a case that has no element for its outcome."""
    seconds = _number(case.get("time", ""))
    if not case.get("name"):
        return Result(test, "error", seconds, "a case without a name: its runner was stopped in this test")
    for attribute in ("result", "status"):
        word = case.get(attribute, "").lower()
        if word in _STATUSES:
            return Result(test, _STATUSES[word], seconds, f"its {attribute} is `{word}`")
    if "result" in case.attrib and _GOOGLETEST_NEVER_STARTED.fullmatch(case.get("timestamp", "")):
        return Result(test, "skipped", message="GoogleTest never started it")
    if "line" in case.attrib and case.attrib.keys().isdisjoint(("classname", "status", "time")):
        return Result(test, "not_run", message="the file only lists this test, as --gtest_list_tests does")
    xpassed = case.findtext("system-out", "").startswith(XPASSED)
    return Result(test, "xpassed" if xpassed else "passed", seconds)


def _from_element(test: str, outcome: str, element: Element, case: Element) -> Result:
    exact = _TYPES.get(element.get("type", ""), outcome)
    # A `type` can make the outcome more exact, but can never turn a failure into a skip.
    if exact in FAILED_OR_NOT_RUN or outcome == "skipped":
        outcome = exact
    output = ""
    if outcome in FAILED_OR_NOT_RUN:
        output = case.findtext("system-out", "") + case.findtext("system-err", "")
    message = _message(element) or last_line(output)
    if "result" in case.attrib:
        message = _GOOGLETEST_LOCATION.sub("", message)
    seconds = _number(case.get("time", ""))
    detail = clipped(_stack_trace(element), _TEXT_LIMIT)
    return Result(test, outcome, seconds, message, detail, clipped(output, _TEXT_LIMIT))


def _stack_trace(element: Element) -> str:
    return element.findtext("stackTrace") or element.text or ""


def _message(element: Element) -> str:
    message = element.get("message") or _stack_trace(element).strip().partition("\n")[0]
    return clipped(message, _TEXT_LIMIT)


def _count(suite: Element, attribute: str) -> int:
    return math.ceil(_number(suite.get(attribute, "")))


def _number(text: str) -> float:
    """Reads a number such as `1,234.5`. Returns 0 for anything that cannot be a count or a duration."""
    try:
        number = float(text.replace(",", "") if "." in text else text)
    except ValueError:
        return 0
    return number if 0 < number < 1e12 else 0
