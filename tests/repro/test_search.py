"""The pure parts of bisecting."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.repro.endpoints import torch_named
from nightrig.repro.probes import MISS_CHANCE, find_boundary, repeats_for


def search(count, first_bad, broken):
    asked = []

    def probe(place):
        asked.append(place)
        return "skip" if place in broken else "bad" if place >= first_bad else "good"

    return find_boundary(count, probe), asked


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.data(), st.integers(2, 80))
def test_the_answer_holds_the_boundary_and_is_as_narrow_as_it_can_be(data, count):
    first_bad = data.draw(st.integers(1, count - 1))
    broken = data.draw(st.sets(st.integers(0, count - 1))) - {0, count - 1}
    (good, bad), asked = search(count, first_bad, broken)
    assert good == max(place for place in range(first_bad) if place not in broken)
    assert bad == min(place for place in range(first_bad, count) if place not in broken)
    assert len(asked) == len(set(asked)) and not {0, count - 1} & set(asked)


def test_sixty_nights_with_two_broken_ones_never_take_more_than_eight_probes():
    pairs = [{one, other} for one in range(1, 59) for other in range(one + 1, 59)]
    assert (
        max(len(search(60, first_bad, broken)[1]) for first_bad in range(1, 60, 3) for broken in pairs) == 8
    )


def test_a_long_stretch_of_broken_nights_is_not_walked_through():
    (good, bad), asked = search(200, 190, set(range(40, 160)))
    assert (good, bad) == (189, 190)
    assert len(asked) <= 12


def test_repeats_make_a_missed_failure_unlikely():
    assert repeats_for(4, 4) == 1
    for failures in range(2, 20):
        assert (1 - failures / 20) ** repeats_for(failures, 20) <= MISS_CHANCE
    assert repeats_for(10, 20) <= 2 * math.log(MISS_CHANCE) / math.log(0.5)


def test_an_end_is_a_torch_or_else_a_run():
    assert {torch_named(text) for text in ("nightly-20261101", "20261101", "2026-11-01")} == {
        "nightly-20261101"
    }
    assert torch_named("2.15.0.dev20261101+cpu") == "2.15.0.dev20261101+cpu"
    assert not any(map(torch_named, ("20261225-020000-123456", "runs/a", "a.zip", "s3://ci/1.2")))
