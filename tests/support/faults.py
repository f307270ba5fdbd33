"""Suites in which one thing goes wrong, each with the results that are right.

A suite may keep notes in the folder FAULT_TMP, which must be empty at first and shared by all its processes.
"""

import textwrap
from dataclasses import dataclass, field

FILE = "test_it.py"
FAULT = f"{FILE}::test_fault"
HANG_LIMIT = 3
"""A limit per test, in seconds, for the suites that hang."""

_HEAD = """\
import atexit, ctypes, os, pathlib, signal, subprocess, sys, threading, time, unittest
import pytest

def segfault():
    ctypes.string_at(0)

def first_time(name="tried"):
    note = pathlib.Path(os.environ["FAULT_TMP"], name)
    first = not note.exists()
    note.touch()
    return first

def test_first():
    pass
"""
_TAIL = """
def test_last():
    pass
"""


@dataclass(frozen=True)
class Fault:
    files: dict
    outcomes: dict
    """Of every test, with `flaky` for one that passed after a failed try."""
    verdict: str = "fail"
    arguments: tuple = ()
    """For pytest."""
    evidence: dict = field(default_factory=dict)
    """Text that must be in a test's message, traceback or output. None of it is in the source."""
    plugins: tuple = ()
    """Distributions that the suite needs beside pytest."""
    retries: int = 0
    hangs: bool = False


def between(body):
    """A test file with the body between two tests that pass."""
    return _HEAD + textwrap.dedent(body) + _TAIL


def fault(body, outcome, *evidence, files=(), others=(), **settings):
    outcomes = {f"{FILE}::test_first": "passed", f"{FILE}::test_last": "passed", **dict(others)}
    if outcome:
        outcomes[FAULT] = outcome
    files = {FILE: between(body), **{name: textwrap.dedent(text) for name, text in dict(files).items()}}
    return Fault(files, outcomes, evidence={FAULT: evidence} if evidence else {}, **settings)


def hook(name, body):
    return {"conftest.py": f"import ctypes, os\ndef {name}:\n    {body}\n"}


FAULTS = {
    "nothing": fault("", None, verdict="pass"),
    "everyday outcomes": fault(
        """
        @pytest.fixture
        def no_data(): raise OSError("unplugged")
        @pytest.fixture
        def no_cleanup():
            yield
            raise OSError("busy")
        def test_fault(): assert 6 * 7 == 0
        def test_setup(no_data): pass
        def test_teardown(no_cleanup): pass
        def test_skip(): pytest.skip("one chip")
        @pytest.mark.xfail
        def test_xfail(): assert False
        @pytest.mark.xfail
        def test_xpass(): pass
        @pytest.mark.xfail(strict=True)
        def test_strict(): pass
        """,
        "failed",
        "assert (6 * 7) == 0",
        others={
            f"{FILE}::test_setup": "error",
            f"{FILE}::test_teardown": "error",
            f"{FILE}::test_skip": "skipped",
            f"{FILE}::test_xfail": "xfailed",
            f"{FILE}::test_xpass": "xpassed",
            f"{FILE}::test_strict": "failed",
        },
    ),
    "segfault in a test": fault("def test_fault(): segfault()", "crashed", "SIGSEGV"),
    "segfault in set-up": fault(
        """
        @pytest.fixture
        def chip(): segfault()
        def test_fault(chip): pass
        """,
        "crashed",
    ),
    "segfault in teardown": fault(
        """
        @pytest.fixture
        def chip():
            yield
            segfault()
        def test_fault(chip): pass
        """,
        "crashed",
    ),
    "segfault in another thread": fault(
        """
        def test_fault():
            worker = threading.Thread(target=segfault)
            worker.start()
            worker.join()
        """,
        "crashed",
    ),
    "segfault in an xfail test": fault("@pytest.mark.xfail\ndef test_fault(): segfault()", "crashed"),
    "segfault while a failure is printed": fault(
        """
        class Tensor:
            def __repr__(self): segfault()
        def test_fault():
            weights = Tensor()
            raise ValueError(f"{3 * 9} weights are NaN")
        """,
        "crashed",
        "27 weights are NaN",
        arguments=("--showlocals",),
    ),
    "segfault on import": fault(
        "",
        None,
        files={"test_bad.py": "import ctypes\nctypes.string_at(0)\n"},
        others={"test_bad.py": "crashed"},
    ),
    "segfault at exit": fault("atexit.register(segfault)", None),
    "segfault at the end of the session": fault(
        "", None, files=hook("pytest_sessionfinish()", "ctypes.string_at(0)")
    ),
    "segfault in conftest.py": Fault(
        {FILE: between(""), "conftest.py": "import ctypes\nctypes.string_at(0)\n"}, {}
    ),
    "segfault in a child process": fault(
        """
        def test_fault():
            subprocess.run([sys.executable, "-c", "import ctypes; ctypes.string_at(0)"], check=True)
        """,
        "failed",
    ),
    "abort with last words": fault(
        """
        def test_fault():
            os.write(2, b"stream %d is lost" % (40 + 1))
            os.abort()
        """,
        "crashed",
        "stream 41 is lost",
        "SIGABRT",
    ),
    "bus error": fault("def test_fault(): os.kill(os.getpid(), signal.SIGBUS)", "crashed"),
    "SIGKILL": fault("def test_fault(): os.kill(os.getpid(), signal.SIGKILL)", "crashed"),
    "SIGTERM to its own group": fault("def test_fault(): os.killpg(0, signal.SIGTERM)", "crashed"),
    "os._exit(0)": fault("def test_fault(): os._exit(0)", "crashed", "exit 0"),
    "pytest.exit with status 0": fault("def test_fault(): pytest.exit('lost', returncode=0)", "error"),
    "KeyboardInterrupt": fault("def test_fault(): raise KeyboardInterrupt", "error"),
    "a plugin breaks in one test": fault(
        "def test_fault(): pass",
        "error",
        "ZeroDivisionError",
        files=hook("pytest_runtest_logreport(report)", "1 / ('fault' not in report.nodeid)"),
    ),
    "hang in Python": fault("def test_fault(): time.sleep(60)", "timeout", hangs=True),
    "hang in C, holding the GIL": fault(
        """
        def test_fault():
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
            ctypes.PyDLL(None).sleep(60)
        """,
        "timeout",
        hangs=True,
    ),
    "hang at exit": fault("threading.Thread(target=time.sleep, args=[60]).start()", None, hangs=True),
    "a daemon keeps stdout open": fault(
        "def test_fault(): subprocess.Popen(['sleep', '60'], start_new_session=True)",
        "passed",
        verdict="pass",
    ),
    "a forked child returns into pytest": fault(
        """
        def test_fault():
            child = os.fork()
            assert child
            os.waitpid(child, 0)
        """,
        "passed",
        verdict="pass",
    ),
    "an import error beside good files": fault(
        "", None, files={"test_bad.py": "import no_such_module\n"}, others={"test_bad.py": "error"}
    ),
    "one subtest fails": fault(
        """
        class TestSizes(unittest.TestCase):
            def test_all(self):
                for size in (1, 2, 3):
                    with self.subTest(size=size):
                        self.assertNotEqual(size, 2)
        """,
        None,
        others={f"{FILE}::TestSizes::test_all": "failed"},
    ),
    "100 MB of output": fault(
        """
        def test_fault():
            print("step", 1 - 1)
            for _ in range(100):
                print(("." * 99 + "\\n") * 10_000)
            print("step", 100 * 100)
            assert False
        """,
        "failed",
        "step 0",
        "step 10000",
    ),
    "bytes that are not text": fault(
        """
        def test_fault():
            os.write(1, b"\\x00\\x1b[2J\\xff\\xfe</x>")
            raise ValueError(f"{5 * 5} bad: \\udcff\\x00\\x1b")
        """,
        "failed",
        "25 bad",
    ),
    "fails once, with a retry": fault(
        "def test_fault(): assert not first_time()", "flaky", verdict="pass", retries=1
    ),
    "every test is skipped": Fault(
        {FILE: between("pytestmark = pytest.mark.skip('no chip')")},
        {f"{FILE}::test_first": "skipped", f"{FILE}::test_last": "skipped"},
    ),
    "no tests, with status 0": Fault(
        {FILE: "", **hook("pytest_sessionfinish(session)", "session.exitstatus = 0")}, {}
    ),
    "a failure under -x": fault("def test_fault(): assert False", "failed", arguments=("-x",)),
    "a crash under xdist": fault(
        "def test_fault(): os._exit(0)", "crashed", arguments=("-n", "2"), plugins=("pytest-xdist",)
    ),
    "a rerun by pytest-rerunfailures": fault(
        "def test_fault(): assert not first_time()",
        "flaky",
        verdict="pass",
        arguments=("--reruns", "2"),
        plugins=("pytest-rerunfailures",),
    ),
    "pytest-timeout's signal in an xfail test": fault(
        "@pytest.mark.xfail\n@pytest.mark.timeout(0.5)\ndef test_fault(): time.sleep(60)",
        "timeout",
        plugins=("pytest-timeout",),
    ),
    "pytest-timeout's thread": fault(
        "@pytest.mark.timeout(0.5, method='thread')\ndef test_fault(): time.sleep(60)",
        "timeout",
        plugins=("pytest-timeout",),
    ),
}

PLUGIN_MODULES = {
    "pytest-xdist": "xdist.plugin",
    "pytest-rerunfailures": "pytest_rerunfailures",
    "pytest-timeout": "pytest_timeout",
}
