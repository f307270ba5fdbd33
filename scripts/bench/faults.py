"""Which faults plain pytest, pytest with xdist, and nightrig's agent get right.

A peer is right if its exit status gives the verdict, and its JUnit file holds every test as good or bad,
as it should be. It need not name the cause. It gets pytest-timeout and pytest-rerunfailures.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from junitparser import JUnitXml

from nightrig.values.suite import Timeouts

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.agent import GOOD, Attempt
from support.faults import FAULTS, HANG_LIMIT, PLUGIN_MODULES, Fault

PATIENCE = 15


def ours(folder: Path, fault: Fault) -> bool:
    limits = Timeouts(test=HANG_LIMIT) if fault.hangs else Timeouts()
    job = Attempt(folder, fault.files, pytest=fault.arguments, retries=fault.retries, timeout=limits).run()
    return (job.outcomes, job.verdict) == (fault.outcomes, fault.verdict)


def peer(folder: Path, fault: Fault, *options: str) -> bool:
    job = Attempt(folder, fault.files)
    command = [sys.executable, "-m", "pytest", f"--junitxml={job.out}/junit.xml", *options, *fault.arguments]
    command += [f"--reruns={fault.retries}", f"--timeout={HANG_LIMIT * fault.hangs}"]
    env = {**job.env, "PYTEST_PLUGINS": ",".join(PLUGIN_MODULES.values())}
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(
        command, cwd=job.source, env=env, stdout=quiet, stderr=quiet, start_new_session=True
    )
    try:
        status = process.wait(PATIENCE)
    except subprocess.TimeoutExpired:
        return False
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    expected = {name(test): outcome in GOOD | {"flaky"} for test, outcome in fault.outcomes.items()}
    return (status == 0) == (fault.verdict == "pass") and goodness(job.out / "junit.xml") == expected


def name(test: str) -> str:
    return test.rpartition("::")[2].removesuffix(".py")


def goodness(path: Path) -> dict[str, bool]:
    found: dict[str, bool] = {}
    for suite in JUnitXml.fromfile(str(path)) if path.exists() else ():
        for case in suite:
            found[case.name] = found.get(case.name, True) and (case.is_passed or case.is_skipped)
    return found


def compare(fault: Fault) -> tuple[bool, bool, bool]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary)
        return (
            peer(folder / "plain", fault),
            peer(folder / "xdist", fault, "-n1"),
            ours(folder / "ours", fault),
        )


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faults = {title: fault for title, fault in FAULTS.items() if not fault.plugins}
    with ThreadPoolExecutor(2) as pool:
        rows = dict(zip(faults, pool.map(compare, faults.values()), strict=True))
    print("| fault | pytest | xdist | nightrig |\n| --- | --- | --- | --- |")
    for title, marks in rows.items():
        print(f"| {title} | {' | '.join('right' if mark else '**wrong**' for mark in marks)} |")
    totals = (sum(column) for column in zip(*rows.values(), strict=True))
    print(f"| right, of {len(rows)} | {' | '.join(map(str, totals))} |")


if __name__ == "__main__":
    main()
