"""Selects PyTorch's tests by the hardware with which upstream labels their classes, since torch 2.14.

Of the labelled classes, this keeps those that upstream's `--hw-classification ACCELERATOR` selects, and those
for the job's own kind of device. It also keeps the classes that have no label yet. The option itself would
drop them, and older commits do not know it.
"""

from __future__ import annotations

import os

import pytest


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = filter(_is_for_this_device, items)


def _is_for_this_device(item: pytest.Item) -> bool:
    label = getattr(getattr(item, "cls", None), "hw_classification", None)
    return label is None or label.name in ("ACCELERATOR", os.environ["NIGHTRIG_DEVICE"].upper())
