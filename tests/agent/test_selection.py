import gzip
import hashlib
import json
import re
import time
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.agent.claims import Claims
from nightrig.agent.matching import Disabled, Patterns, owners
from nightrig.agent.order import Order
from nightrig.agent.pending_tests import PendingTests
from nightrig.agent.runners.identity import Distinct
from nightrig.agent.selection import split
from nightrig.values.attempt import Selection, Shard, Skips
from nightrig.values.events import Collected, Taken
from nightrig.values.suite import Command

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
CASES = "import unittest\nclass T(unittest.TestCase):\n" + "".join(
    f" def test_{n}(s): pass\n" for n in "abcd"
)
IDS = [f"test_x.py::T::test_{name}" for name in "abcd"]
RUNNERS = {"pytest": (), "unittest": ("test_x.py",), "commands": dict.fromkeys(IDS, Command("true"))}


@pytest.mark.parametrize(
    ("key", "covers"),
    [
        ("a/t.py::C::test[x::y]", True),
        ("a/t.py::C::test", True),
        ("a/t.py::C", True),
        ("a/t.py", True),
        ("a", True),
        ("*::test[x*]", True),
        ("a/?.py", True),
        ("a/t.py::C::tes", False),
        ("a/t.py::C::test[x", False),
        ("a/[st].py*", False),
    ],
)
def test_patterns(key, covers):
    assert Patterns({key: ""}).match("a/t.py::C::test[x::y]") == (key if covers else None)


@quick
@given(
    st.lists(st.lists(st.sampled_from(["test_a", "test_b", "::", "[", "*", "?"]), max_size=5).map("".join))
)
def test_the_index_finds_what_a_scan_finds(keys):
    def covers(key, test):
        pattern = re.escape(key).replace(r"\*", ".*").replace(r"\?", ".")
        return any(re.fullmatch(pattern, owner) for owner in owners(test))

    patterns = Patterns([*keys, *(f"other{number}*" for number in range(40))])
    for test in ("test_a::test_b", "test_b::test_a[test_b]", "test_a::test_a::test_b"):
        assert (patterns.match(test) is not None) == any(covers(key, test) for key in keys)


@pytest.mark.parametrize(
    ("key", "test", "covers"),
    [
        ("test_x (__main__.TestA)", "TestACPU::test_x_cpu_float32", True),
        ("test_x (other.module.TestA)", "TestA::test_x_int8", True),
        ("test_x (__main__.TestA)", "TestACPU::test_x_cpu", False),
        ("test_x_cpu (__main__.TestA)", "TestACPU::test_x_cpu_float32", False),
        ("test_x (__main__.TestAPRIVATEUSE1)", "TestANPU::test_x_npu_bool", True),
        ("test_x (__main__.TestANPU)", "TestAPRIVATEUSE1::test_x", True),
        ("test_x (__main__.TestA_Kind.ONE)", "TestA_Kind.ONECPU::test_x", True),
        ("test_x (__main__.TestA)", "TestAMLU::test_x_mlu_float32", True),
        ("test_x (__main__.TestA)", "TestAPRIVATEUSE1::test_x_musa_int8", True),
        ("test_x (__main__.TestA)", "TestAMLU::test_x_large_float32", False),
        ("test_x (__main__.TestA)", "TestAMLU::test_x_large_mlu_float32", False),
        ("test_x (__main__.TestAB)", "TestA::test_x", False),
        ("test_x ( main .TestA)", "TestB::test_x", False),
    ],
)
def test_disabled(key, test, covers):
    assert Disabled({key: ""}).match(f"test/t.py::{test}") == (key if covers else None)


def test_a_real_list_of_disabled_tests(shared):
    keys = json.loads(gzip.decompress((shared / "data/torch_npu-disabled-tests.json.gz").read_bytes()))
    disabled = Disabled(keys)
    assert len(disabled.malformed) == 3
    for key in keys.keys() - set(disabled.malformed):
        name, owner = key.split()
        assert disabled.match(f"t.py::{owner[1:-1].rpartition('.')[2]}::{name}"), key


@quick
@given(st.dictionaries(st.text("abc", max_size=4), st.none() | st.floats(0, 100)), st.integers(1, 5))
def test_shards_part_the_tests_in_any_order_of_collection(timed, count):
    tests, durations = list(timed), {test: time for test, time in timed.items() if time is not None}
    homes = split(tests, durations, count)
    assert list(homes) == tests and set(homes.values()) <= set(range(1, count + 1))
    assert split(tests[::-1], durations, count) == homes


@quick
@given(st.lists(st.sampled_from(["a", "a#2", "a#3", "\udcff", "\\udcff"])))
def test_ids_stay_distinct(ids):
    assert len({name.encode() for name in map(Distinct(), ids)}) == len(ids)


@pytest.mark.parametrize("runner", RUNNERS)
def test_each_runner_obeys_the_selection(run, runner):
    def select(**selection):
        return run({"test_x.py": CASES}, selection=Selection(**selection), **{runner: RUNNERS[runner]})

    a, b, c, d = IDS
    done = select(only=(c, "test_x.py::T::test_gone", a))
    assert list(done.outcomes.items()) == [
        ("test_x.py::T::test_gone", "not_run"),
        (c, "passed"),
        (a, "passed"),
    ]

    skips = Skips(patterns={"*_b": "too slow"}, disabled={"test_d (__main__.T)": ""})
    done = select(shards=(Shard(2, 2),), durations={a: 9, b: 1, c: 1, d: 1}, done=(d,), skips=skips)
    assert (done.one(Collected).tests, done.one(Collected).total) == ((b, c, d), 4)
    assert (done.outcomes, done.result(b).message) == ({b: "skipped", c: "passed"}, "too slow")

    inverted = Skips(skips.patterns, skips.disabled, inverted=True)
    assert select(skips=inverted).outcomes == {b: "passed", d: "passed"}


def test_only_collects_just_its_files_and_can_name_a_file(run):
    files = {"test_x.py": CASES, "test_mended.py": "", "test_bad.py": "import os; os._exit(0)"}
    done = run(files, selection=Selection(only=("test_mended.py", IDS[0])))
    assert done.outcomes == {"test_mended.py": "passed", IDS[0]: "passed"}


def test_a_shard_takes_only_the_unclaimed_tests_of_shards_that_have_started(run, tmp_path):
    (folder := tmp_path / "claims").mkdir()
    digest = hashlib.sha256("\0".join(IDS).encode()).hexdigest()
    Claims(str(folder), 2, digest)
    Claims(str(folder), 3, digest).claim(IDS[2])
    Claims(str(folder), 4, "it collected other tests")
    selection = Selection(shards=(Shard(1, 4),))
    done = run({"test_x.py": CASES}, selection=selection, inherited={"NIGHTRIG_CLAIMS": str(folder)})
    assert (list(done.tries), done.one(Taken).id) == (IDS[:2], IDS[1])


@pytest.mark.parametrize(("hours_left", "following"), [(2, IDS[1]), (0.1, "")])
def test_a_shard_takes_no_test_near_its_own_time_limit(attempt, tmp_path, monkeypatch, hours_left, following):
    monkeypatch.setenv("NIGHTRIG_CLAIMS", str(tmp_path))
    Claims(str(tmp_path), 2, hashlib.sha256("\0".join(IDS[:2]).encode()).hexdigest())
    order = Order(attempt({}, selection=Selection(shards=(Shard(1, 2),))).inbox / "order.json")
    events = SimpleNamespace(write=lambda *_, **__: None)
    deadline = time.monotonic() + 3600 * hours_left
    tests = PendingTests(SimpleNamespace(order=order, events=events, deadline=deadline))
    tests.open(IDS[:2], order.selection)
    assert tests.claim_next(running=IDS[0]) == following
