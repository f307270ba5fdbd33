"""What a result says beside its outcome, and what a failed test must not explain."""

import subprocess

import pytest

from nightrig.values.attempt import Selection
from nightrig.values.events import Problem
from support.agent import PYTHON, Attempt
from support.faults import FILE, between, hook

FAILS = between("def test_fault(): assert False")
LOOP_GATE = """
import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtestloop(session):
    yield
    session.testsfailed += 1
"""


@pytest.mark.parametrize(
    "gate",
    [
        hook("pytest_sessionfinish(session)", "session.exitstatus = 1"),
        hook("pytest_sessionfinish(session, exitstatus)", "session.exitstatus = exitstatus or 1"),
        hook("pytest_unconfigure()", "__import__('atexit').register(os._exit, 1)"),
        hook("pytest_runtest_teardown(item)", "item.session.shouldfail = item.name == 'test_last'"),
        {"conftest.py": LOOP_GATE},  # As pytest-cov does for --cov-fail-under.
    ],
)
def test_a_failed_test_does_not_explain_the_runners_status(run, gate):
    done = run({FILE: FAILS, "test_bad.py": "import nothing", **gate})
    assert " 1" in done.one(Problem).message and list(done.outcomes.values()).count("failed") == 1


def test_failures_alone_are_no_problem_of_the_job(run):
    body = """
    def test_fault(): assert False
    class T(unittest.TestCase):
        def test_sub(self):
            for n in range(2):
                with self.subTest(n=n): assert False
    """
    assert not run({FILE: between(body), "test_bad.py": "import nothing"}).all(Problem)


CASES = """
import unittest
def leak(*_): raise OSError("leak")
class A(unittest.TestCase):
    tearDown = leak
    def test_teardown_after_failure(self): assert False
    def test_teardown_after_pass(self): pass
class B(unittest.TestCase):
    def test_plain(self): assert False
    def test_teardown_in_cleanup(self): self.addCleanup(leak); assert False
class C(unittest.TestCase):
    tearDownClass = classmethod(leak)
    def test_teardown_of_class(self): assert False
class D(unittest.TestCase):
    setUp = leak
    def test_not_run_set_up(self): pass
class E(unittest.TestCase):
    setUpClass = classmethod(leak)
    def test_not_run_class(self): pass
"""
FUNCTIONS = """
import pytest
@pytest.fixture
def leaking():
    yield
    leak()
@pytest.fixture
def broken(): leak()
def test_teardown_of_fixture(leaking): assert False
@pytest.mark.xfail
def test_teardown_of_xfail(leaking): assert False
@pytest.mark.xfail
def test_xfail(): assert False
@pytest.mark.xfail(run=False)
def test_not_run_marked(): pass
@pytest.mark.xfail
def test_not_run_fixture(broken): pass
def test_not_run_call(): pytest.xfail("no backend")
"""


@pytest.mark.parametrize(
    ("runner", "text", "count"), [("unittest", CASES, 7), ("pytest", CASES + FUNCTIONS, 13)]
)
def test_a_result_says_whether_the_test_ran_and_what_its_teardown_raised(run, runner, text, count):
    done = run({FILE: text}, **{runner: (FILE,)})
    assert len(done.outcomes) == count
    for test in done.outcomes:
        result = done.result(test)
        assert result.ran == ("not_run" not in test), test
        assert result.teardown == ("OSError: leak" if "teardown" in test else ""), test
        assert not result.teardown or result.outcome in ("failed", "error"), test
        assert result.shared_teardown == test.endswith("teardown_of_class"), test


SUBTESTS = """
import unittest
class T(unittest.TestCase):
    def test_all_skipped(self):
        for n in range(2):
            with self.subTest(n=n): self.skipTest("no device")
    def test_one_skipped(self):
        with self.subTest(n=0): pass
        with self.subTest(n=1): self.skipTest("no device")
    def test_many(self):
        for n in range(20):
            with self.subTest(n=n): raise KeyError("long " * 50)
"""


@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_skipped_subtests_are_no_pass_and_a_long_list_of_failed_ones_is_counted(run, runner):
    done = run({FILE: SUBTESTS}, **{runner: (FILE,)})
    version = subprocess.check_output([PYTHON, "-c", "import pytest; print(pytest.version_tuple[0])"])
    if runner == "pytest" and int(version) < 9:
        # Before version 9, pytest ends a test at its first subtest that is skipped or fails.
        assert sorted(done.outcomes.values()) == ["failed", "skipped", "skipped"]
        return
    assert done.result(f"{FILE}::T::test_all_skipped").outcome == "skipped"
    assert done.result(f"{FILE}::T::test_one_skipped").outcome == "passed"
    assert done.result(f"{FILE}::T::test_many").message.endswith("\n20 failures in all")


def test_unittest_follows_a_link_to_a_package_but_not_in_a_circle(tmp_path):
    case = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): assert False"
    attempt = Attempt(
        tmp_path, {"t/__init__.py": "", "x/__init__.py": "", "x/test_x.py": case}, unittest=("t",)
    )
    (attempt.source / "t/more").symlink_to("../x")
    (attempt.source / "x/back").symlink_to("../t")
    (attempt.source / "x/here").symlink_to(".")
    assert attempt.run().outcomes == {"t/more/test_x.py::T::test_it": "failed"}


def test_a_test_that_replaces_system_functions_keeps_its_failure(run):
    """Like pyfakefs and freezegun, this replaces the functions in every module that has imported them."""
    body = """
    import json
    def test_fault(monkeypatch):
        real = [os.write, os.open, os.getpid, time.monotonic, json.dumps]
        ours = [module for name, module in sys.modules.items() if name.startswith("nightrig")]
        for module in [os, time, json, *ours]:
            for name, value in list(vars(module).items()):
                if any(value is function for function in real):
                    monkeypatch.setattr(module, name, lambda *args, **kwargs: 1 / 0)
        os.chdir(".")
        raise ValueError("no checkpoint")
    """
    result = run({FILE: between(body)}).result(f"{FILE}::test_fault")
    assert (result.outcome, result.message) == ("failed", "ValueError: no checkpoint")


def test_unittest_finds_the_tests_of_packages(run):
    case = (
        "import os, unittest\nclass T(unittest.TestCase):\n def test_a(self): {}\n def test_b(self): pass\n"
    )
    files = {
        "made/__init__.py": case.format("assert False")
        + "def load_tests(loader, tests, pattern): return tests",
        "made/test_left_out.py": case.format("pass"),
        "plain/__init__.py": case.format("pass"),
        "walks/__init__.py": "def load_tests(loader, _, names): return loader.discover(__path__[0], names)",
        "walks/test_inner.py": "from . import load_tests as _\n" + case.format("os._exit(1)"),
        "wrong/__init__.py": "def load_tests(*_): raise OSError('no list')",
    }
    done = run(files, unittest=(".",))
    assert {test: outcome for test, outcome in done.outcomes.items() if "wrong" not in test} == {
        "made/__init__.py::T::test_a": "failed",
        "made/__init__.py::T::test_b": "passed",
        "plain/__init__.py::T::test_a": "passed",
        "plain/__init__.py::T::test_b": "passed",
        "walks/test_inner.py::T::test_a": "crashed",
        "walks/test_inner.py::T::test_b": "passed",
    }
    (wrong,) = (test for test in done.outcomes if "wrong" in test)
    assert "no list" in done.text(wrong)


def test_keywords_do_not_hide_a_class_that_cannot_be_collected(run):
    text = (
        "import pytest\nclass TestX:\n    @pytest.mark.parametrize('x', [1])\n    def test_conv(self): pass"
    )
    done = run({FILE: text}, selection=Selection(keywords="conv"))
    assert done.outcomes == {f"{FILE}::TestX": "error"}
