"""The test that `explain` is asked about. It says nothing of any operator."""

import contextlib
import json
import os
import random

import training

MODEL, STEP = training.build(os.environ["TRIAL_MODEL"])


def occasional_fault() -> contextlib.AbstractContextManager[None]:
    """Plants the fault of a flaky case in its first run on the device, and then in a seeded share of runs."""
    flake = json.loads(os.environ.get("TRIAL_FLAKE", "null"))
    if not flake or training.DEVICE == "cpu":
        return contextlib.nullcontext()
    from nightrig_sim import planted

    with open(flake["counter"], "a") as counter:
        number = counter.tell()
        counter.write("x")
    strikes = number == 0 or random.Random(f"{flake['seed']} {number}").random() < flake["rate"]
    return planted(flake["fault"] if strikes else "")


def test_training() -> None:
    with occasional_fault():
        training.check(MODEL, STEP)
