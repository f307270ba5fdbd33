import os

import pytest

from nightrig.values.attempt import Selection
from nightrig.values.events import Check, End, Facts, Problem, Table
from nightrig.values.suite import Command
from support.agent import is_alive, write_files
from support.faults import FILE, between

UNITTEST = """
import os, unittest
class A(unittest.TestCase):
    def test_crash(self): os._exit(0)
    def test_sub(self):
        for n in range(3):
            with self.subTest(n=n): self.assertEqual(n, 2)
    @unittest.expectedFailure
    def test_x(self): assert False
    def test_z(self): pass
    @classmethod
    def tearDownClass(cls): raise OSError("busy")
class B(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise OSError("no data")
    def test_1(self): pass
    def test_2(self): pass
class C(unittest.TestCase):
    count = 0
    @classmethod
    def setUpClass(cls): cls.count += 1
    def test_1(self): self.skipTest("later")
    def test_2(self): assert self.count == 1
    def test_3(self): assert self.count == 1
class D(unittest.TestCase):
    def run(self, result): pass
    def test_never_run(self): pass
"""


def test_unittest(run):
    done = run({"test.py": UNITTEST, "bad.py": "import nothing"}, unittest=("test.py", "bad.py"))
    assert {test.removeprefix("test.py::"): outcome for test, outcome in done.outcomes.items()} == {
        "bad.py": "error",
        "A::test_crash": "crashed",
        "A::test_sub": "failed",
        "A::test_x": "xfailed",
        "A::test_z": "error",
        "B::test_1": "error",
        "B::test_2": "error",
        "C::test_1": "skipped",
        "C::test_2": "passed",
        "C::test_3": "passed",
        "D::test_never_run": "error",
    }
    assert "0 != 2" in done.text("test.py::A::test_sub") and "1 != 2" in done.text("test.py::A::test_sub")
    assert list(run({"test.py": UNITTEST}, unittest=("test.py", "-k", "_3")).outcomes) == [
        "test.py::C::test_3"
    ]
    assert "no such file" in run({}, unittest=("typo.py",)).all(Problem)[0].message


def test_forked_tests_are_isolated_and_truthful(run):
    body = """
    def test_spoils(): sys.spoiled = True
    def test_clean(): assert not hasattr(sys, "spoiled")
    @pytest.mark.xfail
    def test_crash(): os._exit(0)
    class T(unittest.TestCase):
        def test_sub(self):
            with self.subTest(): assert False
    """
    option = "def pytest_addoption(parser): parser.addoption('--forked', action='store_true')"
    files = {FILE: between(body), "pytest_forked.py": option}
    done = run(files, pytest=("-p", "pytest_forked", "--forked"), env={"PYTHONPATH": "."})
    assert list(done.outcomes.values()) == ["passed", "passed", "passed", "crashed", "failed", "passed"]


def test_commands(run):
    case = '<testcase classname="k" name="{}">{}</testcase>'
    junit = "<testsuite>" + case.format("a", "") + case.format("a", "<failure/>")
    commands = {
        "good": Command("echo Using device: npu", expect=("device: npu$",)),
        "wrong device": Command("echo Using device: cpu", expect=("npu",)),
        "pipe": Command("false | cat"),
        "cases": Command("cp whole.xml r.xml", junit="r.xml"),
        "stale": Command("true", junit="r.xml"),
        "torn": Command("cp torn.xml r.xml", junit="r.xml"),
        "header": Command("cp header.xml r.xml", junit="r.xml"),
        "idle": Command("cp idle.xml r.xml", junit="r.xml"),
        "empty": Command("echo '<testsuite/>' > r.xml", junit="r.xml"),
    }
    files = {"whole.xml": junit + "</testsuite>", "torn.xml": junit}
    files["header.xml"] = f'<testsuite errors="1">{case.format("a", "")}</testsuite>'
    files["idle.xml"] = f"<testsuite>{case.format('a', '<skipped/>')}</testsuite>"
    done = run(files, commands=commands, expect=("^Using device: cpu", "wrong device"))
    assert done.outcomes == {
        "good": "passed",
        "wrong device": "failed",
        "pipe": "failed",
        "stale": "error",
        "empty": "error",
        "header": "error",
        "header::k::a": "passed",
        "idle": "skipped",
        "idle::k::a": "skipped",
        "cases": "passed",
        "cases::k::a": "passed",
        "cases::k::a#2": "failed",
        "torn": "error",
        "torn::k::a": "passed",
        "torn::k::a#2": "failed",
    }
    assert done.one(End).matched == ("^Using device: cpu",)
    again = run(files, commands=commands, selection=Selection(only=("cases::k::a#2", "cases::gone")))
    assert (again.outcomes["cases::k::a#2"], again.outcomes["cases::gone"]) == ("failed", "not_run")


def test_what_tests_see(run, tmp_path):
    body = """
    def test_environment():
        import importlib.util, sitecustomize
        env = os.environ
        assert os.getcwd() not in sys.path and "" not in sys.path
        assert not any(map(importlib.util.find_spec, ["secret_tool", "channel", "supervisor"]))
        assert importlib.util.find_spec("nightrig.parity") and sitecustomize.OWN
        assert env["LD_LIBRARY_PATH"] == "/ours:/theirs" and "GONE" not in env and env["EMPTY"] == ""
        assert "TORCH_DEVICE_BACKEND_AUTOLOAD" not in env
        assert (env["PYTHONHASHSEED"], env["NIGHTRIG_SEED"], env["NIGHTRIG_DEVICE"]) == ("7", "7", "cpu")
        assert open(env["PIP_CONSTRAINT"]).read() == open(env["UV_CONSTRAINT"]).read() == "torch==1\\n"
        os.kill(int(open("server").read()), 0)
        table = '{"title": "T", "columns": ["a"], "rows": [["1"]]}'
        pathlib.Path(env["NIGHTRIG_ARTIFACTS"], "t.table.json").write_text(table)
        pathlib.Path(env["NIGHTRIG_ARTIFACTS"], "bad.table.json").write_text(table.replace('"1"', "1"))
    """
    write_files(tmp_path / "tools", {"secret_tool.py": ""})
    done = run(
        {f"sub/tests/{FILE}": between(body), "sub/lib/sitecustomize.py": "OWN = True"},
        cwd="sub",
        pytest=("--import-mode=importlib", "-p", "no:terminal", "-p", "no:faulthandler"),
        setup=("sleep 90 & echo $! > server",),
        tools=tmp_path / "tools",
        inherited={"LD_LIBRARY_PATH": "/theirs", "GONE": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        env={"LD_LIBRARY_PATH": "/ours", "GONE": None, "EMPTY": "", "PYTHONPATH": "lib"},
        seed=7,
        constraints=("torch==1",),
    )
    assert done.outcomes[f"tests/{FILE}::test_environment"] == "passed", done.log
    assert done.one(Table).rows == (("1",),) and "bad.table.json" in done.log
    assert "pytest" in done.one(Facts).packages
    assert not is_alive(int((done.source / "sub/server").read_text()))


def test_installed_tests_are_named_as_imported_and_outer_config_is_ignored(attempt, tmp_path):
    write_files(tmp_path, {"pytest.ini": "[pytest]\naddopts = -k nothing", "conftest.py": "1 / 0"})
    write_files(tmp_path / "site", {"pkg/__init__.py": "", "pkg/test_a.py": "def test(): pass"})
    arguments = ("--pyargs", "pkg.test_a::test", "tests")
    files = {"tests/test_b.py": "def check(): pass", "tox.ini": "[pytest]\npython_functions = check test"}
    ids = ("tests/test_b.py::check", "pkg/test_a.py::test")
    site = {"PYTHONPATH": str(tmp_path / "site")}
    done = attempt(files, pytest=arguments, inherited=site, selection=Selection(only=ids)).run()
    assert done.outcomes == dict.fromkeys(ids, "passed")
    assert attempt({FILE: between("")}).run().verdict == "pass"


@pytest.mark.parametrize(
    ("order", "name", "words"),
    [({"setup": ("echo no data; false",)}, "setup", "no data"), ({"cwd": "typo"}, "cwd", "typo")],
)
def test_a_failed_check_stops_the_attempt(run, order, name, words):
    done = run({FILE: between("")}, **order)
    assert done.one(Check).name == name and words in done.one(Check).message and not done.outcomes


def test_a_shell_has_the_command_for_the_selected_test(attempt):
    job = attempt({FILE: between("")}, interactive="shell", selection=Selection(only=(f"{FILE}::test_last",)))
    assert "1 passed" in job.run(input=b"!!\n", start_new_session=True).terminal


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_pdb_stops_at_the_failure(attempt, runner):
    test = "import unittest\nclass T(unittest.TestCase):\n def test(self): n = 21; assert False"
    job = attempt({FILE: test}, interactive="pdb", **{runner: (FILE,)})
    assert "(Pdb) 42" in job.run(input=b"p n * 2\nc\n").terminal


def test_a_missing_gdb_is_named(run):
    assert "gdb is not installed" in run({}, interactive="core", inherited={"PATH": os.devnull}).terminal
