"""An id means the same test in every process."""

import dataclasses
import datetime
import random
import sys
import uuid
from pathlib import Path
from unittest import mock

import pytest

from nightrig.agent.runners.identity import CollectedTests, Descriptions, without_addresses
from nightrig.values.attempt import Selection
from nightrig.values.events import Collected
from support.faults import FILE

DTYPES = """
import os, pathlib, pytest, unittest
class DType:
    def __init__(self, name): self.name = name
    def __repr__(self): return "torch." + self.name
starts = pathlib.Path(os.environ["FAULT_TMP"], "starts")
with starts.open("a") as file: file.write("x")
turn = starts.stat().st_size - 1 + int(os.environ.get("TURN", 0))
# Like list(set(...)) of real dtypes, the order is another in each process.
FLOATS = [DType(name) for name in ("half", "bfloat", "float")]
FLOATS = FLOATS[turn % 3:] + FLOATS[:turn % 3]
def check(dtype):
    print("ran", dtype)
    if dtype.name == "half": os._exit(1)
    assert dtype.name != "bfloat"
"""
SUITES = {
    "marks": DTYPES + '@pytest.mark.parametrize("dtype", FLOATS)\ndef test(dtype): check(dtype)',
    "methods": DTYPES
    + "class T(unittest.TestCase): pass\n"
    + "for n, dtype in enumerate(FLOATS): setattr(T, f'test_{n}', lambda self, dtype=dtype: check(dtype))",
    "classes": DTYPES
    + "class Base:\n    def test(self): check(self.dtype)\n"
    + "for n, dtype in enumerate(FLOATS):\n"
    + "    vars()[f'T_{n}'] = type(f'T_{n}', (Base, unittest.TestCase), {'dtype': dtype})",
    "objects": DTYPES
    + "class T(unittest.TestCase):\n    def test(self): check(self.dtype)\n"
    + "def load_tests(*_):\n    cases = [T('test') for _ in FLOATS]\n"
    + "    for case, dtype in zip(cases, FLOATS): case.dtype = dtype\n    return unittest.TestSuite(cases)",
}


@pytest.mark.parametrize(
    ("runner", "suite", "second"),
    [
        ("pytest", "marks", "test[dtype1]"),
        ("pytest", "methods", "T::test_1"),
        ("unittest", "methods", "T::test_1"),
        ("pytest", "classes", "T_1::test"),
        ("unittest", "objects", "T::test#2"),
    ],
)
def test_parameters_from_a_set_survive_crashes_retries_and_later_attempts(run, runner, suite, second):
    files, order, second = {FILE: SUITES[suite]}, {runner: (FILE,)}, f"{FILE}::{second}"
    done = run(files, retries=1, **order)
    assert list(done.tries.values()) == [["crashed"] * 2, ["failed"] * 2, ["passed"]]
    first = done.one(Collected)

    again = run(
        files, env={"TURN": "1"}, selection=Selection((second,), parameters=first.parameters), **order
    )
    assert again.outcomes == {second: "failed"} and "ran torch.bfloat" in again.log

    resumed = Selection(done=first.tests, parameters=first.parameters)
    assert run(files, env={"TURN": "1"}, selection=resumed, **order).one(Collected).digest == first.digest
    other_shard = run(files, env={"TURN": "1"}, selection=Selection(done=first.tests), **order)
    assert other_shard.one(Collected).digest != first.digest


def test_addresses_leave_the_id_and_a_set_is_sorted(run):
    text = """
    import os, pytest
    class Kind:
        def __init__(self, name): self.name = name
    def dense(): pass
    def test_crash(): os._exit(1)
    @pytest.mark.parametrize("layout", [dense, "<Written at 0xdeadbeef>"], ids=str)
    def test_address(layout): pass
    @pytest.mark.parametrize("kind", set(map(Kind, "fedcba")))
    def test_set(request, kind): assert request.node.name == f"test_set[kind{'abcdef'.index(kind.name)}]"
    """
    outcomes = run({FILE: text}).outcomes
    assert list(outcomes.values()) == ["crashed"] + ["passed"] * 8
    assert list(outcomes)[1:3] == [
        f"{FILE}::test_address[<function dense>]",
        f"{FILE}::test_address[<Written at 0xdeadbeef>]",
    ]


@pytest.mark.parametrize("name", ["test[0x10-0xdeadbeef]", "test[dtype0]", "test[error at 0x10]"])
def test_ordinary_ids_stay(name):
    assert without_addresses(name, Path("missing.py")) == name


@dataclasses.dataclass
class Holder:
    value: object


class Tensor:
    shape = ()

    def __repr__(self):
        raise SystemExit("a tensor was printed")


@pytest.mark.parametrize(
    "make", [object, mock.Mock, Tensor, uuid.uuid4, datetime.datetime.now, lambda: Holder(random.random())]
)
def test_what_varies_by_itself_does_not_change_a_description(make):
    first, second = make(), make()
    assert Descriptions()({"x": first}) == Descriptions()({"x": second}) != ""


def test_a_description_ends_at_a_cycle_and_is_empty_for_plain_data():
    loop = [int]
    loop.append(loop)
    assert "int" in Descriptions()(loop) and Descriptions()({"shape": (2, 3), "name": "x"}) == ""


@pytest.mark.parametrize("seed", range(20))
def test_an_id_keeps_its_parameters_or_is_left_out(seed):
    chance = random.Random(seed)

    def collect(earlier):
        found = CollectedTests(earlier)
        for number, value in enumerate(chance.choices(range(5), k=4)):
            found.add(f"test[x{number}]", value, "test", {"x": Holder(value)})
        return found

    first = collect({})
    second = collect(first.parameters)
    assert second.tests.items() <= first.tests.items()


def test_lambdas_and_tuples_with_none_are_told_apart():
    describe = Descriptions()
    assert len({describe(each) for each in (lambda x: x.sin(), lambda x: x.cos(), lambda x: x.cos(2))}) == 3
    assert sys.version_info >= (3, 12) or "" != describe((1, None)) != describe((2, None))
