"""A simulated accelerator: the torch device `sim`, which computes on the CPU and can be made faulty.

`import torch` loads it through the `torch.backends` entry point, as it loads torch_npu.
"""

__all__ = ["planted"]


def _autoload() -> None:
    """Does nothing: torch imports this package to find the entry point, and that registers the device."""


# If this package is imported before torch, torch looks for `_autoload` during the next line.
import torch  # noqa: E402, F401

from nightrig_sim.faults import planted  # noqa: E402
from nightrig_sim.registration import register  # noqa: E402

register()
