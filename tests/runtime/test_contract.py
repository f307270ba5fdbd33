"""What a job sees, and how it ends, is the same in both runtimes."""

import os
import pty
import secrets
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from nightrig.values.attempt import AttemptExit, Order
from nightrig.values.device import Access, Device
from support.runtimes import orchestrator, processes_with, told, write_wheel
from support.services import wait_for


def test_a_job_gets_only_the_variables_it_is_given(rig, plain, monkeypatch):
    leaks = [
        "AWS_SECRET_ACCESS_KEY",
        "GITHUB_ACTIONS",
        "GITHUB_STEP_SUMMARY",
        "CI",
        "PYTHONDONTWRITEBYTECODE",
    ]
    for name in [*leaks, "WANTED", "MY_SECRET"]:
        monkeypatch.setenv(name, "value")
    wide = rig.with_host(forward=("*",), secrets=("MY_SECRET", "AWS_SECRET_ACCESS_KEY"))
    seen = wide.look(plain, "tell(**os.environ)")
    assert seen["WANTED"] == seen["MY_SECRET"] == "value"
    assert not seen.keys() & leaks
    assert any("AWS_SECRET_ACCESS_KEY" in note for note in wide.runtime.notes)
    assert "WANTED" not in rig.look(plain, "tell(**os.environ)")


def test_a_suite_changes_nothing_for_the_next(rig, plain, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    wheelhouse = rig.folder / "my wheels, all"
    wheelhouse.mkdir()
    write_wheel(wheelhouse, "extra")
    change = """
        sh("pip install extra && uv pip uninstall alpha")
        Path("data.txt").write_text("second")
        (Path.home() / "mark").touch()
        import extra
        tell(inside=extra.__file__.startswith(os.environ["VIRTUAL_ENV"]), listed=sh("pip3 freeze"))
    """
    facts = rig.with_host(wheelhouses=(str(wheelhouse),)).look(plain, change)
    assert facts["inside"]
    assert facts["listed"] == "extra==1.0"
    facts = rig.look(
        plain,
        """
        import alpha, importlib.util
        tell(extra=bool(importlib.util.find_spec("extra")), files=os.listdir(os.environ["NIGHTRIG_SOURCE"]),
             data=Path("data.txt").read_text(), home=os.listdir(Path.home()))
        """,
    )
    assert facts == {"extra": False, "files": ["data.txt"], "data": "first", "home": []}


def test_bytecode_outlives_an_attempt(rig, plain):
    code = "import alpha; tell(made=os.stat(alpha.__cached__).st_mtime_ns)"
    assert rig.look(plain, code) == rig.look(plain, code)


def test_simulated_chips_keep_their_ids(rig, plain):
    access = Access(simulated_chips=16, visible="CHIPS")
    facts = rig.look(plain, "tell(chips=os.environ['CHIPS'])", access=access, chips=("10", "3"))
    assert facts == {"chips": "3,10"}


def test_the_devices_status_is_kept_as_an_artifact(rig, plain):
    staged = rig.stage(plain, "", access=Access(simulated_chips=1, status=("echo", "910B3 OK")), chips=("0",))
    assert rig.runtime.run(*staged, print, threading.Event()) == AttemptExit()
    assert (staged[3] / "artifacts/device-status-1.txt").read_text() == "910B3 OK\n"


def test_the_owner_can_read_and_remove_all_that_a_job_wrote(rig, plain, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir(0o500)
    code = f"""
        (OUT / "kept/deep").mkdir(parents=True)
        (OUT / "kept/deep/file").touch(0)
        (OUT / "kept/link").symlink_to({str(outside)!r})
        (OUT / "kept/deep").chmod(0)
        (OUT / "kept").chmod(0o555)
    """
    staged = rig.stage(plain, code)
    assert rig.runtime.run(*staged, print, threading.Event()) == AttemptExit()
    paths = [staged[3] / "kept", staged[3] / "kept/deep", staged[3] / "kept/deep/file", outside]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o755, 0o700, 0o400, 0o500]


def test_an_unchanged_job_builds_nothing(rig, plain):
    assert rig.prepare(plain.lock) == plain
    assert rig.said == []


def test_an_agent_that_dies_is_an_error_and_leaves_no_process(rig, plain, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    mark = secrets.token_hex(8)
    code = f"""
        subprocess.Popen(["{mark}", "300"], executable="sleep", start_new_session=True)
        sys.exit("no way on with " + os.environ["HF_TOKEN"])
    """
    assert rig.run(plain, code).error.endswith("status 1\nno way on with ***")
    wait_for(lambda: not processes_with(mark))


def test_a_missing_toolkit_script_is_named(rig, plain):
    lock = replace(plain.lock, device=Device(type="cpu", activate=("/no such/set_env.sh",)))
    assert rig.run(replace(plain, lock=lock), "").error.startswith("/no such/set_env.sh is missing")


@pytest.mark.parametrize("handler", ["lambda *_: (tell(term=True), sys.exit(1))", "signal.SIG_IGN"])
def test_cancel_asks_first_and_then_kills(rig, plain, handler):
    mark = secrets.token_hex(8)
    staged = rig.stage(
        plain,
        f"""
        import signal
        signal.signal(signal.SIGTERM, {handler})
        subprocess.Popen(["{mark}", "300"], executable="sleep", start_new_session=True)
        tell(term=False)
        time.sleep(300)
        """,
    )
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        ending = pool.submit(rig.runtime.run, *staged, print, cancel)
        wait_for(lambda: told(staged))
        cancel.set()
        assert ending.result() == AttemptExit()
    assert told(staged) == {"term": handler != "signal.SIG_IGN"}
    wait_for(lambda: not processes_with(mark))


def test_the_agent_outlives_ctrl_c_but_not_the_orchestrator(rig, plain, request):
    staged = rig.stage(
        plain,
        """
        tell(group=os.getpgrp(), source=os.environ["NIGHTRIG_SOURCE"])
        os.read(int(os.environ["NIGHTRIG_LIFELINE"]), 1)
        tell(orphaned=True)
        time.sleep(300)
        """,
    )
    process = orchestrator(rig, "run", *staged, start_new_session=True)
    facts = wait_for(lambda: told(staged))
    assert facts["group"] != process.pid

    def left():
        if rig.runtime.name == "local":
            return os.path.exists(facts["source"])
        label = {"label": f"nightrig.run={staged[0].run}"}
        return request.getfixturevalue("engine").api.containers(all=True, filters=label)

    rig.runtime.sweep()
    assert left()
    process.send_signal(signal.SIGKILL)
    wait_for(lambda: told(staged) == {"orphaned": True} or not left())  # Another run may sweep first.
    process.wait()
    rig.runtime.sweep()
    wait_for(lambda: not left() and not processes_with(str(staged[2])))


def test_an_interactive_order_gets_the_terminal(rig, plain):
    code = "print('ready', flush=True); tell(line=input(), tty=os.isatty(0) and os.isatty(1)); sys.exit(5)"
    staged = rig.stage(plain, code, order=Order(attempt="1", interactive="shell"))
    ours, theirs = pty.openpty()
    process = orchestrator(rig, "run", *staged, stdin=theirs, stdout=theirs)
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:
        assert b"ready" in terminal.readline()
        terminal.write(b"typed\r")
        assert process.wait() == 0
    assert told(staged) == {"line": "typed", "tty": True}


def test_an_interactive_order_also_takes_a_pipe(rig, plain):
    staged = rig.stage(
        plain, "print(sys.stdin.read().upper())", order=Order(attempt="1", interactive="shell")
    )
    process = orchestrator(rig, "run", *staged, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert process.communicate(b"one\ntwo")[0] == b"ONE\nTWO\n"
