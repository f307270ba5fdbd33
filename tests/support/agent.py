"""Runs the agent as a runtime does, on a suite given as text."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

from nightrig.paths import PACKAGE
from nightrig.values import events
from nightrig.values.attempt import Order
from nightrig.values.base import encode
from nightrig.values.host import Cores

PYTHON = os.environ.get("NIGHTRIG_TEST_AGENT_PYTHON", sys.executable)
GOOD = {"passed", "skipped", "xfailed", "xpassed"}


def write_files(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


class Attempt:
    """`folder` gets `source`, `in`, `out` and `tmp`. The last is FAULT_TMP, for a suite's own notes."""

    def __init__(self, folder, files, *, tools=None, inherited=(), python=PYTHON, **order):
        self.source, self.inbox, self.out, self.tmp = (
            folder / name for name in ("source", "in", "out", "tmp")
        )
        write_files(self.source, files)
        for made in (self.inbox / "lib", self.out, self.tmp):
            made.mkdir(parents=True)
        (self.inbox / "lib" / "nightrig").symlink_to(PACKAGE)
        if "unittest" not in order and "commands" not in order:
            order.setdefault("pytest", ())
        order.setdefault("cores", Cores() if tools else Cores(keep="none"))
        (self.inbox / "order.json").write_bytes(encode(Order(attempt="a1", **order)))
        self.command = [python, self.inbox / "lib/nightrig/agent/__main__.py", self.inbox, self.out]
        self.env = {
            "PATH": f"{Path(python).parent}:{os.environ['PATH']}",
            "HOME": str(self.tmp),
            "TMPDIR": str(self.tmp),
            "FAULT_TMP": str(self.tmp),
            "NIGHTRIG_SOURCE": str(self.source),
            # Every plugin that is installed would be loaded in every process; a test names those it needs.
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            **({"NIGHTRIG_TOOLS": str(tools)} if tools else {}),
            **dict(inherited),
        }

    def start(self, **options):
        return subprocess.Popen(self.command, env=self.env, **options)

    def run(self, **options):
        done = subprocess.run(self.command, env=self.env, capture_output=True, timeout=200, **options)
        self.terminal = (done.stdout + done.stderr).decode()
        assert done.returncode == 0, self.terminal + self.log
        assert isinstance(self.events[-1], events.End)
        return self

    @property
    def events(self):
        path = self.out / "events.jsonl"
        return list(events.parse_events(path.read_bytes().splitlines(keepends=True))) if path.exists() else []

    @property
    def log(self):
        return (self.out / "output.log").read_text(errors="replace")

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def one(self, kind):
        (event,) = self.all(kind)
        return event

    @property
    def tries(self):
        found = {}
        for result in self.all(events.Result):
            found.setdefault(result.id, []).append(result.outcome)
        return found

    @property
    def outcomes(self):
        """The last try of each test; `flaky` where that passed after a failure."""
        return {
            test: "flaky" if tries[-1] == "passed" and not GOOD.issuperset(tries) else tries[-1]
            for test, tries in self.tries.items()
        }

    def result(self, test):
        return [result for result in self.all(events.Result) if result.id == test][-1]

    def text(self, test):
        result = self.result(test)
        return f"{result.message}\n{result.detail}\n{result.output}"

    @property
    def verdict(self):
        outcomes = set(self.outcomes.values())
        faults = self.all((events.Problem, events.Check, events.Infrastructure))
        return "pass" if not faults and outcomes <= GOOD | {"flaky"} and outcomes - {"skipped"} else "fail"
