"""How a try is compared with the recorded failure, and how two locks are split into steps."""

import functools

from msgspec.structs import replace

from nightrig.repro.lock_changes import steps_between
from nightrig.repro.tries import TryMatch, match_failures
from nightrig.values.device import Device
from nightrig.values.lock import Lock, Tree, Wheel
from nightrig.values.result import JobResult, TestResult
from nightrig.values.suite import Suite


def test_a_test_that_did_not_run_has_not_passed():
    tests = (TestResult("a.py::skipped", "skipped", "no chip"), TestResult("a.py::lost", "not_run", "why"))
    wanted = dict.fromkeys(
        ["a.py::skipped", "a.py::lost", "a.py::gone", "b.py", "a.py", "nightrig::import"], "x"
    )
    kinds = [match.kind for match in match_failures(JobResult("j", {}, "fail", tests=tests), wanted).values()]
    assert kinds == ["absent"] * 4 + ["passed"] * 2
    blocked = JobResult("j", {}, "fail", tests=(TestResult("nightrig::install", "failed", "no wheel"),))
    assert set(match_failures(blocked, wanted).values()) == {TryMatch("absent", "no wheel")}


def wheel(name, version, content="", layer="dependencies"):
    return Wheel(name, version, f"{name}.whl", f"{name}{version}{content}", layer)


def test_the_steps_between_two_locks_add_first_remove_last_and_end_at_the_bad_lock():
    settings = {"device": "cpu", "python": "3.11", "arch": "x86_64"}
    wheels = (
        wheel("dropped", "1"),
        wheel("rebuilt", "1"),
        wheel("same", "1"),
        wheel("cmake", "3", layer="build"),
    )
    good = Lock(job="j", axes={}, settings=settings, suite=Suite(), device=Device(), wheels=wheels)
    bad = replace(
        good,
        wheels=(
            wheel("rebuilt", "1", "b"),
            wheel("same", "1"),
            wheel("z", "1"),
            wheel("cmake", "4", layer="build"),
        ),
        base_image="other",
        source=Tree("git", "u", commit="c"),
        suite=Suite(retries=2),
    )
    steps = steps_between(good, bad)
    names = [
        "z",
        "rebuilt",
        "build requirements",
        "base image",
        "suite source",
        "suite definition",
        "dropped",
    ]
    assert [step.change.name for step in steps] == names
    assert (
        functools.reduce(lambda lock, step: step.apply(lock), steps, good).fingerprint() == bad.fingerprint()
    )
    (only,) = steps_between(good, replace(bad, settings=settings | {"python": "3.12"}))
    assert only.change.after == "3.12 on x86_64"
