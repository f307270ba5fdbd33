import runpy
import sys

import pytest
import torch

from nightrig.parity import assert_gradients, assert_matches, settings

pytestmark = pytest.mark.usefixtures("on_cpu")


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


class Product(torch.autograd.Function):
    """Gives `a * b` and `a + b`. The gradient of `b` through the first is 1% off."""

    @staticmethod
    def forward(context, a, b):
        context.save_for_backward(a, b)
        return a * b, a + b

    @staticmethod
    def backward(context, product, total):
        a, b = context.saved_tensors
        return product * b + total, 1.01 * product * a + total


def exit_code(script, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script)])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(script))
    return int(ended.value.code)


def test_finite_differences_find_a_formula_that_is_wrong_everywhere():
    with pytest.raises(AssertionError, match=r"gradient of args\[1\].*finite differences") as failure:
        assert_gradients(Product.apply, (values(30), values(1, 30)))
    assert "gradient of args[0]" not in str(failure.value)


def test_inputs_and_outputs_can_be_chosen():
    assert_gradients(Product.apply, (values(30), values(1, 30)), inputs=[0])
    assert_gradients(Product.apply, (values(30), values(1, 30)), outputs=[1])
    with pytest.raises(ValueError, match="the arguments are"):
        assert_gradients(Product.apply, (values(30), values(1, 30)), inputs=["b"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_right_gradients_pass(dtype):
    assert_gradients(
        lambda x, *, by: (x * by).exp().sum(0), (values(4, 5).to(dtype),), {"by": values(5).to(dtype)}
    )


def test_a_softmax_gradient_is_not_hidden_by_its_zero_sum():
    def softmax(x):
        return (x.detach() + 1.5 * (x - x.detach())).softmax(-1)

    with pytest.raises(AssertionError, match="wrong result"):
        assert_gradients(softmax, (values(3, 7),), reference=lambda x: x.softmax(-1))


def test_a_kink_is_neither_wrong_nor_a_pass():
    with pytest.raises(AssertionError, match=r"nothing to compare.*not smooth"):
        assert_gradients(torch.relu, (torch.zeros(5),))


def test_a_module_is_checked_with_its_parameters():
    linear = torch.nn.Linear(5, 3)
    assert_matches(linear, (values(2, 5),))
    assert_gradients(linear, (values(2, 5),))
    assert linear.weight.grad is None


def test_a_tolerance_overrides_the_rule():
    assert_matches(lambda x: x.sin() * 1.001, (values(9),), reference=torch.sin, rtol=0.01)


def test_a_mismatch_shows_the_element_the_figures_and_the_inputs():
    with pytest.raises(AssertionError) as failure:
        assert_matches(torch.floor, (torch.tensor([1.0, 2.75]),), reference=torch.round)
    assert "at [1], is 2 (CPU 3, reference 3): off by 1 where" in str(failure.value)
    assert "call: floor(float32[2] {1, 2.75})" in str(failure.value)


@pytest.mark.parametrize("where", ["output", "gradient", "input"])
def test_the_reproducer_fails_until_the_fault_is_mended(on_cpu, monkeypatch, where):
    def kernel(x, count, scale=1.125):
        count.add_(scale if where == "input" else 1)
        bent = x.detach() + (x - x.detach()) * (scale if where == "gradient" else 1)
        peak, _ = (bent.T[..., 1:] + torch.tensor(2.0)).clamp(max=float("inf")).max(dim=0)
        return {"peak": peak * (scale if where == "output" else 1)}

    args = values(4, 6)[:, ::2].requires_grad_(), torch.zeros(2)
    with pytest.raises(AssertionError, match="reproduce: python"):
        assert_matches(kernel, args, reference=lambda *args: kernel(*args, scale=1))
    [script] = on_cpu.glob("repro-*.py")
    assert "nightrig" not in script.read_text()
    assert exit_code(script, monkeypatch) == 1
    script.write_text(script.read_text().replace("1.125", "1.0"))
    assert exit_code(script, monkeypatch) == 0


def test_the_cpu_is_never_tested_by_default(monkeypatch):
    monkeypatch.delenv("NIGHTRIG_DEVICE")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    with pytest.raises(settings.SettingError, match="set NIGHTRIG_DEVICE"):
        assert_matches(torch.sin, (values(2),))


def test_a_bare_tensor_is_not_taken_for_a_list_of_arguments():
    with pytest.raises(TypeError, match="list or tuple"):
        assert_matches(torch.sin, values(1))
