"""A usual run (20 jobs, 35,000 tests, 50 MB of logs) against one with ten times the tests and logs.

The whole command is timed, into a folder store. Each job is a command that prints its log and leaves a JUnit
file, so that the time is nightrig's own and not a test runner's.
"""

import os
import subprocess
import sys
import time

from measure import Seconds, row
from scratch import nightrig, project

JOBS = 20
WRITER = """
import sys
tests, megabytes = int(sys.argv[1]), float(sys.argv[2])
sys.stdout.writelines(["a line of a log, of a usual length".ljust(99, ".") + "\\n"] * int(megabytes * 10_000))
with open("cases.xml", "w") as file:
    file.write("<testsuite>")
    for n in range(tests):
        failure = f'<failure message="op{n % 7} failed">{"frame " * 170}</failure>' * (n % 50 == 0)
        file.write(f'<testcase classname="TestCommon" name="test_op{n}_float32">{failure}</testcase>')
    file.write("</testsuite>")
"""


def measured(times: int) -> tuple[Seconds, float]:
    """Returns the time, and the largest process's peak memory in MiB."""
    command = {"run": f"python write.py {35_000 * times // JOBS} {50 * times / JOBS}", "junit": "cases.xml"}
    files = {
        "matrix.yaml": {"matrix": {"cpu": {"torch": "none", "suite": "big", "n": list(range(JOBS))}}},
        "pipelines/big.yaml": {"source": {"path": "suite"}, "commands": {"write": command}},
        "suite/write.py": WRITER,
    }
    with project(files) as folder:
        nightrig("plan", "--resolve", cwd=folder)
        words = [sys.executable, "-m", "nightrig", "run", "--runtime", "local", "--store", "store"]
        start = time.perf_counter()
        child = subprocess.Popen(words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = Seconds(time.perf_counter() - start, usage.ru_utime + usage.ru_stime)
        (summary,) = folder.glob("store/*/summary.md")
        assert os.waitstatus_to_exitcode(status) == 1 and f"{700 * times:,} failed" in summary.read_text()
    return seconds, usage.ru_maxrss / 1024


usual, large = measured(1), measured(10)
row("a run of 350,000 tests and 500 MB of logs, against a tenth of it", large[0], usual[0], 10)
row("the same, peak memory", large[1], usual[1], 10, "MiB")
