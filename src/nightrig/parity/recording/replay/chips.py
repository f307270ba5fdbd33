"""How a worker is confined to one chip."""

import os
from dataclasses import dataclass, field

from nightrig.parity.exits import UsageError

VISIBLE = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "sim": "NIGHTRIG_SIM_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}


@dataclass(frozen=True)
class Chip:
    id: int
    environment: dict[str, str] = field(default_factory=dict)
    index: int | None = None
    """For `set_device`, on a device whose variable is not known."""


def chips_of(device: str, ids: list[int]) -> list[Chip]:
    """Ids count as torch does, among the visible chips, so a replay stays within its job's lease."""
    threads = {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // len(ids)))
    }
    if device not in VISIBLE:
        return [Chip(id, threads, None if device == "cpu" or ids == [0] else id) for id in ids]
    variable = VISIBLE[device]
    if variable not in os.environ:
        return [Chip(id, {**threads, variable: str(id)}) for id in ids]
    visible = os.environ[variable].replace(",", " ").split()
    if max(ids) >= len(visible):
        raise UsageError(
            f"there is no chip {max(ids)}: {variable}={os.environ[variable]} leaves {len(visible)}, "
            "which --device-ids counts from 0"
        )
    return [Chip(id, {**threads, variable: visible[id]}) for id in ids]
