import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.parity.rule import Tolerance, compare

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def normal(count=100_000, seed=0):
    return torch.randn(count, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def judge(actual, precise, **options):
    return compare("output", actual, precise.to(actual.dtype), lambda: precise, **options)


def test_five_nans_among_many_are_wrong():
    actual = normal().float()
    actual[10:15] = math.nan
    result = judge(actual, normal())
    assert result.wrong_elements == 5
    assert "at [10], is nan" in result.problem


def test_five_values_off_by_one_are_wrong():
    actual = normal().float()
    actual[::20_000] += 1
    assert judge(actual, normal()).wrong_elements == 5


@pytest.mark.parametrize("scale", [1e-4, 1e-12, 1e-30])
def test_doubling_is_wrong_at_any_scale(scale):
    precise = normal() * scale
    assert judge((2 * precise).float(), precise).problem


def test_doubling_only_the_small_elements_is_wrong():
    precise = torch.cat([normal(100) * 1e4, normal(1000) * 1e-4])
    actual = precise.float()
    actual[100:] *= 2
    assert judge(actual, precise).wrong_elements > 990


def test_small_elements_that_come_of_cancellation_are_allowed_their_noise():
    left, right = normal(64 * 512).view(64, 512).float(), normal(64 * 512, 1).view(512, 64).float()
    precise = left.double() @ right.double()
    other_order = left.flip(1) @ right.flip(0)
    terms = torch.full_like(precise, 512**0.5)
    assert not compare("output", other_order, left @ right, lambda: precise, [terms]).problem


def test_a_correctly_rounded_result_passes_where_the_cpu_is_worse():
    precise = normal()
    result = compare("output", precise.bfloat16(), (precise * 1.01).bfloat16(), lambda: precise)
    assert not result.problem
    assert 0 < result.error < result.cpu_error


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(FLOATS), st.integers(1, 300), st.integers(0, 99), st.integers(-2, 3))
def test_one_ulp_passes_and_ten_percent_does_not(dtype, count, seed, exponent):
    precise = (normal(count, seed).abs() + 0.1) * 10.0**exponent
    rounded = precise.to(dtype)
    assert not judge(torch.nextafter(rounded, torch.zeros_like(rounded)), precise).problem
    assert judge((precise * 1.1).to(dtype), precise).problem


@pytest.mark.parametrize(
    ("actual", "precise", "right"),
    [
        (math.nan, math.nan, True),
        (math.inf, math.inf, True),
        (math.inf, 1e9, True),
        (math.inf, 65500.0, True),
        (-math.inf, math.inf, False),
        (math.nan, math.inf, False),
        (math.inf, 60000.0, False),
        (65504.0, 1e9, False),
        (0.0, math.nan, False),
        (0.0, 1e-6, True),
    ],
)
def test_the_edges_of_half_precision(actual, precise, right):
    result = judge(torch.tensor([1.0, actual]).half(), torch.tensor([1.0, precise], dtype=torch.float64))
    assert (not result.problem) == right


def test_an_infinity_does_not_excuse_its_neighbours():
    precise = torch.tensor([math.inf, 1.0], dtype=torch.float64)
    assert judge(torch.tensor([math.inf, 1.01]), precise).problem


def test_integers_must_be_equal_beyond_float64s_reach():
    cpu = torch.tensor([2**60, 5])
    assert "1 of 2 elements differ" in judge(torch.tensor([2**60 + 1, 5]), cpu).problem


def test_shape_and_dtype_are_checked():
    cpu = torch.ones(3)
    assert "shape" in compare("output", torch.ones(1, 3), cpu, lambda: None).problem
    assert "dtype" in compare("output", cpu.double(), cpu, lambda: None).problem


def test_complex_numbers_are_judged_by_both_parts():
    precise = torch.complex(normal(50), normal(50, 1))
    assert not judge((precise * (1 + 2e-7)).cfloat(), precise).problem
    assert judge(precise.conj().resolve_conj().cfloat(), precise).problem


def test_a_tolerance_replaces_the_rule_either_way():
    precise = normal(100)
    assert not judge((precise * 1.01).float(), precise, tolerance=Tolerance(rtol=0.02)).problem
    assert not judge((precise + 0.01).float(), precise, tolerance=Tolerance(atol=0.02)).problem
    assert not judge(precise.float(), precise, tolerance=Tolerance()).problem
    assert judge((precise * (1 + 2e-7)).float(), precise, tolerance=Tolerance()).problem
