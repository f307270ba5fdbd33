"""Writes JUnit XML in the schema of Jenkins's xUnit plugin, in slices so that it needs little memory."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.sax.saxutils import quoteattr

import junitparser
from junitparser import xunit2
from msgspec.structs import replace

from nightrig.agent.junit import TYPE_PREFIX, XPASSED
from nightrig.report import findings
from nightrig.report.explanations import explanation_lines
from nightrig.report.text import ends, label, readable, visible
from nightrig.values.events import Result
from nightrig.values.result import CHECK_PREFIX, FAILING, JobResult, RunResult, TestResult

_MARKUP = re.compile(r'[&<>"]')
_BATCH = 5000


def render(run: RunResult, folder: Path) -> Iterator[bytes]:
    """Yields the run's `junit.xml`. A run that is not green always has a red case."""
    jobs = run.jobs
    if run.cancelled or (run.verdict != "pass" and all(job.verdict == "pass" for job in jobs)):
        reasons = ("the run was cancelled",) if run.cancelled else run.notes
        jobs += (JobResult("nightrig", {}, "error", reasons=reasons),)
    return _document(run.id, jobs)


def of_job(job: JobResult) -> Iterator[bytes]:
    return _document(job.id, [job])


def _document(name: str, jobs: Sequence[JobResult]) -> Iterator[bytes]:
    counts = [Counter(map(_kind, job.tests)) for job in jobs]
    extras = [_job_error(job, own) for job, own in zip(jobs, counts, strict=True)]
    for own, extra in zip(counts, extras, strict=True):
        own["errors"] += len(extra)
    for job, own, extra in zip(jobs, counts, extras, strict=True):
        if job.coverage:  # A reader shows no properties, so a skipped case says that tests were left out.
            extra.append(
                TestResult(f"{CHECK_PREFIX}coverage", "skipped", findings.coverage_text([job.coverage]))
            )
            own["skipped"] += 1
    totals = _totals(name, sum(counts, Counter[str]()), sum(job.duration for job in jobs))
    yield f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {totals}>\n'.encode()
    for job, own, extra in zip(jobs, counts, extras, strict=True):
        yield f'<testsuite {_totals(job.id, own, job.duration)} skipped="{own["skipped"]}">\n'.encode()
        yield _properties(job).encode()
        for start in range(0, len(job.tests), _BATCH):
            yield _cases(job, job.tests[start : start + _BATCH]).encode()
        yield f"{_cases(job, extra)}{_stray_crashes(job)}</testsuite>\n".encode()
    yield b"</testsuites>\n"


def _stray_crashes(job: JobResult) -> str:
    """Returns the suite's `system-err`, with the crashes that no failed case shows."""
    crashes = findings.view(job).stray_crashes if job.crashes else []
    if not crashes:
        return ""
    texts = ["\n".join([findings.crash_line(c), c.python_stack, c.native_stack]).strip() for c in crashes]
    return _xml(junitparser.SystemErr(readable(ends("\n\n".join(texts), 100_000))))


def _kind(test: TestResult) -> str:
    if test.outcome in FAILING and test.status != "known":
        return "failures" if test.outcome == "failed" else "errors"
    return "passed" if test.outcome in ("passed", "xpassed", "flaky") else "skipped"


def _job_error(job: JobResult, counts: Counter[str]) -> list[TestResult]:
    """Returns a case for the job's own faults, because JUnit readers show only cases."""
    if job.verdict == "pass" or (not job.reasons and (counts["failures"] or counts["errors"])):
        return []
    reasons = job.reasons or ("the job did not pass",)
    return [TestResult(f"{CHECK_PREFIX}job", "error", reasons[0], detail="\n".join(reasons))]


def _totals(name: str, counts: Counter[str], seconds: float) -> str:
    return (
        f'name={quoteattr(label(name))} tests="{counts.total()}" failures="{counts["failures"]}" '
        f'errors="{counts["errors"]}" time="{_seconds(seconds):.3f}"'
    )


def _seconds(seconds: float) -> float:
    return seconds if 0 < seconds < math.inf else 0


def _properties(job: JobResult) -> str:
    known = {
        **job.facts,
        **job.axes,
        "verdict": job.verdict,
        **({"simulated": "true"} if job.simulated else {}),
        **({"coverage": f"{job.coverage.covered}/{job.coverage.total}"} if job.coverage else {}),
    }
    properties = junitparser.Properties()  # type: ignore[no-untyped-call]
    for name, value in known.items():
        properties.add_property(junitparser.Property(label(name), label(value)))
    return _xml(properties)


def _cases(job: JobResult, tests: Sequence[TestResult]) -> str:
    # Readers tell cases apart by class and name alone, and Jenkins splits the class at its last dot.
    prefix = label(job.id).replace(".", "_")
    explained = {each.test: each for each in job.explanations}
    classes: dict[str, tuple[str, str]] = {}
    lines = []
    for test in tests:
        path, bracket, parameters = test.id.partition("[")
        scope, _, name = path.rpartition("::")
        name = visible(name + bracket + parameters) or "(unnamed)"
        if scope not in classes:
            classname = f"{prefix}.{_dotted(scope)}" if scope else prefix
            classes[scope] = classname, quoteattr(classname)
        classname, quoted = classes[scope]
        if test.outcome == "passed":
            # Nearly all cases are these, and building an element for one takes five times as long.
            name = f'"{name}"' if name.isprintable() and not _MARKUP.search(name) else quoteattr(name)
            lines.append(
                f'<testcase name={name} classname={quoted} time="{_seconds(test.duration):.3f}" />\n'
            )
        else:
            if test.id in explained:
                why = "\n".join(explanation_lines(explained[test.id]))
                test = replace(test, detail=f"{test.detail}\n\nExplained: {why}".lstrip())
            lines.append(_xml(_case(test, name, classname)))
    return "".join(lines)


def _dotted(scope: str) -> str:
    file, separator, classes = scope.partition("::")
    return visible(file.removesuffix(".py").replace("/", ".") + (separator + classes).replace("::", "."))


def _case(test: TestResult, name: str, classname: str) -> junitparser.TestCase:
    case = junitparser.TestCase(name, classname, round(min(_seconds(test.duration), 1e15), 3))
    last = [] if test.outcome in ("flaky", "xpassed") else [_result(test)]
    for element in (*last, *(_earlier(each, flaky=test.outcome == "flaky") for each in test.earlier)):
        case.append(element)  # type: ignore[no-untyped-call]
    output = f"{XPASSED}\n{test.output}" if test.outcome == "xpassed" else test.output
    if output:
        case.system_out = readable(output)
    return case


def _result(test: TestResult) -> junitparser.Element:
    kind = {"failures": junitparser.Failure, "errors": junitparser.Error}.get(
        _kind(test), junitparser.Skipped
    )
    message = test.message
    if test.status == "known":
        message = f"known failure ({test.reason}): {message}" if test.reason else f"known failure: {message}"
    elif test.was:
        message = f"was {test.was}, now {test.outcome}: {message}"
    result = kind(readable(message), TYPE_PREFIX + test.outcome)
    result.text = readable(test.detail)
    return result


def _earlier(result: Result, *, flaky: bool) -> junitparser.Element:
    """Returns Maven Surefire's element for a try before the last."""
    failure, error = (
        (xunit2.FlakyFailure, xunit2.FlakyError) if flaky else (xunit2.RerunFailure, xunit2.RerunError)
    )
    element = (failure if result.outcome == "failed" else error)(
        readable(result.message), TYPE_PREFIX + result.outcome
    )
    element.stack_trace = readable(result.detail)
    if result.output:
        element.system_out = readable(result.output)
    return element


def _xml(element: junitparser.Element) -> str:
    # `Element.tostring` sets up an encoder for each call, and adds a declaration.
    return ElementTree.tostring(element._elem, encoding="unicode") + "\n"
