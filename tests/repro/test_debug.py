"""`nightrig debug`, on a real core."""

import shlex
import subprocess
import sys

import pytest

from support.services import need

CRASHES = """
    import ctypes, pytest
    @pytest.mark.parametrize("n", [1, 2])
    def test_read(n): ctypes.string_at(0)
"""


def test_the_printed_command_opens_the_core_in_gdb(project):
    need("gdb")
    project.suite("s", CRASHES)
    project.matrix("s")
    run = project.run("--out", "night")
    first, second = run.job["crashes"]
    if not first.get("core"):
        pytest.skip(first["note"])
    (printed,) = [line for line in run.err.splitlines() if line.strip().startswith("nightrig debug")]

    def debug(*words):
        options = {"cwd": project.path, "env": project.environment(), "capture_output": True, "text": True}
        return subprocess.run([sys.executable, "-m", "nightrig", *words], input="bt\nquit\n", **options)

    done = debug(*shlex.split(printed)[1:])
    assert done.returncode == 0, done
    assert "SIGSEGV" in done.stdout and "ffi_call" in done.stdout

    unknown = debug("debug", "night", "nope")
    assert (
        unknown.returncode == 2
        and f"{second['name']}: SIGSEGV in test_suite.py::test_read[2]" in unknown.stderr
    )

    (core,) = project.path.glob("night/jobs/*/crashes/*/*.zst")
    core.write_bytes(b"not zstd")
    damaged = debug("debug", "night", "test_suite.py::test_read[2]")
    assert damaged.returncode == 2 and "is damaged" in damaged.stderr, damaged
    assert f"{first['name']} has the same signature" in damaged.stderr
