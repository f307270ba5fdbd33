"""Counts the faults that plain pytest, pytest with xdist, and `nightrig run` report correctly.

The cases are this project's own regression tests, so nightrig was written to pass them. It is right if its
exit status gives the verdict and `run.json` has each test's exact outcome. A peer is right if its exit status
gives the verdict and its JUnit file has each test on the right side of pass and fail. It need not name the
cause. It gets the options that nightrig sets for itself, retries, and two kinds of time limit.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from junitparser import JUnitXml
from scratch import project

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.agent import GOOD, Attempt
from support.faults import FAULTS, HANG_LIMIT, PLUGIN_MODULES, Fault

PATIENCE = 20
NO_FAULTS = ("nothing", "everyday outcomes")
OUR_OPTIONS = ("--maxfail=0", "--continue-on-collection-errors", "--tb=short", "--capture=no")


def ours(fault: Fault) -> bool:
    files = {f"suite/{name}": text for name, text in fault.files.items()}
    files["matrix.yaml"] = {"matrix": {"cpu": {"torch": "none", "suite": "fault"}}}
    files["nightrig.yaml"] = {"cores": {"keep": "none"}}
    files["pipelines/fault.yaml"] = {
        "source": {"path": "suite"},
        "pytest": fault.arguments,
        "retries": fault.retries,
        "timeout": {"test": f"{HANG_LIMIT}s"} if fault.hangs else {},
        "env": {"FAULT_TMP": "."},
    }
    with project(files) as folder:
        command = [sys.executable, "-m", "nightrig", "run", "--runtime", "local", "--json"]
        done = subprocess.run(command, cwd=folder, capture_output=True)
    (job,) = json.loads(done.stdout)["jobs"]
    outcomes = {test["id"]: test["outcome"] for test in job["tests"]}
    return (outcomes, done.returncode) == (fault.outcomes, int(fault.verdict != "pass"))


def peer(folder: Path, fault: Fault, *options: str) -> bool:
    job = Attempt(folder, fault.files)
    command = [sys.executable, "-m", "pytest", f"--junitxml={job.out}/junit.xml", *options, *fault.arguments]
    command += [*OUR_OPTIONS, f"--reruns={fault.retries}"]
    if fault.hangs:  # pytest-timeout ends one test. faulthandler ends the process, also in a hang in C.
        command += [f"--timeout={HANG_LIMIT}", "-o", f"faulthandler_timeout={2 * HANG_LIMIT}"]
        command += ["-o", "faulthandler_exit_on_timeout=true"]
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
            ours(fault),
        )


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    faults = {title: fault for title, fault in FAULTS.items() if not (fault.plugins or title in NO_FAULTS)}
    with ThreadPoolExecutor(2) as pool:
        rows = dict(zip(faults, pool.map(compare, faults.values()), strict=True))
    print("| fault | pytest | xdist | nightrig |\n| --- | --- | --- | --- |")
    for title, marks in rows.items():
        print(f"| {title} | {' | '.join('right' if mark else '**wrong**' for mark in marks)} |")
    totals = (sum(column) for column in zip(*rows.values(), strict=True))
    print(f"| right, of {len(rows)} | {' | '.join(map(str, totals))} |")


if __name__ == "__main__":
    main()
