"""Faults and rounding. test_sim.py runs this file in a process that has the device."""

import re
import threading
import time

import pytest
import torch

from nightrig_sim import planted, rounding


def ones(*shape, **options):
    return torch.ones(*shape, device="sim", **options)


def test_scale_covers_overloads_and_ends_with_its_block():
    x = ones(2)
    with planted(" scale:aten::add:by=2 , scale:aten.mul.Tensor:by=3,"):
        assert (x + x).tolist() == [4, 4]
        assert ones(2).add_(1).tolist() == [4, 4]
        assert torch.add(x, x, out=ones(0)).tolist() == [4, 4]
        assert (x * x).tolist() == [3, 3]
        assert ones(2).mul_(1).tolist() == [1, 1]
        assert (torch.ones(2) + 1).tolist() == [2, 2]
    assert (x + x).tolist() == [2, 2]
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool])
def test_element_changes_one(dtype):
    x = ones(4, 5, dtype=dtype)
    with planted("element:mul"):
        assert (x * x).cpu().ne(1).sum() == 1


def test_nan():
    with planted("nan:exp"):
        assert ones(9).exp().isnan().sum().item() == 1
        assert ones(0).exp().shape == (0,)


def test_missing_and_fallback():
    with planted("missing:erf"), pytest.raises(NotImplementedError, match=r"'aten::erf' .* 'sim' backend"):
        ones(1).erf()
    with (
        planted("fallback:neg"),
        pytest.warns(UserWarning, match="'aten::neg' .* fall back to run on the CPU"),
    ):
        assert ones(1).neg().item() == -1


def test_poison_spoils_all_that_follows():
    with planted("poison:tanh"):
        assert ones(4).sum().item() == 4
        with pytest.raises(RuntimeError, match="SIM FATAL"):
            ones(1).tanh()
        assert ones(4).sum().item() != 4
        assert torch.ones(4).sum().item() == 4
    assert ones(4).sum().item() == 4


def test_mixed_refuses_a_cpu_scalar():
    assert torch.minimum(ones(1), torch.tensor(0.0)).item() == 0
    with planted("mixed:minimum"):
        assert torch.minimum(ones(1), ones(())).item() == 1
        with pytest.raises(RuntimeError, match="same device"):
            torch.minimum(ones(1), torch.tensor(0.0))


def test_slow_and_hang():
    start = time.monotonic()
    with planted("slow:cos:seconds=0.05"):
        ones(1).cos()
    assert time.monotonic() - start >= 0.05
    with planted("hang:sinc"):
        thread = threading.Thread(target=ones(1).sinc, daemon=True)
        thread.start()
        thread.join(0.3)
        assert thread.is_alive()


def test_when_backward():
    x = ones(1, requires_grad=True)
    with planted("scale:mul:by=2:when=backward"):
        y = x * 3
        y.backward()
    assert (y.item(), x.grad.item()) == (3, 6)


def test_when_noncontiguous_on_a_chip_and_in_a_dtype():
    x = ones(2, 2)
    with planted("nan:neg:when=noncontiguous,nan:abs:chip=2,nan:exp:dtype=float16"):
        for healthy in (x.neg(), x.abs(), x.exp()):
            assert not healthy.isnan().any()
        with torch.sim.device(2):
            for faulty in (x.t().neg(), x.abs(), x.half().exp()):
                assert faulty.isnan().any()


def test_when_compiled():
    def square(x):
        return x * x

    def value_and_gradient(function):
        x = ones(1, requires_grad=True)
        y = function(x)
        y.backward()
        return y.item(), x.grad.item()

    with planted("scale:mul:by=2:when=compiled"):
        assert value_and_gradient(square) == (1, 2)
        assert value_and_gradient(torch.compile(square, backend="aot_eager", fullgraph=True)) == (2, 4)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("scale", "write KIND:OPERATOR"),
        ("scal:add", "kind 'scal' is not one of scale,"),
        ("scale:gellu", "no operator aten::gellu. Close names: gelu"),
        ("scale:add.Tensr", "no operator aten::add.Tensr"),
        ("scale:linear", "made of other operators"),
        ("scale:view", "is a view"),
        ("nan:add:by=2", "key 'by' is not one of when, chip, rank, dtype"),
        ("scale:add:by=much", "much"),
        ("scale:add:by=1:by=2", "given twice"),
        ("nan:add:when=never", "'never' is not one of backward,"),
        ("nan:add:chip=-1", "whole number"),
        ("nan:all_reduce:rank=last", "rank must be a whole number"),
        ("nan:allreduce", "Close names: all_reduce"),
        ("hang:distributed.add", "collective 'add' is not one of all_gather,"),
        ("scale:barrier", "scale cannot change the result of barrier"),
        ("nan:add:dtype=add", "not a dtype"),
        ("slow:add:seconds=-1", "0 or more"),
    ],
)
def test_a_bad_entry_is_named_and_plants_nothing(entry, message):
    with (
        pytest.raises(ValueError, match=f"{re.escape(repr(entry))}: .*{re.escape(message)}"),
        planted(f"nan:neg,{entry}"),
    ):
        pass
    assert ones(1).neg().item() == -1


@pytest.fixture
def three_ulps(monkeypatch):
    monkeypatch.setattr(rounding, "ULPS", 3)


@pytest.mark.parametrize(
    ("dtype", "integer", "most"),
    [(torch.float64, torch.int64, 3), (torch.float32, torch.int32, 3), (torch.bfloat16, torch.int16, 1)],
)
def test_rounding_is_small_and_repeatable(three_ulps, dtype, integer, most):
    x = torch.linspace(-9, 9, 5000).to(dtype)
    found = x.sim().sin().cpu()
    assert (found.view(integer) - x.sin().view(integer)).abs().max() == most
    assert found.abs().max() <= 1
    assert torch.equal(found, x.sim().sin().cpu())


def test_rounding_spares_exact_results(three_ulps):
    x = torch.randn(50, 50)
    for call in (
        torch.clone,
        torch.relu,
        torch.floor,
        torch.neg,
        lambda x: x + x * x,
        lambda x: x.double(),
        lambda x: x.sort().values,
        lambda x: x.max(0).values,
        lambda x: torch.cat([x, x[x > 0].view(-1)[:50][None]]),
        lambda x: torch.ones_like(x).sum(),
        lambda x: x.new_tensor([float("inf"), 0]).sqrt(),
    ):
        assert torch.equal(call(x.sim()).cpu(), call(x))
