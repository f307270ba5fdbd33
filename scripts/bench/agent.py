"""Measures what supervision costs in wall time and CPU time: on 2,000 trivial tests, and for each crash."""

import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measure import medians, row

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


def wall_and_cpu(*actions: Callable[[], object], rounds: int) -> list[tuple[float, float]]:
    """Returns each action's median wall time, and the median CPU time of all the processes that it ran."""
    samples: list[list[tuple[float, float]]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, own in zip(actions, samples, strict=True):
            wall, cpu = time.perf_counter(), children_cpu()
            action()
            own.append((time.perf_counter() - wall, children_cpu() - cpu))
    return [(statistics.median(w for w, _ in own), statistics.median(c for _, c in own)) for own in samples]


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main(folder: Path) -> None:
    trivial = Attempt(folder / "trivial", TRIVIAL, cores=Cores())
    ours, capturing, not_capturing = wall_and_cpu(
        lambda: supervised(trivial, 2000), lambda: plain(trivial), lambda: plain(trivial, "-s"), rounds=15
    )
    for peer, theirs in (("pytest --junitxml", capturing), ("pytest -s --junitxml", not_capturing)):
        row(f"2,000 trivial tests, wall time, against {peer}", ours[0], theirs[0], 1.15)
        row(f"2,000 trivial tests, CPU time, against {peer}", ours[1], theirs[1], 1.15)

    broken = Attempt(folder / "broken", crashing("ctypes.string_at(0)"), cores=Cores())
    sound = Attempt(folder / "sound", crashing("pass"))
    with_crashes, without, start = medians(
        lambda: supervised(broken, 2 * CRASHES),
        lambda: supervised(sound, 2 * CRASHES),
        lambda: plain(sound, "test_0.py"),
    )
    name = "recovery from a segfault (no stack tools), against one start of pytest"
    row(name, (with_crashes - without) / CRASHES, start, 1.5)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
