"""The questions and the search, on models of tests whose true cause is known."""

import itertools
import random
import statistics
from dataclasses import dataclass, field

import pytest

from nightrig.explain.questions import Inquiry, RecordedFailure
from nightrig.explain.subsets import minimal_subset
from nightrig.explain.trials import TrialResult
from nightrig.values.explanation import CallNote

OPERATORS = [f"op{number}" for number in range(30)]


def test_a_subset_suffices_and_is_minimal_even_if_items_undo_each_other():
    draw = random.Random(1)
    for _ in range(500):
        items = list(range(draw.randint(1, 9)))
        answers = {tuple(items): True, (): False}

        def suffices(subset, answers=answers):
            return answers.setdefault(tuple(subset), draw.random() < 0.4)

        found = minimal_subset(items, suffices)
        assert answers[tuple(found)]
        assert not any(suffices([each for each in found if each != item]) for item in found)


def test_a_subset_is_found_in_few_questions_and_a_limit_stops_the_search():
    draw = random.Random(2)
    for size in (1, 2, 3, 40):
        needed, asked = set(draw.sample(range(1000), size)), []
        found = minimal_subset(range(1000), lambda s, n=needed, a=asked: not a.append(s) and n <= set(s), 4)
        assert set(found) == needed if size < 4 else needed <= set(found)
        assert len(asked) <= 12 * min(size, 4)


@dataclass
class Model:
    """A test that passes once all of `needed` run on the CPU. `notes` say what the watcher sees of each."""

    needed: set = field(default_factory=set)
    notes: dict = field(default_factory=dict)
    fails: object = None
    """Decides in place of `needed`."""
    cpu: str = "passed"

    def run(self, trial):
        moved = set(trial.watch.on_cpu) if trial.watch else set()
        if trial.on_cpu and not self.fails:
            return TrialResult(self.cpu)
        failed = self.fails(trial) if self.fails else not self.needed <= moved
        notes = []
        for name in OPERATORS if trial.watch else ():
            notes.append(CallNote("seen", operator=name))
            kind = self.notes.get(name)
            if kind and name not in moved and (trial.watch.compare != "none" or kind == "running"):
                notes.append(CallNote(kind, operator=name))
                if kind in ("running", "raises"):
                    break
        return TrialResult("same" if failed else "passed", notes=notes)

    def explain(self, **recorded):
        return Inquiry(RecordedFailure("t", **recorded), self.run).explain()


def test_faults_are_named_exactly_among_harmless_suspects():
    draw, runs = random.Random(3), []
    for _ in range(300):
        faulty = draw.sample(OPERATORS, draw.choice([1, 1, 1, 2, 3]))
        harmless = draw.sample(OPERATORS, draw.choice([0, 0, 0, 1, 4]))
        notes = dict.fromkeys(draw.sample(OPERATORS, 10), "close") | dict.fromkeys(harmless, "wrong")
        notes |= {name: draw.choice(["wrong", "raises", "running"]) for name in faulty}
        found = Model(set(faulty), notes, cpu=draw.choice(["passed", "other", "absent"])).explain()
        assert (found.kind, found.operators) == ("operator", tuple(sorted(faulty)))
        runs += [found.runs] if len(faulty) == 1 and not harmless else []
    assert statistics.mean(runs) == 5


@pytest.mark.parametrize(
    ("notes", "kind", "words"),
    [
        ({"op7": "close"}, "tolerance", "tolerance is too tight"),
        ({"op7": "random"}, "tolerance", "random numbers"),
        ({}, "unexplained", "no result was seen to be wrong"),
    ],
)
def test_an_operator_that_cures_the_test_and_is_not_wrong_is_no_culprit(notes, kind, words):
    found = Model({"op7"}, notes | {"op3": "wrong"}).explain()
    assert (found.kind, found.operators) == (kind, ())
    assert words in found.summary


def test_a_test_that_needs_exact_results_everywhere_ends_the_search_early():
    found = Model(set(OPERATORS[::2]), dict.fromkeys(OPERATORS, "close")).explain()
    assert (found.kind, found.operators) == ("tolerance", ())
    assert found.runs < 40


def test_a_wrong_operator_that_does_not_cure_the_test_is_not_named():
    found = Model({"something else"}, {"op3": "wrong"}).explain()
    assert (found.kind, found.operators, found.evidence) == ("unexplained", (), ())
    assert any("30 operators" in each for each in found.ruled_out)


def test_a_failure_on_the_cpu_is_not_searched():
    assert Model({"op1"}, {"op1": "wrong"}, cpu="same").explain().kind == "cpu_too"


def test_a_failure_that_vanishes_when_watched_is_a_likely_race():
    found = Model(fails=lambda trial: not trial.watch).explain()
    assert (found.kind, "likely a race" in found.summary) == ("unexplained", True)


@pytest.mark.parametrize("rate", [0.3, 0.5, 0.7])
def test_chance_names_no_healthy_operator(rate):
    draw = random.Random(4)
    model = Model(notes=dict.fromkeys(OPERATORS, "close"), fails=lambda _: draw.random() < rate)
    found = [model.explain() for _ in range(300)]
    assert not any(each.operators for each in found)
    rates = [each.rate for each in found if each.kind == "flaky"]
    assert len(rates) >= 250  # Seven failures in a row are taken for a steady failure.
    assert statistics.mean(rates) == pytest.approx(rate, abs=0.06)


@pytest.mark.parametrize(("period", "start"), [(2, 0), (2, 1), (3, 0), (3, 1), (3, 2), (4, 1)])
@pytest.mark.parametrize("mostly_fails", [False, True])
def test_a_test_that_fails_in_turns_is_flaky(period, start, mostly_fails):
    turns = itertools.count(start)
    model = Model(fails=lambda _: (next(turns) % period == 0) != mostly_fails)
    assert model.explain(earlier_tests=["a::b"]).kind == "flaky"


def test_order_names_the_tests_and_files_that_are_needed():
    draw = random.Random(5)
    files, tests = [f"f{number}.py" for number in range(20)], [f"f0.py::t{number}" for number in range(50)]
    for _ in range(50):
        needed = set(draw.sample(files + tests, draw.randint(1, 3)))
        model = Model(fails=lambda trial, needed=needed: needed <= set(trial.after))
        found = model.explain(earlier_tests=tests, other_files=files)
        assert (found.kind, found.after) == ("order", tuple(each for each in files + tests if each in needed))
    assert Model(fails=lambda _: False).explain(earlier_tests=tests).kind == "not_reproduced"


@pytest.mark.parametrize("notes", [[], [CallNote("seen", operator="add")]])
def test_operators_are_not_ruled_out_by_a_watched_test_that_did_not_run(notes):
    def run(trial):
        if trial.watch:
            return TrialResult("absent", "skipped: no dispatch modes", notes)
        return TrialResult("passed" if trial.on_cpu else "same")

    found = Inquiry(RecordedFailure("t"), run).explain()
    assert found.kind == "unexplained"
    assert found.summary.endswith("does not run while watched: skipped: no dispatch modes")
    assert not any("operator" in each for each in found.ruled_out)
