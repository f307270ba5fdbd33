import itertools
import subprocess
import sys

import pytest
from filelock import FileLock

from support.agent import PYTHON, Attempt


@pytest.fixture
def attempt(tmp_path):
    numbers = itertools.count(1)
    return lambda files, **order: Attempt(tmp_path / str(next(numbers)), files, **order)


@pytest.fixture
def run(attempt):
    return lambda files, **order: attempt(files, **order).run()


@pytest.fixture(scope="session")
def tools(session_folder, wheelhouse):
    folder = session_folder / "agent-tools"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            # The wheelhouse is for this interpreter only.
            offline = ["--no-index", "--find-links", wheelhouse] if sys.executable == PYTHON else []
            install = [sys.executable, "-m", "uv", "pip", "install", "-q", "--python", PYTHON, *offline]
            subprocess.run([*install, "--target", folder, "pystack", "py-spy", "zstandard"], check=True)
    return folder
