from collections import Counter

import hypothesis
import pytest
import torch
from torch import nn

from nightrig.parity import autotest, constant, integer, module, nothing, oneof, real, tensor
from nightrig.parity.autotests import Example

pytestmark = pytest.mark.usefixtures("on_cpu")


def draws(generators, count=60):
    found = []

    @hypothesis.settings(derandomize=True, deadline=None, max_examples=count, database=None)
    @hypothesis.given(hypothesis.strategies.data())
    def draw(data):
        found.append(Example(data.draw, torch.float16).value(generators))

    draw()
    return found


def run(function, check="forward", **options):
    autotest(**options)(function)(torch.float32, check, "eager")


def failure(function, check="forward", **options):
    with pytest.raises(pytest.fail.Exception) as failed:
        run(function, check, **options)
    return str(failed.value)


def test_a_generator_has_one_value_in_an_example():
    size = integer(1, 5)
    for n, twice, x, smaller in draws([size, 2 * size + 1, tensor(size, 3, low=2, high=4), integer(0, size)]):
        assert (twice, x.shape, x.dtype) == (2 * n + 1, (n, 3), torch.float16)
        assert 2 <= x.min() <= x.max() <= 4
        assert smaller <= n


@pytest.mark.parametrize(
    ("choice", "shares"),
    [
        (constant("a") | "b" | "c", [1 / 3] * 3),
        ("a" | (constant("b") | "c"), [1 / 3] * 3),
        (oneof("a", "b", "c", weights=[8, 2, 0]), [0.8, 0.2, 0]),
    ],
)
def test_the_odds_of_a_choice(choice, shares):
    """The first choice has a little more, since Hypothesis starts with the simplest examples."""
    counts = Counter(each for each, _ in draws([choice, real(0, 1)], 500))
    assert [counts[each] / 500 for each in "abc"] == pytest.approx(shares, abs=0.12)


def test_nothing_leaves_an_argument_out():
    seen = set()

    def function(x, scale="default"):
        seen.add(scale)
        return x

    run(function, x=tensor(2), scale=nothing() | 3)
    assert seen == {"default", 3}


def test_a_failure_shrinks_and_replays(on_cpu):
    def wide_is_wrong(x, shift):
        return x + shift + (x.shape[1] >= 7)

    options = {
        "x": tensor(integer(1, 9), integer(1, 30)),
        "shift": integer(0, 9),
        "reference": lambda x, shift: x + shift,
    }
    message = failure(wide_is_wrong, **options)
    assert "x=float32[1, 7]" in message
    assert "shift=0" in message
    assert failure(wide_is_wrong, **options) == message
    assert list(on_cpu.glob("repro-*wide_is_wrong-float32-forward-eager.py"))


def test_rejected_arguments_are_drawn_again():
    valid = set()

    def product(a, b):
        result = a @ b
        valid.add(float(a.detach().sum()))
        return result

    run(product, examples=15, a=tensor(2, integer(1, 4)), b=tensor(integer(1, 4), 2))
    assert len(valid) >= 8


@pytest.mark.parametrize("layer", [module(nn.Linear, 3, 3), module(nn.GroupNorm, 2, 3)])
def test_no_valid_example_is_a_failure(layer):
    assert "no valid example" in failure(lambda layer, x: layer(x), layer=layer, x=torch.ones(4))


def test_returning_nothing_is_a_failure():
    assert "return the tensors" in failure(lambda x: None, x=tensor(2))


def test_a_module_made_in_the_test_is_refused():
    assert "module(Linear, ...)" in failure(lambda x: nn.Linear(2, 2)(x), x=tensor(2))


def test_buffers_and_parameter_gradients_are_compared():
    def faulty(norm, x):
        norm.momentum = 0.2
        return norm(x) + (norm.bias - norm.bias.detach())[0]

    options = {"norm": module(nn.BatchNorm1d, 3), "x": tensor(4, 3), "reference": lambda norm, x: norm(x)}
    assert "norm.running_mean after the call" in failure(faulty, **options)
    assert "gradient of norm.bias" in failure(faulty, "backward", **options)


def test_each_direction_and_mode_is_a_test_of_its_own(monkeypatch):
    monkeypatch.setenv("NIGHTRIG_PARITY_MODES", "eager, compile:npu")
    [mark] = autotest(x=tensor(2))(lambda x: x).pytestmark
    assert [case.id for case in mark.args[1]] == [
        "float32-forward-eager",
        "float32-forward-compile:npu",
        "float32-backward-eager",
        "float32-backward-compile:npu",
    ]
