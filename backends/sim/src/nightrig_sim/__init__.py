"""A simulated accelerator: the torch device `sim`, which computes on the CPU and can be made faulty.

`import torch` loads it through the `torch.backends` entry point, as it loads torch_npu.
"""

import atexit

from nightrig_sim.leaving import let_autograd_rest

__all__ = ["planted"]


def _autoload() -> None:
    """Importing this package registers the device, so the entry point has nothing left to do."""


# When this package is imported first, torch looks `_autoload` up during the next line.
import torch  # noqa: E402, F401

from nightrig_sim.faults import planted  # noqa: E402
from nightrig_sim.registration import register  # noqa: E402

register()
atexit.register(let_autograd_rest)
