"""The float32 sweep, forward and backward, beside a bare loop over the same samples and devices.

    python scripts/bench/sweep.py [DEVICE]

Without DEVICE it uses the simulated accelerator, with rounding noise so that the float64 reference is needed.
The loop runs each sample on the CPU, on the CPU in float64 and on the device, and takes the largest errors.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from measure import medians, row

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.sim import sim_environment

SAMPLES = 5


def bare_loop() -> None:
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only

    from nightrig.parity.calls import OnCpu
    from nightrig.parity.checks.sweep import SweepSelection, calls_of

    def results(call, device, dtype):
        def place(tensor):
            wanted = dtype if tensor.dtype == torch.float32 else tensor.dtype
            return tensor.detach().to(device, wanted, copy=True).requires_grad_(tensor.requires_grad)

        args, kwargs = tree_map_only(torch.Tensor, place, (list(call.args), dict(call.kwargs)))
        args = [each.value if isinstance(each, OnCpu) else each for each in args]
        result = call.function(*args, **(kwargs | {"device": device} if "device" in kwargs else kwargs))
        found = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        ends = [each for each in found if each.requires_grad]
        inputs = [each for each in tree_leaves((args, kwargs)) if getattr(each, "requires_grad", False)]
        if ends and inputs:
            upstream = [torch.ones_like(each) for each in ends]
            found += torch.autograd.grad(ends, inputs, upstream, materialize_grads=True)
        return [each.detach().cpu() for each in found if each.numel() and each.is_floating_point()]

    warnings.simplefilter("ignore")
    sides = [("cpu", torch.float32), ("cpu", torch.float64), (os.environ["NIGHTRIG_DEVICE"], torch.float32)]
    for cell in SweepSelection().cells():
        for call in calls_of(cell) if cell.check == "forward" else ():
            try:
                for cpu, precise, actual in zip(*(results(call, *side) for side in sides), strict=True):
                    float((actual - precise).abs().max()), float((cpu - precise).abs().max())
            except (RuntimeError, ValueError):  # sparse samples, and a few that have no float64
                continue


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        device = (
            {"NIGHTRIG_DEVICE": sys.argv[1]}
            if sys.argv[1:]
            else {"NIGHTRIG_DEVICE": "sim", "NIGHTRIG_SIM_ULPS": "2", **sim_environment(folder)}
        )
        env = (
            os.environ
            | device
            | {
                "NIGHTRIG_PARITY_DTYPES": "float32",
                "NIGHTRIG_PARITY_CHECKS": "forward backward",
                "NIGHTRIG_PARITY_MODES": "eager",
                "NIGHTRIG_PARITY_SAMPLES": str(SAMPLES),
                "OMP_NUM_THREADS": "1",
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # A job does not have our own test plugins.
            }
        )

        def python(*args: str) -> None:
            subprocess.run(
                [sys.executable, *args], env=env, cwd=folder, stdout=subprocess.DEVNULL, check=True
            )

        sweep, loop = medians(
            lambda: python("-m", "pytest", "--pyargs", "nightrig.parity.checks", "-k", "test_operator"),
            lambda: python(str(Path(__file__).resolve()), "--loop"),
            rounds=1,
        )
    row(f"float32 parity sweep, {SAMPLES} samples an operator, against a bare loop", sweep, loop, 1.3)


if __name__ == "__main__":
    bare_loop() if sys.argv[1:] == ["--loop"] else main()
