"""The CPU stands in for a device here: `function` plays the device's kernel, and `reference` the CPU's."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from nightrig.parity.calls import Call, OnCpu, Placement
from nightrig.parity.checking import check_call
from nightrig.parity.findings import ParityStatus


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(name, kernel, reference, *args, backward=False, mode="eager", **kwargs):
    call = Call(name, kernel, args, kwargs, reference=reference)
    return check_call(call, "cpu", backward=backward, mode=mode)


def raising(error):
    def kernel(*args):
        raise error

    return kernel


def test_a_later_right_output_does_not_hide_a_wrong_one():
    finding = check("pair", lambda x: (x + 1, x * 1.0000001), lambda x: (x, x), torch.randn(9))
    assert finding.status is ParityStatus.WRONG
    assert [bool(each.problem) for each in finding.comparisons] == [True, False]


def test_a_missing_output_is_wrong():
    assert check("pair", lambda x: (x,), lambda x: (x, x), torch.randn(9)).status is ParityStatus.WRONG


def test_every_output_takes_part_in_the_gradient():
    def kernel(x):
        return x.sin(), x.detach() + 1.01 * (x - x.detach())

    arguments = "pair", kernel, lambda x: (x.sin(), x * 1), torch.randn(9, requires_grad=True)
    assert check(*arguments).status is ParityStatus.PASSED
    assert "gradient of args[0]" in check(*arguments, backward=True).message


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (NotImplementedError("Could not run 'aten::sin'"), ParityStatus.UNSUPPORTED),
        (RuntimeError("\"addmm_cuda\" not implemented for 'Long'"), ParityStatus.UNSUPPORTED),
        (
            RuntimeError("call aclnnSin failed: Tensor self not implemented for DT_INT64"),
            ParityStatus.UNSUPPORTED,
        ),
        (RuntimeError("CUDA error: operation not supported"), ParityStatus.ERROR),
        (RuntimeError("out of memory"), ParityStatus.ERROR),
    ],
)
def test_declining_a_call_differs_from_failing_at_it(error, status):
    assert check("sin", raising(error), torch.sin, torch.ones(2)).status is status


def test_what_the_cpu_rejects_is_not_comparable():
    assert check("mm", torch.mm, None, torch.ones(2, 3), torch.ones(2, 3)).status is ParityStatus.INCOMPARABLE


def test_the_reference_stands_in_where_the_cpu_lacks_the_dtype():
    x = torch.randn(4, 4).half()
    assert check("det", lambda x: x.float().det().half(), torch.det, x).status is ParityStatus.PASSED
    assert check("det", lambda x: 1.1 * x.float().det().half(), torch.det, x).status is ParityStatus.WRONG


def test_an_input_that_the_call_changes_is_compared_and_the_original_kept():
    def forgetful(x, mean, variance):
        return F.batch_norm(x, mean.clone(), variance, training=True)

    mean = torch.zeros(3)
    reference = lambda *args: F.batch_norm(*args, training=True)  # noqa: E731
    finding = check("batch_norm", forgetful, reference, torch.randn(8, 3), mean, torch.ones(3))
    assert finding.message.startswith("args[1] after the call")
    assert not mean.any()


def test_copies_keep_their_layout_and_their_place():
    strided = torch.randn(6, 8)[1:, ::2].T
    args, kwargs = Placement("meta").arguments(
        Call("f", print, (strided, strided, OnCpu(torch.ones(()))), {"device": "cpu"}), False
    )
    assert (args[0].stride(), args[0].storage_offset()) == (strided.stride(), 8)
    assert args[0] is args[1]
    assert [args[0].device.type, args[2].device.type, kwargs["device"]] == ["meta", "cpu", "meta"]


def test_another_order_of_rounding_passes_even_where_the_result_cancels():
    def by_hand(x):
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    for _ in range(20):
        x = (5 * torch.randn(1, 2)).requires_grad_()
        assert not check("layer_norm", by_hand, lambda x: F.layer_norm(x, (2,)), x, backward=True).failed


def test_another_formula_may_lose_values_far_below_one():
    finding = check("f", lambda x: 1 - x.sigmoid(), lambda x: (-x).sigmoid(), torch.linspace(-5, 30, 50))
    assert finding.status is ParityStatus.PASSED


def test_a_steep_slope_is_not_taken_for_a_step():
    x = torch.tensor([1.0000001, 1.0000002])
    finding = check("f", lambda x: torch.nextafter(x * x, x + 1) - x, lambda x: x * x - x, x)
    assert finding.status is ParityStatus.PASSED


def test_a_step_in_the_function_excuses_nothing():
    halves = torch.tensor([0.5, 1.5, 2.5, 3.25])
    assert check("round", lambda x: (x + 0.5).floor(), torch.round, halves).status is ParityStatus.WRONG


def test_accumulating_in_half_precision_is_wrong():
    def running(x):
        return sum(x.unbind(), torch.zeros_like(x[0]))

    assert check("sum", running, lambda x: x.sum(0), torch.rand(4000, 4).half()).status is ParityStatus.WRONG


def test_a_warning_of_a_cpu_fallback_is_reported():
    def kernel(x):
        warnings.warn("Aten Op fallback from XPU to CPU happends.", stacklevel=1)
        return x.sin()

    finding = check("sin", kernel, torch.sin, torch.ones(2))
    assert (finding.status, len(finding.fallbacks)) == (ParityStatus.PASSED, 1)


def test_what_torch_cannot_capture_is_not_comparable():
    def branching(x):
        return x if x.sum() > 0 else -x

    assert (
        check("f", branching, None, torch.ones(2), mode="compile:eager").status is ParityStatus.INCOMPARABLE
    )


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("kernel", "status"),
    [
        (lambda x: x * (torch.rand_like(x) >= 0.3) / 0.7, ParityStatus.PASSED),
        (lambda x: x * (torch.rand_like(x) >= 0.3), ParityStatus.WRONG),
        (lambda x: F.dropout(x, 0.35), ParityStatus.WRONG),
        (lambda x: x * 1, ParityStatus.WRONG),
        (
            lambda x: F.dropout(x, 0.3) * torch.where(torch.arange(4000) == 7, torch.nan, 1),
            ParityStatus.WRONG,
        ),
    ],
)
def test_random_results_are_compared_by_distribution(kernel, status, backward):
    x = torch.randn(4000, requires_grad=True)
    assert check("dropout", kernel, lambda x: F.dropout(x, 0.3), x, backward=backward).status is status


def test_random_results_with_few_independent_draws_raise_no_alarm():
    x = torch.ones(1, 2, 20, 20)
    assert not any(check("dropout2d", F.dropout2d, None, x).failed for _ in range(25))


@pytest.mark.parametrize(
    ("name", "reference", "args"),
    [
        ("aten.empty_like.default", torch.empty_like, [torch.ones(3)]),
        ("byte", torch.Tensor.byte, [torch.tensor([-3.0])]),
        ("bitwise_left_shift", torch.bitwise_left_shift, [torch.tensor([1]), torch.tensor([64])]),
        ("max_unpool1d", F.max_unpool1d, [torch.ones(1, 2), torch.tensor([[1, 1]]), 2]),
    ],
)
def test_undefined_values_leave_shape_and_dtype_to_check(name, reference, args):
    assert (
        check(name, lambda *given: reference(*given).fill_(7), reference, *args).status
        is ParityStatus.INCOMPARABLE
    )
    assert check(name, lambda *given: reference(*given)[None], reference, *args).status is ParityStatus.WRONG


def test_the_device_is_opened_before_the_first_backward_pass_on_the_cpu():
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.autograd.grad or (func is torch.Tensor.to and args[1] == "meta:7"):
                seen.append(func.__name__)
            return func(*args, **(kwargs or {}))

    with Watch():
        check_call(Call("sin", torch.sin, [torch.ones(2, requires_grad=True)]), "meta:7", backward=True)
    assert seen[:2] == ["to", "grad"]


@pytest.mark.parametrize(("shortfall", "status"), [(2e-7, ParityStatus.PASSED), (2e-6, ParityStatus.WRONG)])
def test_a_formula_that_cancels_on_the_cpu_may_cancel_on_the_device(shortfall, status):
    def kernel(x):  # XLA's erf stops just short of -1.
        return x * (1 + torch.erf(x / 2**0.5).clamp(min=shortfall - 1)) / 2

    assert check("gelu", kernel, F.gelu, torch.linspace(-9, 4, 1000)).status is status


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shortfall", "status"), [(2e-7, ParityStatus.PASSED), (1e-4, ParityStatus.WRONG)])
def test_gelu_may_cancel_where_no_large_element_shows_the_scale(shortfall, status, dtype, backward):
    def kernel(x):
        return (F.gelu(x.float()) + shortfall * x.float() / 2).to(dtype)

    x = torch.linspace(-9, -6, 100).to(dtype).requires_grad_()
    assert check("gelu", kernel, F.gelu, x, backward=backward).status is status


@pytest.mark.parametrize(("scale", "status"), [(1, ParityStatus.PASSED), (1.1, ParityStatus.WRONG)])
def test_a_norm_may_save_its_statistics_in_float32(scale, status):
    def reference(x):
        return torch.native_layer_norm(x, [8], None, None, 1e-5)

    def kernel(x):
        output, mean, deviation = reference(x.float())
        return output.half(), mean, scale * deviation

    assert check("native_layer_norm", kernel, reference, torch.randn(4, 8).half()).status is status


@pytest.mark.parametrize(
    ("reference", "point", "slope", "status"),
    [
        (F.hardswish, -3.0, -0.5, ParityStatus.PASSED),
        (F.hardswish, -3.0, -0.25, ParityStatus.PASSED),
        (F.hardswish, -3.0, -0.6, ParityStatus.WRONG),
        (F.hardswish, -3.5, -0.25, ParityStatus.WRONG),
        (F.relu6, 6.0, 1.0, ParityStatus.PASSED),
        (F.relu, 0.0, 1.0, ParityStatus.WRONG),
        (lambda x: 1 / (x + 3), -3.0, -5.0, ParityStatus.WRONG),
    ],
)
def test_at_a_kink_any_slope_between_the_two_sides_is_right(reference, point, slope, status):
    def kernel(x):
        return torch.cat([slope * x[:1], reference(x[1:])])

    x = torch.tensor([point, 1.0], requires_grad=True)
    assert check("f", kernel, reference, x, backward=True).status is status


def test_a_kink_does_not_excuse_other_elements():
    x = torch.tensor([-3.0, 1.0], requires_grad=True)
    finding = check("f", lambda x: -0.5 * x, F.hardswish, x, backward=True)
    assert "1 of 2 elements are wrong; the worst, at [1]" in finding.message
