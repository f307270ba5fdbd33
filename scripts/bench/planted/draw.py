"""Draws the faults of the trial. It runs in a job on `sim`: python draw.py SEED OUTPUT.

The model, the operator and the kind of fault are drawn evenly. The operators are all those whose kernel the
model's test runs. A draw is repeated only if there would be nothing to explain: the test still passes, or
the job's own check of the device fails first.
"""

import collections
import functools
import json
import random
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import training

from nightrig.agent.device_probe import probe_device
from nightrig_sim import faults, planted

COUNTS = {"single": 30, "pair": 6, "order": 3, "flaky": 3}
WRONG_VALUES = ("scale", "element", "nan")
KINDS = (*WRONG_VALUES, *WRONG_VALUES, "missing", "segfault", "hang")
CONDITIONS = ("", "", ":when=backward", ":when=noncontiguous")

dice = random.Random(int(sys.argv[1]))
build = functools.cache(training.build)
rejected: collections.Counter[str] = collections.Counter()


@functools.cache
def operators_of(model: str) -> list[str]:
    """Returns the operators whose kernels the healthy test runs. It raises if that test fails."""
    with planted("slow:erfinv"), mock.patch.object(faults, "active", return_value=()) as asked:
        training.check(*build(model))
    return sorted({call.args[0].partition(".")[0].removesuffix("_") for call in asked.call_args_list})


def why_useless(model: str, fault: str) -> str:
    # A crash or a hang happens exactly where a missing kernel would raise.
    with planted(fault.replace("segfault:", "missing:").replace("hang:", "missing:")):
        if probe_device("sim"):
            return "stopped by the check of the device"
        try:
            training.check(*build(model))
        except Exception:
            return ""
    return "the test still passes"


def draw_fault(model: str, kinds: tuple[str, ...], other: str = "") -> str:
    kind = dice.choice(kinds)
    while True:
        operator = dice.choice([each for each in operators_of(model) if each != other])
        size = f":by={dice.choice((1.01, 1.1, 2))}" if kind == "scale" else ""
        fault = f"{kind}:{operator}{size}{dice.choice(CONDITIONS)}"
        if not (reason := why_useless(model, fault)):
            return fault
        rejected[reason] += 1


def draw_case(kind: str) -> dict[str, Any]:
    model = dice.choice([*training.TIMM, *training.TRANSFORMERS])
    case: dict[str, Any] = {"kind": kind, "model": model, "faults": []}
    if kind == "single":
        case["faults"] = [draw_fault(model, KINDS)]
    elif kind == "pair":
        first = draw_fault(model, WRONG_VALUES)
        case["faults"] = [first, draw_fault(model, (*WRONG_VALUES, "missing"), first.split(":")[1])]
    elif kind == "flaky":
        fault, rate = draw_fault(model, WRONG_VALUES), round(dice.uniform(0.2, 0.8), 2)
        case["flake"] = {"fault": fault, "rate": rate, "seed": dice.random()}
    else:
        leak = dice.choice(("torch.set_grad_enabled(False)", "torch.set_autocast_enabled('sim', True)"))
        case["leak"] = {"statement": leak, "file": dice.randrange(3), "test": dice.choice((None, 0, 1, 2))}
    return case


kinds = [kind for kind, count in COUNTS.items() for _ in range(count)]
dice.shuffle(kinds)
cases = [draw_case(kind) for kind in kinds]
Path(sys.argv[2]).write_text(json.dumps({"python": sys.executable, "rejected": rejected, "cases": cases}))
