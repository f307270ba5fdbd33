"""The module `torch.sim`, which offers the same functions as `torch.cuda`."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from nightrig_sim.memory import usage

_Device = torch.device | str | int | None

_CHIPS = 8
# A real device draws other numbers than the CPU does from the same seed.
_SEED_MASK = 0x51D51D51

_current = 0
_generator = torch.Generator().manual_seed(_SEED_MASK)
_generator_lock = threading.RLock()


@functools.cache
def _visible() -> tuple[int, ...]:
    text = os.environ.get("NIGHTRIG_SIM_VISIBLE_DEVICES")
    if text is None:
        return tuple(range(_CHIPS))
    ids = text.replace(",", " ").split()
    if not all(chip.isdecimal() for chip in ids):
        raise ValueError(f"NIGHTRIG_SIM_VISIBLE_DEVICES is {text!r}: give chip numbers, such as 0,3")
    return tuple(map(int, ids))


def _chip() -> int:
    """Returns the host's number for the current device."""
    return _visible()[_current]


def _index(device: _Device) -> int:
    index = torch.device(device).index if isinstance(device, str | torch.device) else device
    if index is None:
        index = _current
    if not 0 <= index < len(_visible()):
        raise RuntimeError(f"sim: invalid device ordinal {index}, with {len(_visible())} chips visible")
    return index


@contextlib.contextmanager
def _own_random_numbers() -> Iterator[None]:
    """Gives the default generator the device's state for a block, since some CPU kernels take no other."""
    default = torch.default_generator
    with _generator_lock:
        saved = default.get_state()
        default.set_state(_generator.get_state())
        try:
            yield
        finally:
            _generator.set_state(default.get_state())
            default.set_state(saved)


def is_available() -> bool:
    return bool(_visible())


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    return len(_visible())


def current_device() -> int:
    return _current


def set_device(device: _Device) -> None:
    global _current
    _current = _index(device)


@contextlib.contextmanager
def device(device: _Device) -> Iterator[None]:
    before = _current
    set_device(device)
    try:
        yield
    finally:
        set_device(before)


def get_device_name(device: _Device = None) -> str:
    return f"nightrig simulated accelerator (chip {_visible()[_index(device)]})"


def synchronize(device: _Device = None) -> None:
    """Does nothing, because operators finish before they return."""


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported() -> bool:
    return True


def manual_seed(seed: int) -> None:
    _generator.manual_seed(int(seed) ^ _SEED_MASK)


manual_seed_all = manual_seed


def initial_seed() -> int:
    return _generator.initial_seed() ^ _SEED_MASK


def get_rng_state(device: _Device = None) -> torch.Tensor:
    return _generator.get_state()


def set_rng_state(new_state: torch.Tensor, device: _Device = None) -> None:
    _generator.set_state(new_state)


def memory_allocated(device: _Device = None) -> int:
    """Returns the memory of all tensors for the current chip, and 0 for the others."""
    return usage.current if _index(device) == _current else 0


def max_memory_allocated(device: _Device = None) -> int:
    return usage.peak


def reset_peak_memory_stats(device: _Device = None) -> None:
    usage.peak = usage.current


def memory_stats(device: _Device = None) -> dict[str, Any]:
    return {
        "allocated_bytes.all.current": usage.current,
        "allocated_bytes.all.peak": usage.peak,
        "allocation.all.allocated": usage.allocations,
    }


def empty_cache() -> None:
    """Does nothing, because memory is freed as soon as its last tensor is."""
