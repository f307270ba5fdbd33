"""Explains the failures of one recorded job, and tries each proved operator on the other failures."""

import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from nightrig.errors import Cancelled
from nightrig.explain.operator_search import conclusion_from, evidence_for
from nightrig.explain.questions import Inquiry, RecordedFailure
from nightrig.explain.trials import Trial, TrialResult, TrialRunner
from nightrig.flow.executor import Executor, effective_suite
from nightrig.judge.attempts import preceding
from nightrig.report.text import counted, label
from nightrig.repro.recorded import RecordedJob
from nightrig.repro.tries import failures
from nightrig.values.base import Say, digest, write_atomically
from nightrig.values.explanation import BUGS, Explanation, OperatorEvidence, Watch
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX

MAX_SHOWN_SCRIPT = 3000
"""A script of up to this many characters is also kept in the explanation, and shown in reports."""
_RESULT_WORDS = {
    "same": "fails",
    "other": "fails in another way",
    "passed": "passes",
    "absent": "does not run",
}


class Explainer:
    """Runs the trials for one job's failures. The job is prepared once for all of them."""

    def __init__(
        self, executor: Executor, recorded: RecordedJob, lock: Lock, work: Path, scripts: Path, say: Say
    ) -> None:
        """Logs go to the folder `work`, which is emptied first, and reproducers go to `scripts`."""
        self._say = say
        self._recorded = recorded
        self._trials = TrialRunner(executor, recorded, lock, work)
        self._scripts = scripts
        self._signatures = failures(recorded.result)
        self._outcomes = {test.id: test.outcome for test in recorded.result.tests}
        self._has_commands = effective_suite(lock).commands is not None
        self.fingerprint = digest(
            [replace(recorded.lock, baseline="").fingerprint(), recorded.result.facts.get("driver")]
        )
        """Equal for two nights that ran the same code on the same driver."""

    def explain(self, test: str) -> Explanation:
        """Returns the explanation. After the executor's cancel, it returns what was ruled out until then."""

        def run_trial(trial: Trial) -> TrialResult:
            result = self._trials.run([test], trial)[test]
            self._say(f"  {label(trial.describe())}: {_RESULT_WORDS[result.kind]}")
            return result

        inquiry = Inquiry(self._failure(test), run_trial)
        try:
            found = inquiry.explain()
            evidence = tuple(self._with_script(test, each) for each in found.evidence)
            found = replace(found, evidence=evidence, reproducer=evidence[0].reproducer if evidence else "")
        except Cancelled:
            found = inquiry.unfinished("The time for explaining ran out.")
        finally:
            self._trials.forget_calls()
        return self._stamped(found)

    def explain_by(self, operators: Sequence[str], tests: Sequence[str]) -> list[Explanation]:
        """Returns the explanations of those tests that these proved operators cure. It may raise Cancelled.

        The tests run together. Each must pass twice with the operators on the CPU, and fail as recorded
        without that. Each operator must also be seen to be at fault during that very test.
        """
        moved = Trial(watch=Watch(on_cpu=tuple(operators), compare="none"))
        self._say(f"  trying {counted(len(tests), 'other failure')} {label(moved.describe())}")
        cured = [test for test, result in self._run_together(tests, moved).items() if result.passed]
        evidence: dict[str, list[OperatorEvidence]] = {}
        for test, result in self._run_together(cured, Trial(watch=Watch())).items():
            found = (evidence_for(name, result.notes, self._outcomes[test]) for name in operators)
            bugs = [each for each in found if each and each.fault in BUGS]
            if result.kind == "same" and len(bugs) == len(operators):
                evidence[test] = bugs
        explanations = []
        for test, result in self._run_together(list(evidence), moved).items():
            if result.passed:
                kind, summary, proved, _ = conclusion_from(evidence[test])
                found_by = Explanation(
                    test=test, kind=kind, operators=tuple(operators), summary=summary, evidence=proved, runs=3
                )
                explanations.append(self._stamped(found_by))
        self._trials.forget_calls()
        return explanations

    def _run_together(self, tests: Sequence[str], trial: Trial) -> dict[str, TrialResult]:
        """Runs the tests in few attempts. The watcher cannot tell commands apart, so each runs alone."""
        batches = [[test] for test in tests if self._has_commands or self._outcomes[test] == "timeout"]
        if rest := [test for test in tests if [test] not in batches]:
            batches.insert(0, rest)
        return {test: result for batch in batches for test, result in self._trials.run(batch, trial).items()}

    def _failure(self, test: str) -> RecordedFailure:
        lock = self._recorded.lock
        files: list[str] = []
        if self._has_commands:  # Commands share no process, but they share the job's files.
            names = list(effective_suite(lock).commands or {})
            own = next((name for name in names if f"{test}::".startswith(f"{name}::")), names[0])
            earlier = tuple(names[: names.index(own)])
        else:
            earlier = tuple(each for each in preceding(self._recorded.events, test) if "::" in each)
            all_files = (
                each.partition("::")[0] for each in self._outcomes if not each.startswith(CHECK_PREFIX)
            )
            files = [file for file in dict.fromkeys(all_files) if file != test.partition("::")[0]]
        return RecordedFailure(test, self._outcomes[test], lock.device.type != "cpu", earlier, files)

    def _with_script(self, test: str, evidence: OperatorEvidence) -> OperatorEvidence:
        if evidence.fault not in BUGS:
            return evidence
        self._say(f"  writing a script for {label(evidence.operator)}")
        if not (script := self._trials.script_for(evidence)):
            return evidence
        name = re.sub(r"\W", "-", evidence.operator, flags=re.ASCII)[:100]
        path = self._scripts / f"repro-{name}-{digest(test)[:6]}.py"
        write_atomically(path, script.encode())
        return replace(
            evidence, reproducer=str(path), script=script if len(script) <= MAX_SHOWN_SCRIPT else ""
        )

    def _stamped(self, found: Explanation) -> Explanation:
        signature = self._signatures[found.test]
        return replace(found, run=self._recorded.plan.id, signature=signature, fingerprint=self.fingerprint)
