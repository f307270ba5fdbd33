"""Asks the questions about one failed test, in order, and stops at the first answer.

It starts no process itself: a function that runs a `Trial` is given to it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nightrig.explain.operator_search import UNSTEADY, Conclusion, OperatorSearch
from nightrig.explain.subsets import minimal_subset
from nightrig.explain.trials import Trial, TrialResult
from nightrig.report.text import headline
from nightrig.repro.probes import STEADY_TRIES
from nightrig.values.explanation import BUGS, Explanation, ExplanationKind

RATE_TRIES = 10
"""How many tries measure the rate of a flaky test, or show that a failure does not come back."""
MAX_PREDECESSORS = 8
"""The search stops when a failure needs more earlier tests and files than this."""
_NAMED_PREDECESSORS = 3
_VANISHES = (
    "The failure vanishes when the test is watched, so it is likely a race: watching waits for the device "
    "after an operator. On a lazy device, it can also be a fault in how operators are fused."
)


@dataclass(frozen=True)
class RecordedFailure:
    """What the recorded run says about the test."""

    test: str
    outcome: str = "failed"
    on_accelerator: bool = True
    earlier_tests: Sequence[str] = ()
    other_files: Sequence[str] = ()
    """The other test files, which the recorded process had imported."""


class Inquiry:
    """Explains one failure."""

    def __init__(self, failure: RecordedFailure, run_trial: Callable[[Trial], TrialResult]) -> None:
        self._failure = failure
        self._run_trial = run_trial
        self._operators = OperatorSearch(self._run, failure.outcome)
        self._runs = 0
        self._alone: list[TrialResult] = []
        self._ruled_out: list[str] = []
        self._eager: Literal["", "passes", "fails"] = ""

    def explain(self) -> Explanation:
        if self._try_alone(1)[0].kind != "same":
            return self._explain_unsteady()
        self._ruled_out.append("the order of the tests: it fails alone")
        if not self._failure.on_accelerator:
            summary = "The job runs on the CPU, and the test fails there every time."
            return self._if_flaky() or self._found("cpu_too", summary)
        if self._operators.passes():
            return self._if_flaky() or self._explain_vanishing()
        on_cpu = self._run(Trial(on_cpu=True))
        if on_cpu.kind == "same":
            if flaky := self._if_flaky():
                return flaky
            if self._run(Trial(on_cpu=True)).kind == "same":
                return self._found("cpu_too", "The test fails in the same way on the CPU.")
        elif on_cpu.passed:
            self._ruled_out.append("the test itself: it passes on the CPU")
        self._try_eager()
        conclusion = self._operators.among_suspects()
        if conclusion is None:
            if flaky := self._if_flaky():
                return flaky
            conclusion = self._operators.among_all()
        if conclusion.kind != "operator" and (
            flaky := self._if_flaky(RATE_TRIES if conclusion is UNSTEADY else STEADY_TRIES)
        ):
            return flaky
        return self._concluded(conclusion)

    def unfinished(self, reason: str) -> Explanation:
        """Returns what is known when the questions had to stop."""
        return self._found("unexplained", reason)

    def _run(self, trial: Trial) -> TrialResult:
        result = self._run_trial(trial)
        self._runs += 1
        return result

    def _concluded(self, conclusion: Conclusion) -> Explanation:
        self._ruled_out += filter(None, [conclusion.ruled_out])
        operators = tuple(each.operator for each in conclusion.evidence if each.fault in BUGS)
        return self._found(
            conclusion.kind, conclusion.summary, operators=operators, evidence=conclusion.evidence
        )

    def _found(self, kind: ExplanationKind, summary: str, **fields: Any) -> Explanation:
        if self._eager:
            summary += f" Without torch.compile, it {'passes' if self._eager == 'passes' else 'fails too'}."
        ruled_out = list(self._ruled_out)
        if len(self._alone) >= STEADY_TRIES:
            ruled_out.append(f"chance: it failed in all {len(self._alone)} tries")
        return Explanation(
            test=self._failure.test,
            kind=kind,
            summary=summary,
            eager=self._eager,
            ruled_out=tuple(ruled_out) if kind == "unexplained" else (),
            runs=self._runs,
            **fields,
        )

    def _try_alone(self, tries: int) -> list[TrialResult]:
        """Runs the test as it is, until it has run this often or cannot run. Returns all such tries."""
        while len(self._alone) < tries and not (self._alone and self._alone[-1].kind == "absent"):
            self._alone.append(self._run(Trial()))
        return self._alone

    def _if_flaky(self, tries: int = STEADY_TRIES) -> Explanation | None:
        kinds = {each.kind for each in self._try_alone(tries)}
        return self._flaky() if "passed" in kinds and kinds & {"same", "other"} else None

    def _flaky(self, remark: str = "") -> Explanation:
        tries = [each for each in self._try_alone(RATE_TRIES) if each.kind != "absent"]
        failed = sum(not each.passed for each in tries)
        summary = f"The test is flaky: alone, it failed in {failed} of {len(tries)} tries.{remark}"
        return self._found("flaky", summary, rate=round(failed / len(tries), 2))

    def _explain_unsteady(self) -> Explanation:
        """Explains a test whose first try alone did not give the recorded failure."""
        if flaky := self._if_flaky():
            return flaky
        if any(each.kind == "same" for each in self._alone):
            return self._found("unexplained", "The test fails every time, but not always in the same way.")
        needed = self._needed_predecessors()
        if self._alone[0].passed and (flaky := self._if_flaky(RATE_TRIES)):
            return flaky
        if needed:
            return self._order(needed)
        last = self._alone[-1]
        if last.kind == "absent":
            return self._found("not_reproduced", f"The test does not run here: {headline(last.text)}")
        if not last.passed:
            return self._found("not_reproduced", f"The test now fails in another way: {headline(last.text)}")
        if self._failure.outcome == "flaky":
            return self._flaky(" In the recorded run it failed, and then passed on a retry.")
        return self._found("not_reproduced", f"The failure did not come back in {self._runs} tries.")

    def _needed_predecessors(self) -> list[str]:
        """Returns the fewest files and tests after which the failure comes back every time, or none."""
        files, tests = self._failure.other_files, self._failure.earlier_tests

        def in_order(items: Sequence[str]) -> list[str]:
            return list(filter(set(items).__contains__, [*files, *tests]))

        def fails_after(items: Sequence[str]) -> bool:
            return self._run(Trial(after=tuple(in_order(items)))).kind == "same"

        # Files come first, because running a test also imports its file.
        items = [*files, *reversed(tests)]
        if not (items and fails_after(items)):
            return []
        needed = minimal_subset(items, fails_after, MAX_PREDECESSORS)
        return in_order(needed) if fails_after(needed) and fails_after(needed) else []

    def _order(self, needed: Sequence[str]) -> Explanation:
        files = self._failure.other_files
        steps = [f"{each} {'is imported' if each in files else 'has run'}" for each in needed]
        if len(steps) > _NAMED_PREDECESSORS:
            steps[_NAMED_PREDECESSORS:] = [f"{len(steps) - _NAMED_PREDECESSORS} more"]
        alone = "passes alone" if self._alone[0].passed else "does not fail like this alone"
        return self._found(
            "order", f"The test {alone}. It fails after {' and '.join(steps)}.", after=tuple(needed)
        )

    def _explain_vanishing(self) -> Explanation:
        if not all(self._operators.passes(compare="some") for _ in range(2)):
            return self._if_flaky(RATE_TRIES) or self._concluded(UNSTEADY)
        self._try_eager()
        return self._found("unexplained", _VANISHES)

    def _try_eager(self) -> None:
        if self._operators.saw_compiling and (result := self._run(Trial(eager=True))).kind != "absent":
            self._eager = "passes" if result.passed else "fails"
