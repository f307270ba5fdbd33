"""Plants seeded faults under model tests on `sim`, and counts how many of them `nightrig explain` names.

Each case is one `run` and one `explain`, as a user would type them. With --keep, every answer is saved as it
comes, and the same command continues an interrupted trial. docs/benchmarks.md gives the method.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from measure import row
from scratch import nightrig, write_files

SUITE = Path(__file__).with_name("planted")
TEST = "test_model.py::test_training"
TORCH, TORCHVISION = "2.13.0", "0.28.0+cpu"
PACKAGES = ["timm==1.0.32", "transformers==5.27.1", "pillow"]
RUN = ("run", "--runtime", "local", "--device", "sim", "--cpu-control", "0", "--out", "run")
WATCH = {"on_cpu": [], "compare": "some", "draw": [], "save": [], "stall": 0, "folder": "watch"}
WATCHED = {"NIGHTRIG_AFTER_TORCH": "nightrig.parity.watching.autostart", "NIGHTRIG_WATCH": json.dumps(WATCH)}

Case = dict[str, Any]


def write_empty_torchvision(wheelhouse: Path) -> None:
    """Writes a wheel without code, which meets timm's requirement. See `planted/training.py`."""
    wheelhouse.mkdir(parents=True, exist_ok=True)
    metadata = f"Name: torchvision\nVersion: {TORCHVISION}\nRequires-Dist: torch=={TORCH}\n"
    files = {
        "METADATA": f"Metadata-Version: 2.1\n{metadata}",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    with zipfile.ZipFile(wheelhouse / f"torchvision-{TORCHVISION}-py3-none-any.whl", "w") as wheel:
        for name, text in files.items():
            wheel.writestr(zipfile.ZipInfo(f"torchvision-{TORCHVISION}.dist-info/{name}"), text)


def new_project(folder: Path, faults: str = "", **suite: object) -> Path:
    """Writes a project with one job. All projects have the same packages, and so share one environment."""
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(SUITE, folder / "suite", ignore=shutil.ignore_patterns("__pycache__"))
    wheelhouse = folder.parent / "wheels"
    job = {"torch": TORCH, "suite": "models", "ulps": 2, "faults": faults}
    files = {
        "matrix.yaml": {"matrix": {"sim": job}, "indexes": {"release": wheelhouse.as_uri()}},
        "nightrig.yaml": {"extends": "none", "wheelhouses": [str(wheelhouse)]},
        "pipelines/models.yaml": {"source": {"path": "suite"}, "install": PACKAGES, **suite},
    }
    write_files(folder, files)
    return folder


def output_of(work: Path, name: str, command: str, env: dict[str, str] | None = None) -> Any:
    """Runs a script of the suite as a job, unless its output is saved already, and returns that output."""
    file = work / f"{name}.json"
    if not file.exists():
        commands = {name: f"python {command.format(file)}"}
        nightrig(
            *RUN, cwd=new_project(work / name, commands=commands, env=env or {}, timeout={"test": "30m"})
        )
    return json.loads(file.read_text())


def earlier_tests(leak: dict[str, Any]) -> dict[str, object]:
    """Returns three files of three tests. One test, or the import of one file, leaves a setting changed."""
    files: dict[str, object] = {}
    for file in range(3):
        statements = {leak["test"]: leak["statement"]} if file == leak["file"] else {}
        lines = ["import torch", statements.get(None, "")]
        for test in range(3):
            lines += [f"def test_{test}():", "    assert torch.ones(2, device='sim').sum() == 2"]
            lines.append(f"    {statements.get(test, '')}")
        files[f"suite/test_before_{file}.py"] = "\n".join(lines)
    return files


def try_case(folder: Path, case: Case) -> dict[str, Any]:
    """Runs the failing job and explains its test. Returns the explanation."""
    faults, env = ",".join(case["faults"]), {"TRIAL_MODEL": case["model"]}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The libraries bring plugins, which only cost time.
    if "flake" in case:
        env["TRIAL_FLAKE"] = json.dumps(case["flake"] | {"counter": str(folder / "counter")})
    limit = "45s" if "hang:" in faults else "5m"
    new_project(folder, faults, pytest=[], env=env, timeout={"test": limit})
    write_files(folder, earlier_tests(case["leak"]) if "leak" in case else {})
    command = [sys.executable, "-m", "nightrig"]
    recorded = subprocess.run([*command, *RUN], cwd=folder, capture_output=True, text=True)
    words = ("explain", "run", "--test", TEST, "--json")
    done = subprocess.run([*command, *words], cwd=folder, capture_output=True, text=True)
    (folder / "log.txt").write_text(recorded.stderr + done.stderr)
    if done.returncode:
        return {"kind": f"exit {done.returncode}", "summary": done.stderr[-300:]}
    return json.loads(done.stdout)


def shows_fault(folder: Path, python: str, script: str, faults: str) -> bool:
    """Returns whether the script fails with the faults, and passes on a healthy device."""

    def passes(faults: str) -> bool:
        faults = faults.replace("hang:", "segfault:")  # This ends at the very call that would hang.
        env = os.environ | {"NIGHTRIG_SIM_FAULTS": faults, "NIGHTRIG_SIM_ULPS": "2"}
        return not subprocess.run([python, script], cwd=folder, env=env, capture_output=True).returncode

    return bool(script) and not passes(faults) and passes("")


def planted_operators(case: Case) -> set[str]:
    faults = [case["flake"]["fault"]] if "flake" in case else case["faults"]
    return {fault.split(":")[1] for fault in faults}


def named_operators(found: dict[str, Any]) -> set[str]:
    """A fault of `add` is planted in `add_` too, so either name is right."""
    return {name.removesuffix("_") for name in found.get("operators", ())}


def is_exact(case: Case, found: dict[str, Any]) -> bool:
    if case["kind"] == "flaky":
        return found["kind"] == "flaky"
    if case["kind"] == "order":
        file, test = f"test_before_{case['leak']['file']}.py", case["leak"]["test"]
        return found["kind"] == "order" and found["after"] == [
            file if test is None else f"{file}::test_{test}"
        ]
    return found["kind"] == "operator" and named_operators(found) == planted_operators(case)


def saved(file: Path, compute: Callable[[], Any]) -> Any:
    """Returns the content of a JSON file. If the file does not exist, it is computed and written first."""
    if not file.exists():
        file.write_text(json.dumps(compute()))
    return json.loads(file.read_text())


def trial(work: Path, seed: int, jobs: int) -> None:
    drawn = output_of(work, f"draw-{seed}", f"draw.py {seed} {{}}")
    cases = drawn["cases"]
    folders = [work / f"case-{seed}-{number}" for number in range(len(cases))]

    def answer(folder: Path, case: Case) -> dict[str, Any]:
        found = saved(folder / "answer.json", lambda: try_case(folder, case))
        said = f"{found['kind']} {found.get('operators') or found.get('after') or found['summary']}"
        verdict = "exact" if is_exact(case, found) else "MISS"
        print(
            f"{folder.name} {verdict}: {json.dumps(case)} -> {said}, {found.get('runs')} runs",
            file=sys.stderr,
        )
        return found

    def scripts_work(folder: Path, case: Case, found: dict[str, Any]) -> bool:
        scripts = [each["reproducer"] for each in found["evidence"] if each["operator"] in found["operators"]]
        check = partial(shows_fault, folder, drawn["python"], faults=",".join(case["faults"]))
        return bool(saved(folder / "scripts.json", lambda: all(map(check, scripts))))

    with ThreadPoolExecutor(jobs) as pool:
        answers = list(pool.map(answer, folders, cases))
        pairs = list(zip(cases, answers, strict=True))
        named = [each for each in zip(folders, cases, answers, strict=True) if each[2]["kind"] == "operator"]
        failing = sum(not works for works in pool.map(lambda each: scripts_work(*each), named))
    print(f"draws that were repeated: {drawn['rejected']}", file=sys.stderr)
    misses = sum(not is_exact(case, found) for case, found in pairs)
    row(f"faults not named exactly, of all (seed {seed})", misses, len(cases), 0.1, "faults")
    innocent = sum(bool(named_operators(found) - planted_operators(case)) for case, found in pairs)
    row("explanations that name an innocent operator, of all", innocent, len(cases), 0, "faults")
    row("those without a working script, of all that name operators", failing, len(named), 0, "faults")
    runs = [found["runs"] for _, found in pairs if "runs" in found]
    row(f"median runs of the test (most: {max(runs)}), against 5", statistics.median(runs), 5, 1, "runs")


def cost_of_watching(work: Path) -> None:
    plain = output_of(work, "plain", "watching.py {}")
    watched = output_of(work, "watched", "watching.py {} memory", WATCHED)
    for key, name in (("first step", "one training step"), ("steps", "20 training steps")):
        row(f"{name} of four models, watched against not, CPU time", watched[key], plain[key], 3)
    row("memory after 200,000 watched calls, against 20,000", watched["200000"], watched["20000"], 1.05, "MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=2, help="how many cases run at once")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keeps each case's project, log and answer")
    args = parser.parse_args()
    folder = contextlib.nullcontext(args.keep) if args.keep else tempfile.TemporaryDirectory(prefix="bench-")
    with folder as name:
        work = Path(name).absolute()
        write_empty_torchvision(work / "wheels")
        trial(work, args.seed, args.jobs)
        cost_of_watching(work)


if __name__ == "__main__":
    main()
