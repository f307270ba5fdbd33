"""Measures the shipped suite `timm-smoke` on the CPU, against bare pytest on the same tests.

The source is timm's release on the package index, which has upstream's tests. The first run prepares the
environment and is not measured. The peer is that environment's own pytest. nightrig gives each attempt a
fresh copy of the source, which has no bytecode, so the peer is measured with and without that bytecode.

torchvision must come from the same place as torch, so this installs the index's own torch: about 6 GB.
"""

import shutil
import sys

import yaml
from measure import medians, row
from scratch import job_python, nightrig, project, quietly

from nightrig.paths import PACKAGE

TORCH = "2.14.1"
TIMM = "1.0.32"
TESTS = 36

suite = {"extends": "timm-smoke", "source": {"path": f"timm-{TIMM}"}}
files: dict[str, object] = {
    "matrix.yaml": {"matrix": {"cpu": {"torch": TORCH, "suite": "timm-smoke"}}},
    "pipelines/timm-smoke.yaml": suite,
}
with project(files) as folder:
    download = ["download", "-q", "--no-deps", "--no-binary", "timm", f"timm=={TIMM}"]
    quietly(sys.executable, "-m", "pip", *download, cwd=folder)
    for target in (folder, folder / "fresh", folder / "compiled"):
        shutil.unpack_archive(folder / f"timm-{TIMM}.tar.gz", target, filter="data")
    pytest = job_python(folder, "timm-smoke").with_name("pytest")
    arguments = yaml.safe_load((PACKAGE.parents[1] / "pipelines/timm-smoke.yaml").read_text())["pytest"]
    # The suite sets this variable too. It decides which models timm lists.
    bare = ["GITHUB_ACTIONS=true", pytest, "--junitxml=out.xml", *arguments]

    def ours() -> None:
        assert f"{TESTS} passed" in nightrig("run", "--runtime", "local", cwd=folder)

    def peer(copy: str, *variables: str) -> None:
        assert f"{TESTS} passed" in quietly("env", *variables, *bare, cwd=folder / copy / f"timm-{TIMM}")

    peer("compiled")
    supervised, fresh, compiled = medians(
        ours, lambda: peer("fresh", "PYTHONDONTWRITEBYTECODE=1"), lambda: peer("compiled"), rounds=3
    )
    row(f"`timm-smoke`, {TESTS} tests, against bare pytest on a fresh checkout", supervised, fresh, 1.1)
    row("the same, against a checkout with bytecode", supervised, compiled, 1.1)
