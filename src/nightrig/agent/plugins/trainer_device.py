"""Keeps each example of transformers on the job's accelerator, and fails one that ran on the CPU.

`Trainer` ignores TRANSFORMERS_TEST_DEVICE. For a backend that it does not know by name, it reads
ACCELERATE_TORCH_DEVICE. Upstream's tests delete that variable as they end, so it is set again for each one.

nightrig's own detector is not enough here: many tests first try half precision on the device, which counts
as use.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import pytest


@pytest.fixture(autouse=True)
def _trainer_device(monkeypatch: pytest.MonkeyPatch, caplog: pytest.LogCaptureFixture) -> Iterator[None]:
    device = os.environ["NIGHTRIG_DEVICE"]
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", f"{device}:0")
    yield
    if any("device: cpu," in str(record.msg) for record in caplog.get_records("call")):
        pytest.fail(f"the example ran on the CPU: transformers did not choose the {device} device", False)
