"""Measures what supervision costs in wall time and CPU time: on 2,000 trivial tests, and for each crash."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import Seconds, medians, row

from nightrig.values.host import Cores

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.agent import Attempt

TRIVIAL = {f"test_{file}.py": "".join(f"def test_{n}(): pass\n" for n in range(100)) for file in range(20)}
CRASHES = 5


def crashing(how: str) -> dict[str, str]:
    return {
        f"test_{file}.py": f"import ctypes\ndef test_crash(): {how}\ndef test_after(): pass\n"
        for file in range(CRASHES)
    }


def supervised(job: Attempt, tests: int) -> None:
    shutil.rmtree(job.out)
    subprocess.run(job.command, env=job.env, check=True)
    assert (job.out / "events.jsonl").read_bytes().count(b'"event":"result"') == tests


def plain(job: Attempt, *arguments: str) -> None:
    command = [Path(sys.executable).with_name("pytest"), f"--junitxml={job.tmp}/junit.xml", *arguments]
    subprocess.run(command, cwd=job.source, env=job.env, stdout=subprocess.DEVNULL, check=True)


def main(folder: Path) -> None:
    trivial = Attempt(folder / "trivial", TRIVIAL, cores=Cores())
    ours, capturing, not_capturing = medians(
        lambda: supervised(trivial, 2000), lambda: plain(trivial), lambda: plain(trivial, "-s"), rounds=9
    )
    row("2,000 trivial tests, against `pytest --junitxml`", ours, capturing, 1.15)
    row("the same, against `pytest -s --junitxml`", ours, not_capturing, 1.15)

    broken = Attempt(folder / "broken", crashing("ctypes.string_at(0)"), cores=Cores())
    sound = Attempt(folder / "sound", crashing("pass"))
    with_crashes, without, start = medians(
        lambda: supervised(broken, 2 * CRASHES),
        lambda: supervised(sound, 2 * CRASHES),
        lambda: plain(sound, "test_0.py"),
    )
    each = Seconds((with_crashes - without) / CRASHES, (with_crashes.cpu - without.cpu) / CRASHES)
    row("recovery from a segfault (no stack tools), against one start of pytest", each, start, 1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
