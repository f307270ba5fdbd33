"""`nightrig debug`, on a real core."""

import shlex
import subprocess
import sys

import pytest
import zstandard

from support.services import need

CRASHES = """
    import ctypes, pytest
    @pytest.mark.parametrize("n", [1, 2])
    def test_read(n): ctypes.string_at(0)
"""


def test_the_printed_command_opens_the_core_in_gdb(project, refusal):
    need("gdb")
    project.suite("s", CRASHES)
    project.matrix("s")
    run = project.run("--out", "night")
    first, second = run.job["crashes"]
    if not first.get("core"):
        pytest.skip(first["note"])
    (printed,) = [line for line in run.err.splitlines() if line.strip().startswith("nightrig debug")]

    command = [sys.executable, "-m", *shlex.split(printed)]
    options = {"cwd": project.path, "env": project.environment(), "capture_output": True, "text": True}
    done = subprocess.run(command, input="bt\nquit\n", **options)
    assert done.returncode == 0, done
    assert "SIGSEGV" in done.stdout and "ffi_call" in done.stdout

    assert f"{second['name']}: SIGSEGV in test_suite.py::test_read[2]" in refusal("debug", "night", "nope")
    (core,) = project.path.glob("night/jobs/*/crashes/*/*.zst")
    core.write_bytes(b"not zstd")
    damaged = refusal("debug", "night", "test_suite.py::test_read[2]")
    assert "is damaged" in damaged and f"{first['name']} has the same signature" in damaged
    packer = zstandard.ZstdCompressor().compressobj(size=1 << 60)
    core.write_bytes(packer.compress(bytes(1 << 20)) + packer.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    assert "can spare" in refusal("debug", "night")
