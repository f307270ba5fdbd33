"""Finds the operators that must leave the device for a test to pass. It starts no process itself.

An operator is named only if the test fails while it is watched, passes twice when that operator runs on the
CPU, and needs every named operator there.

Comparing calls with the CPU only picks the suspects. Moving them is the proof, because a wrong operator need
not be the cause of this failure. If the suspects do not cure the test, every call is compared. If that finds
nothing more, all operators are moved and the set is halved. No comparison speaks against an operator that is
found in that way, so it needs more tries to exclude chance.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from nightrig.explain.subsets import minimal_subset
from nightrig.explain.trials import Trial, TrialResult
from nightrig.report.text import counted, headline
from nightrig.values.explanation import (
    BUGS,
    FAULT_WORDS,
    CallNote,
    ExplanationKind,
    OperatorEvidence,
    OperatorFault,
    Watch,
)

MAX_OPERATORS = 4
"""The search stops when a test needs more operators than this on the CPU."""
_FAULT_NOTES = ("wrong", "raises", "running")


class Conclusion(NamedTuple):
    kind: ExplanationKind
    summary: str
    evidence: tuple[OperatorEvidence, ...] = ()
    ruled_out: str = ""


UNSTEADY = Conclusion(
    "unexplained",
    "The test fails every time as it is, but only sometimes while it is watched. It is likely a race.",
)


class OperatorSearch:
    """Runs one test under the watcher, and collects what the watcher saw."""

    def __init__(self, run_trial: Callable[[Trial], TrialResult], outcome: str) -> None:
        """`outcome` is the test's recorded one."""
        self._run_trial = run_trial
        self._outcome = outcome
        self._results: dict[frozenset[str], TrialResult] = {}
        self._notes: dict[tuple[str, str], CallNote] = {}
        """The first note of each kind and operator, from all trials."""

    @property
    def saw_compiling(self) -> bool:
        return ("compiled", "") in self._notes

    def passes(self, on_cpu: Iterable[str] = (), **settings: Any) -> bool:
        """Runs the test with these operators on the CPU. Without `settings`, a known result is used again."""
        key = frozenset(on_cpu)
        if settings or key not in self._results:
            died_in = tuple(note.call for note in self._notes.values() if note.kind == "running")
            result = self._run_trial(Trial(watch=Watch(on_cpu=tuple(sorted(key)), save=died_in, **settings)))
            self._results[key] = result
            for note in result.notes:
                self._notes.setdefault((note.kind, note.operator), note)
        return self._results[key].passed

    def among_suspects(self) -> Conclusion | None:
        """Tries the operators that were seen to be at fault. One fault can hide the next, so it repeats."""
        suspects: list[str] = []
        compared_all = False
        while True:
            if set(found := self._operators(*_FAULT_NOTES)) != set(suspects):
                suspects = found
                passed = self.passes(suspects)
            elif compared_all:
                return None
            else:
                compared_all = True
                passed = self.passes(suspects, compare="all")
            if passed:
                return self._narrow(suspects) if suspects else UNSTEADY

    def among_all(self) -> Conclusion:
        """Moves every operator to the CPU, and halves the set if the test then passes."""
        candidates: list[str] = []
        # A test that gets further calls more operators.
        while set(found := self._all_operators()) != set(candidates):
            candidates = found
            if self.passes(candidates):
                return self._narrow(candidates)
        if (last := self._results.get(frozenset(candidates))) and last.kind == "absent":
            summary = f"The test fails every time, but does not run while watched: {headline(last.text)}"
            return Conclusion("unexplained", summary)
        if not candidates:
            return Conclusion(
                "unexplained", "The test fails every time, and no operator was seen on the device."
            )
        ruled_out = f"its {counted(len(candidates), 'operator')}: it still fails when they run on the CPU"
        if kept := self._operators("kept"):
            ruled_out += f" (but not {', '.join(kept)}, which the CPU refuses)"
        summary = "The test fails every time, and moving operators to the CPU does not help."
        return Conclusion("unexplained", summary, ruled_out=ruled_out)

    def _operators(self, *kinds: str) -> list[str]:
        """Returns the operators with notes of these kinds. Kernels come before composites that call them."""
        notes = [note for note in self._notes.values() if note.kind in kinds]
        names = dict.fromkeys(note.operator for note in sorted(notes, key=lambda note: note.composite))
        return [name for name in names if not (name.endswith("_") and name[:-1] in names)]

    def _all_operators(self) -> list[str]:
        """Returns every operator that the test called, the likelier causes first."""
        seen = self._operators("seen")
        likely = [*self._operators(*_FAULT_NOTES), *self._operators("close", "random", "incomparable")]
        names = (name if name in seen else name.removesuffix("_") for name in likely)
        composites = {note.operator for note in self._notes.values() if note.composite}
        return sorted(dict.fromkeys([*names, *seen]), key=composites.__contains__)

    def _narrow(self, candidates: Sequence[str]) -> Conclusion:
        """Concludes the search, given that the test passed with these operators on the CPU."""
        needed = minimal_subset(candidates, self.passes, MAX_OPERATORS)
        if not self.passes(needed, compare="none"):
            return UNSTEADY
        if len(self._suspects_in(needed)) < len(needed):
            # No comparison speaks against some operator, so more tries must exclude chance.
            for _ in range(2):
                if self.passes(compare="all") or not self.passes(needed, compare="none"):
                    return UNSTEADY
            if drawn := tuple(name for name in needed if self._note(name, "random")):
                self.passes(draw=drawn)
        if len(needed) > MAX_OPERATORS:
            return self._many_operators(needed)
        evidence = [evidence_for(name, self._notes.values(), self._outcome) for name in needed]
        if None in evidence:
            summary = (
                f"The test passes with {' and '.join(needed)} on the CPU, but no result was seen to be "
                "wrong. That points to a race, or to the strides, memory or side effects of a result."
            )
            return Conclusion("unexplained", summary)
        return conclusion_from(filter(None, evidence))

    def _note(self, name: str, *kinds: str) -> CallNote | None:
        return _first_note(name, self._notes.values(), kinds)

    def _suspects_in(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self._note(name, *_FAULT_NOTES)]

    def _many_operators(self, names: Sequence[str]) -> Conclusion:
        start = f"The test passes only when more than {MAX_OPERATORS} operators run on the CPU"
        if suspects := self._suspects_in(names):
            return Conclusion(
                "unexplained", f"{start}. Of those tried, {len(suspects)} break the parity rule."
            )
        if not self._operators("close"):
            return Conclusion("unexplained", f"{start}, although none was seen to differ from the CPU.")
        return Conclusion(
            "tolerance", f"{start}, and each is within the parity rule. Its tolerance is too tight."
        )


def _first_note(name: str, notes: Iterable[CallNote], kinds: Sequence[str]) -> CallNote | None:
    own = [note for note in notes if name in (note.operator, note.operator.removesuffix("_"))]
    return next((note for kind in kinds for note in own if note.kind == kind), None)


def evidence_for(name: str, notes: Iterable[CallNote], outcome: str) -> OperatorEvidence | None:
    """Returns the strongest thing that the notes say against the operator. `outcome` is the test's."""
    faults: dict[str, OperatorFault] = {
        "wrong": "wrong",
        "raises": "raises",
        "running": "hangs" if outcome == "timeout" else "crashes",
        "random": "random",
        "close": "rounding",
    }
    note = _first_note(name, notes, list(faults))
    if note is None:
        return None
    return OperatorEvidence(name, faults[note.kind], note.call, note.line, note.backward, note.message)


def conclusion_from(evidence: Iterable[OperatorEvidence]) -> Conclusion:
    """Returns the conclusion for a test that passes with exactly these operators on the CPU."""
    ordered = tuple(sorted(evidence, key=lambda each: (each.fault not in BUGS, each.operator)))
    sentences = [f"`{each.operator}` {FAULT_WORDS[each.fault]}." for each in ordered]
    subject = "that operator runs" if len(ordered) == 1 else "these operators run"
    sentences.append(f"The test passes when only {subject} on the CPU.")
    if ordered[0].fault in BUGS:
        return Conclusion("operator", " ".join(sentences), ordered)
    if any(each.fault == "random" for each in ordered):
        sentences.append("This is no bug of the device: the test depends on particular random numbers.")
    else:
        sentences.append("This is no bug of the device: the test's tolerance is too tight.")
    return Conclusion("tolerance", " ".join(sentences), ordered)
