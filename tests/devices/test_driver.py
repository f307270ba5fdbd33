import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.devices.driver import check_constraint, satisfies
from nightrig.errors import ConfigError

ASCENDING = [
    "9.9.9.9",
    "23.0.3.0",
    "24.1.rc1.0",
    "24.1.rc2.0",
    "24.1.RC2.2",
    "24.1.rc10.0",
    "24.1.0.0",
    "24.1.0.3",
]


def test_order():
    for i, version in enumerate(ASCENDING):
        for j, other in enumerate(ASCENDING):
            assert satisfies(version, f"<{other}") == (i < j)
            assert satisfies(version, other) == (i == j)


@pytest.mark.parametrize(
    ("version", "constraint", "expected"),
    [
        ("24.1.rc2.2", ">=24.1", True),
        ("24.1.rc2.2", ">=24.1.0", False),
        ("24.1.rc2.2", "== 24.1.RC2", True),
        ("25.2.1", "<=25.2", True),
        ("25.2.1", ">25.2", False),
        ("25.2", ">=25.2.0", True),
        ("25.5.1", " >=25.2 , <26, !=25.3.* ", True),
        ("26.0.rc2", ">=25.2,<26", False),
        ("550.54.15", ">=550.54.9", True),
        ("", "", True),
        ("", "<26", False),
    ],
)
def test_a_clause_compares_the_parts_that_it_gives(version, constraint, expected):
    assert satisfies(version, constraint) is expected


@pytest.mark.parametrize(
    "constraint", ["latest", ">=", "=>25", "~=25.2", ">=25 <26", ">=25,", "1." * 500 + "1"]
)
def test_bad_constraints(constraint):
    with pytest.raises(ConfigError, match="is not a driver constraint"):
        check_constraint(constraint)


parts = st.tuples(st.sampled_from(["", "rc"]), st.integers(0, 11)).map(lambda part: f".{part[0]}{part[1]}")
versions = st.lists(parts, max_size=3).map(lambda rest: "24" + "".join(rest))


@settings(derandomize=True, deadline=None, database=None)
@given(versions, versions)
def test_exactly_one_of_below_equal_and_above(version, other):
    assert sum(satisfies(version, sign + other) for sign in ("<", "==", ">")) == 1
    assert satisfies(version, version)
