import sys

import pytest
from filelock import FileLock

from support.recordings import EXAMPLES, parity
from support.sim import sim_environment


@pytest.fixture(scope="session")
def sim(tmp_path_factory):
    return {**sim_environment(tmp_path_factory.mktemp("sim")), "NIGHTRIG_SIM_ULPS": "2"}


@pytest.fixture(scope="session")
def training(session_folder):
    """The example's training steps, recorded on the CPU as statistics."""
    folder = session_folder / "training-recording"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            done = parity(
                "record", "--out", folder, "--", sys.executable, EXAMPLES / "recording" / "train.py"
            )
            assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture
def examine(tmp_path):
    """Checks a call in this process, with the CPU as the device."""
    from nightrig.parity.recording.call_checker import CallChecker
    from nightrig.parity.recording.journal import ReplaySettings

    return CallChecker(ReplaySettings("cpu", tmp_path), lambda on_device: None).check
