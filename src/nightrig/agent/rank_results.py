"""Corrects a test's result by what its ranks did, which the test's own process often does not know."""

from __future__ import annotations

import re

from nightrig.agent.context import AttemptContext
from nightrig.agent.events import FAILING, Result
from nightrig.agent.process import Process
from nightrig.agent.text import clipped

_TIMED_OUT = re.compile(r"(?i)\btimed out\b|(?:operation|wait) timeout")
_CHIPS = r"(?:[cgnhx]pus?|devices?|accelerators?|chips?|cards?)"
_HOW_MANY = r"(?:not enough|too few|insufficient|multiple|(?:more than|only) (?:one|1)|(?:[2-9]|16)\+?|two)"
_TOO_FEW_CHIPS = re.compile(
    rf"(?i)\bmulti[-_ ]?{_CHIPS}\b|\bworld[-_ ]?size\b"
    rf"|(?<![\w.]){_HOW_MANY} (?:or more )?(?:\w+ )?{_CHIPS}\b(?! memory)"
)
_OPT_OUT = "A suite that means this sets `uses_collectives: false`."


def in_light_of_ranks(context: AttemptContext, process: Process, result: Result, output: str) -> Result:
    """Returns the result with the rank that crashed or hung, or as a failure if it avoided the chips.

    The crashes of the test's child processes must be recorded already.
    """
    has_failed, is_strict = result.outcome in FAILING, context.order.uses_collectives
    # PyTorch's MultiProcessTestCase passes if rank 0 does, however another rank ended.
    found = context.crashes.rank_crash if has_failed or is_strict else None
    outcome, cause = "crashed", ""
    if has_failed and not found and _ran_out_of_time(result, "" if process.is_runner else output):
        found = context.crashes.examine_hung_ranks(process, result.id, output)
        outcome, cause = "timeout", "stopped at the suite's own time limit; "
    if found:
        message = f"{cause}{found.ranks}\n{result.message}".strip()
        detail = f"{result.detail}\n\n{found.python_stack}".strip()
        result = result._replace(outcome=outcome, message=message, detail=detail, crash=found.crash)
        return result._replace(output=result.output or output)
    if is_strict and (message := _avoided_the_chips(context, result)):
        return result._replace(outcome="failed", message=message, detail=_OPT_OUT, output=output)
    return result


def unless_skipped_for_chips(context: AttemptContext, result: Result) -> Result:
    """Checks only the reason of a skip. This is for a file or a JUnit case, whose ranks are not known."""
    is_checked = context.order.uses_collectives and result.outcome == "skipped"
    if is_checked and (message := skipped_for_chips(result.message)):
        return result._replace(outcome="failed", message=message, detail=_OPT_OUT)
    return result


def _ran_out_of_time(result: Result, output: str) -> bool:
    return result.outcome == "timeout" or bool(_TIMED_OUT.search(f"{result.message}\n{output}"))


def _avoided_the_chips(context: AttemptContext, result: Result) -> str:
    if result.outcome in ("passed", "xpassed") and result.ran and (fallback := context.ranks.fallback()):
        used, own = fallback
        return f"the ranks fell back to {used}, and never used {own or 'the collectives of the device'}"
    if result.outcome == "skipped":
        return skipped_for_chips(result.message) or skipped_for_chips(context.ranks.skip_reason())
    return ""


def skipped_for_chips(reason: str) -> str:
    """Returns a failure's message if a skip's reason is the number of chips, or else an empty string."""
    return f"skipped for too few chips: {clipped(reason, 500)}" if _TOO_FEW_CHIPS.search(reason) else ""
