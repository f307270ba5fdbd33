import torch

from nightrig.agent.matching import Patterns
from nightrig.parity.calls import Call
from nightrig.parity.checks.operators import SweepOperator, has_corner_test
from nightrig.parity.checks.sweep import SweepCell, run_cell


def operator(kernel, *shapes):
    def calls(dtype):
        return [Call("sin", kernel, [torch.ones(shape)], reference=torch.sin) for shape in shapes]

    return SweepOperator("sin", [torch.float32], [], calls)


def failures(operator, corner):
    results = run_cell(SweepCell(operator, torch.float32, "forward", "eager", corner), "cpu")
    return {tuple(each.call.args[0].shape): each.finding.failed for each in results}


def test_a_failing_corner_sample_does_not_hide_the_ordinary_ones(on_cpu):
    sin = operator(lambda x: x.sin() + (x.ndim == 0), (), (0, 3), (2,), (4, 1))
    assert failures(sin, corner=False) == {(2,): False, (4, 1): False}
    assert failures(sin, corner=True)[()]
    assert list(on_cpu.iterdir()) == []  # What was saved in case of a crash is gone.


def test_an_operator_with_one_kind_of_sample_has_one_test(on_cpu):
    only_corners = operator(torch.sin, (), (0,))
    assert not has_corner_test(only_corners) and not has_corner_test(operator(torch.sin, (2,)))
    assert failures(only_corners, corner=False) == {(): False, (0,): False}


def test_a_baseline_of_the_operator_covers_its_corner_test_but_not_the_reverse():
    cells = [SweepCell(operator(None), torch.float32, "forward", "eager", flag) for flag in (False, True)]
    ordinary, corner = (f"test_operators.py::test_operator[{cell}]" for cell in cells)
    assert ordinary == "test_operators.py::test_operator[sin-float32-forward-eager]"
    assert corner == f"{ordinary}[corner]"
    assert Patterns([ordinary]).match(corner) and Patterns(["*-forward-eager]"]).match(corner)
    assert not Patterns([corner]).match(ordinary)
