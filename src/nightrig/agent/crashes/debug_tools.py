"""Runs pystack, py-spy and zstandard from NIGHTRIG_TOOLS. That folder is never on the suite's own path."""

from __future__ import annotations

import os
import resource
import subprocess
import sys
from pathlib import Path

from nightrig.agent.text import decoded

_READ_TIMEOUT = 120
_ATTACH_TIMEOUT = 30
_COMPRESS_TIMEOUT = 1800
_PYSTACK = "from pystack.__main__ import main; main()"
_COMPRESS = """
import os, resource, sys, zstandard
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[3]),) * 2)
os.umask(0o077)
with open(sys.argv[1], "rb") as core, open(sys.argv[2], "wb") as packed:
    zstandard.ZstdCompressor(threads=2).copy_stream(core, packed, size=os.path.getsize(sys.argv[1]))
"""


class DebugTools:
    """A tool that is missing or that fails gives an empty result, and never an error."""

    def __init__(self, folder: str | None) -> None:
        self._folder = Path(folder) if folder else None

    def has(self, name: str) -> bool:
        return self._folder is not None and (self._folder / name).exists()

    def core_stacks(self, core: Path) -> str:
        return self._pystack(_READ_TIMEOUT, "core", str(core))

    def live_stacks(self, pid: int) -> str:
        """Returns the stacks of a running process.

        pystack names more frames than py-spy, but older seccomp profiles do not let it read memory.
        """
        stacks = self._pystack(_ATTACH_TIMEOUT, "remote", str(pid))
        if not stacks and self.has("bin/py-spy"):
            command = [f"{self._folder}/bin/py-spy", "dump", "--native", "--full-filenames", f"--pid={pid}"]
            return self._run(command, _ATTACH_TIMEOUT) or ""
        return stacks

    def compress(self, core: Path, target: Path, limit: int) -> bool:
        """Compresses the core. Returns False, and leaves no file, if the result exceeds `limit` bytes."""
        partial = target.with_name(".partial")
        command = [sys.executable, "-c", _COMPRESS, str(core), str(partial), str(max(limit, 0))]
        try:
            if self._run(command, _COMPRESS_TIMEOUT) is None:
                return False
            partial.rename(target)
            return True
        finally:
            partial.unlink(missing_ok=True)

    def _pystack(self, timeout: float, *arguments: str) -> str:
        if not self.has("pystack"):
            return ""
        stacks = self._run(
            [sys.executable, "-c", _PYSTACK, "--no-color", *arguments, "--native-all"], timeout
        )
        return stacks if stacks and "Traceback for thread" in stacks else ""

    def _run(self, command: list[str], timeout: float) -> str | None:
        try:
            done = subprocess.run(
                command,
                cwd=self._folder,
                env={**os.environ, "PYTHONPATH": str(self._folder), "DEBUGINFOD_URLS": ""},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=timeout,
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
            )
        except (OSError, subprocess.TimeoutExpired):
            return None
        return decoded(done.stdout) if done.returncode == 0 else None
