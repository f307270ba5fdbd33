import resource
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import zstandard

from nightrig.agent.crashes import cores, stacks
from nightrig.agent.crashes.cores import read_core
from nightrig.agent.crashes.debug_tools import DebugTools
from nightrig.agent.crashes.evidence import CrashInfo, CrashWriter
from nightrig.agent.events import Events
from nightrig.values.events import Crash, parse_events
from nightrig.values.host import Cores
from nightrig.values.suite import Command, Timeouts
from support import judging
from support.faults import FAULT, FILE, between

SEGFAULT = "import ctypes; ctypes.string_at(0)"
needs_cores = pytest.mark.skipif(
    bool(cores.obstacle(cores.host_pattern(), resource.getrlimit(resource.RLIMIT_CORE)[1], 1 << 40))
    or "/" in cores.host_pattern(),
    reason="this host does not write cores to the working directory",
)


@needs_cores
def test_a_crash_gets_stacks_logs_and_one_core_for_each_signature(run, tools):
    body = """
    for _ in range(3):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    def test_fault(tmp_path):
        pathlib.Path(os.environ["CHIP_LOGS"], "plog.txt").write_text("ECC")
        print("last words")
        os.chdir(tmp_path)
        segfault()
    def test_again():
        os.mkdir("deep")
        ctypes.CDLL(None).chdir(b"deep")
        segfault()
    """
    done = run({FILE: between(body)}, tools=tools, log_variable="CHIP_LOGS")
    first, second = done.all(Crash)
    assert (first.cause, first.test, first.name) == ("SIGSEGV", FAULT, done.result(FAULT).crash)
    assert "string_at" in first.python_stack.splitlines()[1]
    assert "3 idle" in first.python_stack and "threading.py" not in first.python_stack
    assert "ffi_call" in first.native_stack and "ffi_call" in second.native_stack
    assert second.signature == first.signature and not second.core and "earlier crash" in second.note
    folder = done.out / "crashes" / first.name
    assert (folder / "device-logs/plog.txt").read_text() == "ECC"
    assert "last words" in (folder / "output.txt").read_text()
    assert zstandard.decompress((folder / first.core).read_bytes()).startswith(b"\x7fELF")
    assert not [*done.source.rglob("core*"), *done.tmp.rglob("core*")]


def test_the_last_test_s_output_lacks_the_summary_even_if_the_agent_is_slow(run):
    source = """
    import os, signal, threading
    def test_last():
        print("its own words")
        os.kill(os.getppid(), signal.SIGSTOP)
        threading.Timer(0.5, os.kill, (os.getppid(), signal.SIGCONT)).start()
        assert False
    """
    done = run({FILE: source})
    assert done.result(f"{FILE}::test_last").output.strip() == "its own words"
    assert "short test summary info" in done.log


@needs_cores
def test_cores_of_children_are_taken_and_a_strangers_is_not(attempt, tools):
    body = f"""
    def test_fault(tmp_path):
        os.chdir("stranger")
        os.utime(next(pathlib.Path().glob("core*")))
        subprocess.run([sys.executable, "-c", {SEGFAULT!r}], cwd=tmp_path, start_new_session=True)
    """
    job = attempt({FILE: between(body), "stranger/core.py": ""}, tools=tools, cores=Cores(budget=1000))
    folder = job.source / "stranger"
    subprocess.run(["bash", "-c", 'ulimit -c hard; "$0" -c "$1"', sys.executable, SEGFAULT], cwd=folder)
    before = sorted(folder.iterdir())
    assert any(map(read_core, before))
    crash = job.run().one(Crash)
    assert (crash.child, crash.test, job.outcomes[FAULT]) == (True, FAULT, "passed")
    assert "string_at" in crash.python_stack
    assert not crash.core and "cores.budget" in crash.note
    assert sorted(folder.iterdir()) == before
    assert not [path for path in (job.out / "crashes").rglob("*") if path.is_file() and path.suffix != ".txt"]


@needs_cores
def test_a_command_that_crashes_elsewhere_has_its_core(run, tools):
    command = Command(f"cd sub; python -c '{SEGFAULT}'; echo never")
    done = run({"sub/x": ""}, tools=tools, commands={"boom": command})
    crash = done.one(Crash)
    assert (done.outcomes, crash.cause, crash.core) == ({"boom": "crashed"}, "SIGSEGV", "core.zst")


@needs_cores
def test_cores_of_children_leave_the_disk_while_their_test_runs(run):
    body = """
    def test_fault():
        for number in range(6):
            os.mkdir(f"child{number}")
            subprocess.run([sys.executable, "-c", "import os; os.abort()"], cwd=f"child{number}")
        assert list(pathlib.Path().glob("child*/core*"))
        while list(pathlib.Path().glob("child*/core*")):
            time.sleep(0.1)
    """
    done = run({FILE: between(body)}, cores=Cores(budget=1000), timeout=Timeouts(test=60))
    assert done.outcomes[FAULT] == "passed"
    crashes = done.all(Crash)
    assert [(crash.child, crash.test, crash.cause) for crash in crashes] == [(True, FAULT, "SIGABRT")] * 4
    assert "3 more core(s)" in crashes[-1].note


def test_the_cores_of_children_make_room_for_the_core_of_a_test(tmp_path):
    class CopyingTools(DebugTools):
        def has(self, name):
            return name == "zstandard"

        def compress(self, core, target, limit):
            return core.stat().st_size <= limit and bool(shutil.copy(core, target))

    order = SimpleNamespace(attempt="a", cores={"keep": "all", "budget": 100}, known_signatures=[])
    writer = CrashWriter(tmp_path, order, Events(tmp_path / "events"), CopyingTools(None), None)
    for size, child in [(40, True), (40, True), (40, True), (50, False), (60, False)]:
        (tmp_path / "core").write_bytes(bytes(size))
        core = cores.Core(tmp_path / "core", size, 0, True, 1, 1, 1, 1, 6)
        writer.report(writer.save(CrashInfo("SIGABRT", "t", "", 0, core=core, child=child)))
    events = parse_events((tmp_path / "events").read_bytes().splitlines())
    crashes = judging.judged(judging.attempt({"t": "crashed"}, *events)).crashes
    latest = {crash.name: crash for crash in crashes}
    assert len(crashes) == 5
    kept = sorted(path.parent.name for path in tmp_path.glob("*/core.zst"))
    assert kept == [name for name, crash in latest.items() if crash.core] == ["a-1", "a-4"]
    assert "the core of a-4" in latest["a-2"].note and "does not fit" in latest["a-5"].note


def test_a_native_stack_where_cores_are_forbidden(attempt, tools):
    body = """
    def test_fault(): segfault()
    def test_forked_child_still_dies():
        child = os.fork()
        if not child:
            segfault()
        assert os.waitpid(child, 0)[1] == signal.SIGSEGV
    """
    job = attempt({FILE: between(body)}, tools=tools)
    crash = job.run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0))).one(Crash)
    assert (crash.cause, crash.core) == ("SIGSEGV", "")
    assert "To get cores" in crash.note and "ffi_call" in crash.native_stack
    assert list(job.outcomes.values()) == ["passed", "crashed", "passed", "passed"]


def test_a_hang_has_both_stacks(run, tools):
    files = {FILE: between("def test_fault(): ctypes.PyDLL(None).sleep(60)")}
    crash = run(files, tools=tools, timeout=Timeouts(test=2)).one(Crash)
    assert "test_fault" in crash.python_stack.splitlines()[1] and "sleep" in crash.native_stack
    assert crash.signature == f"timeout in test_fault ({FILE})"


def test_out_of_memory_is_named_and_a_plain_sigkill_is_not(attempt, engine, base_image):
    commands = {
        "greedy": Command("python3 -c 'x = bytearray(b\"x\") * (1 << 30)'"),
        "killed": Command("kill -KILL $$"),
        "fine": Command("true"),
    }
    job = attempt({}, commands=commands)
    package = (job.inbox / "lib/nightrig").resolve()
    engine.containers.run(
        base_image,
        ["python3", *map(str, job.command[1:])],
        environment={"NIGHTRIG_SOURCE": str(job.source)},
        volumes=[f"{job.out.parent}:{job.out.parent}", f"{package}:{package}:ro"],
        user=job.out.stat().st_uid,
        mem_limit="128m",
        memswap_limit="128m",
        network_mode="none",
        init=True,
        remove=True,
    )
    assert [crash.cause for crash in job.all(Crash)] == ["out of memory", "SIGKILL"]
    assert job.outcomes == {"greedy": "crashed", "killed": "crashed", "fine": "passed"}


@pytest.mark.parametrize(
    ("pattern", "limit", "free", "word"),
    [
        ("|/usr/share/apport/apport %p", -1, 1 << 40, "core_pattern=core"),
        ("/no/such/folder/core.%p", -1, 1 << 40, "no folder"),
        ("core", 0, 1 << 40, "ulimit"),
        ("core", -1, 1 << 30, "disk space"),
    ],
)
def test_why_there_can_be_no_core(pattern, limit, free, word):
    assert word in cores.obstacle(pattern, limit, free)
    assert cores.obstacle("core.%e.%p", -1, 1 << 40) == ""


def test_one_kernel_has_one_signature_from_any_test_and_either_tool():
    pystack = """Traceback for thread 7 [] (most recent call last):
    (Python) File "/a/test_one.py", line 3, in test_one
    (C) File "???", line 0, in at::conv(at::Tensor const&) (libtorch_cpu.so)
    (C) File "???", line 0, in __memcpy_evex (libc.so.6)
    (C) File "???", line 0, in __restore_rt (libc.so.6)
    (C) File "???", line 0, in vendor_handler (libvendor.so)
"""
    py_spy = """Thread 9 (idle)
    __memcpy_avx (libc.so.6)
    at::conv (/env/libtorch_cpu.so)
    test_two (/b/test_two.py:8)
"""
    for text in (pystack, py_spy):
        threads = stacks.native_threads(text, 0)
        assert stacks.signature("SIGSEGV", stacks.python_only(threads), threads) == "SIGSEGV in at::conv"


@pytest.mark.parametrize("content", [b"", b"text", b"\x7fELF\x02\x01" + bytes(10) + b"\x04\x00" + bytes(46)])
def test_a_file_that_only_has_the_name_of_a_core_is_not_one(tmp_path, content):
    (tmp_path / "core").write_bytes(content)
    assert read_core(tmp_path / "core") is None


def test_a_broken_tool_gives_no_stacks_and_leaves_no_file(tmp_path):
    for name in ("pystack", "zstandard"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit(1)")
    tools, before = DebugTools(str(tmp_path)), sorted(tmp_path.iterdir())
    assert tools.core_stacks(tmp_path / "core") == ""
    assert not tools.compress(tmp_path / "core", tmp_path / "core.zst", 100)
    assert sorted(tmp_path.iterdir()) == before


def test_a_long_stack_and_equal_threads_are_shortened():
    frame = stacks.Frame("recurse", "a.py", "1")
    threads = [stacks.Thread("1", [frame] * 125), stacks.Thread("2", [frame]), stacks.Thread("3", [frame])]
    text = stacks.shown(threads)
    assert "... and 5 more" in text and "2 other threads:" in text
    assert text.count("recurse") == 121
