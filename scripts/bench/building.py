"""Builds a small C++ backend: cold, after a change of one file, and for a second host. It needs ccache."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from measure import Seconds, row, timed
from scratch import nightrig, project

FILES = 12

KERNEL = """
#include <c10/core/TensorImpl.h>
extern "C" long kernel{number}() {{
    return c10::elementSize(c10::ScalarType::Float) + c10::SmallVector<long, 4>({number}).size() + {edit};
}}
"""

SETUP = """
import glob, importlib.util, setuptools
torch = importlib.util.find_spec("torch").submodule_search_locations[0]
kernels = setuptools.Extension(
    "acme_kernels", sorted(glob.glob("*.cpp")), include_dirs=[f"{torch}/include"],
    library_dirs=[f"{torch}/lib"], libraries=["c10"], extra_compile_args=["-std=c++20"],
)
setuptools.setup(name="torch-acme", version="1.0", py_modules=["torch_acme"], ext_modules=[kernels])
"""

TEST = """
import ctypes, importlib.util, torch
def test_the_last_edit_is_in_the_wheel():
    assert ctypes.CDLL(importlib.util.find_spec("acme_kernels").origin).kernel0() == 4 + 1
"""

BACKEND = {"package": "torch-acme", "module": "torch_acme", "path": "backend"}


def build(folder: Path) -> Seconds:
    """Returns the time from an edited source to a wheel in the store."""

    def plan_and_build() -> None:
        nightrig("plan", "--out", "plan", cwd=folder)
        nightrig("build", "--plan", "plan", "--runtime", "local", cwd=folder)

    shutil.rmtree(folder / "plan", ignore_errors=True)
    return timed(plan_and_build)


def write_kernel(folder: Path, number: int, edit: int = 0) -> None:
    (folder / f"backend/kernel{number}.cpp").write_text(KERNEL.format(number=number, edit=edit))


def main() -> None:
    if not shutil.which("ccache"):
        sys.exit("install ccache")
    files: dict[str, object] = {
        "matrix.yaml": {"matrix": {"acme": {"torch": "2.13.0", "suite": "kernels"}}},
        "nightrig.yaml": {"store": "store", "wheelhouses": ["wheels"]},
        "images/acme.yaml": {"extends": "cpu", "backend": BACKEND},
        "pipelines/kernels.yaml": {"source": {"path": "tests"}, "pytest": []},
        "tests/test_kernels.py": TEST,
        "backend/torch_acme.py": "",
        "backend/setup.py": SETUP,
    }
    with project(files) as folder:
        wheels = ["torch==2.13.0", "pytest", "setuptools", "wheel", "pystack", "py-spy", "zstandard"]
        pip = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:"]
        subprocess.run([*pip, "-d", folder / "wheels", *wheels], check=True)
        os.environ["NIGHTRIG_CACHE"] = str(folder / "first-host")
        # This unpacks torch and compiles nothing, so that the cold build is not slowed by other work.
        (folder / "backend/empty.cpp").write_text("")
        build(folder)
        for number in range(FILES):
            write_kernel(folder, number)
        cold = build(folder)
        write_kernel(folder, 0, edit=1)
        warm = build(folder)
        row(f"a change of one file in {FILES}, against a cold build", warm, cold, 0.3)

        os.environ["NIGHTRIG_CACHE"] = str(folder / "second-host")
        nightrig("run", "--plan", "plan", "--runtime", "local", cwd=folder)
        first, second = (
            len(list(folder.glob(f"{host}-host/build-caches/*"))) for host in ("first", "second")
        )
        row(
            "projects that a second host builds for a passing run, against the first host",
            second,
            first,
            0,
            "builds",
        )


if __name__ == "__main__":
    main()
