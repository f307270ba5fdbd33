"""Runs the parity commands, and writes small recordings by hand."""

import csv
import json
import math
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"
PARITY = [sys.executable, "-m", "nightrig.parity"]


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if name != "NIGHTRIG_DEVICE"}
    return {**inherited, "OMP_NUM_THREADS": "1", **(extra or {})}


def parity(*args, env=None):
    command = [*PARITY, *map(str, args)]
    return subprocess.run(command, env=environment(env), capture_output=True, text=True, timeout=600)


def rows(folder, name="results.csv"):
    with (folder / name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def tensor(*shape, dtype="float32", device="cpu", between=(-1, 1), **fields):
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    entry = {"dtype": dtype, "device": device, "shape": shape, "strides": strides}
    return {"tensor": {**entry, "quantiles": between, "extremes": [between[0], between[-1]], **fields}}


def call(op, *args, **kwargs):
    return {"op": op, "args": args, "kwargs": kwargs}


def write_recording(folder, *calls):
    folder.mkdir(exist_ok=True)
    (folder / "recording.json").write_text('{"format": 1}')
    (folder / "calls-1-1.jsonl").write_text("".join(json.dumps(each) + "\n" for each in calls))
    return folder


def dumped(*shape, dtype="float32", low=-1.0, high=1.0, **fields):
    """A tensor as msprobe describes it."""
    return {
        "type": "torch.Tensor",
        "dtype": f"torch.{dtype}",
        "shape": shape,
        "Min": low,
        "Max": high,
        **fields,
    }


def forward(*args, output=(), **kwargs):
    def plain(value):
        return (
            {"type": type(value).__name__, "value": value} if isinstance(value, int | float | str) else value
        )

    return {
        "input_args": [plain(each) for each in args],
        "input_kwargs": {name: plain(each) for name, each in kwargs.items()},
        "output": output,
    }


def write_dump(folder, data):
    folder.mkdir(parents=True, exist_ok=True)
    dump = {
        "task": "statistics",
        "level": "L1",
        "framework": "pytorch",
        "dump_data_dir": "/gone",
        "data": data,
    }
    (folder / "dump.json").write_text(json.dumps(dump))
    return folder / "dump.json"
