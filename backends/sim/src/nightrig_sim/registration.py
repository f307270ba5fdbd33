"""Makes `sim` torch's PrivateUse1 device."""

import atexit
import contextlib
import functools
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from nightrig_sim import collectives, composites, device, faults, memory, operators
from nightrig_sim.kernel import Kernel

_C: Any = torch._C

# Kernels stay registered while these objects live. `torch.library.Library` would slow start-up and exit.
_aten = _C._dispatch_library("IMPL", "aten", "")
_all_namespaces = _C._dispatch_library("IMPL", "_", "")

# These replace the functions of torch.accelerator, which need a backend that is written in C++.
_ACCELERATOR = {
    "current_device_index": device.current_device,
    "set_device_index": device.set_device,
    "synchronize": device.synchronize,
    "empty_cache": device.empty_cache,
    "memory_allocated": device.memory_allocated,
    "max_memory_allocated": device.max_memory_allocated,
    "memory_stats": device.memory_stats,
    "reset_peak_memory_stats": device.reset_peak_memory_stats,
}

_kernel_for = functools.cache(Kernel)


def _compute(name: str, /, *args: Any, **kwargs: Any) -> Any:
    with _C.DisableTorchFunction():
        return _kernel_for(name)(args, kwargs)


def _zeros(size: list[int], **options: Any) -> torch.Tensor:
    """Returns real zeros in place of torch's special zero tensor, which has no memory to compute on."""
    return torch.zeros(size, **options)


def _pinned(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    """Returns a plain copy. The device pins nothing, but `DataLoader(pin_memory=True)` must work."""
    return tensor.clone()


def _can_take_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """Allows `tensor.data = source` across devices. Otherwise `Module.to` would separate tied weights."""
    if all(_is_plain(each) for each in (tensor, source)):
        return True
    return bool(torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, source))


def _is_plain(tensor: torch.Tensor) -> bool:
    keys = _C._dispatch_keys(tensor)
    dense = keys.has(_C.DispatchKey.CPU) or keys.has(_C.DispatchKey.PrivateUse1)
    return bool(dense and not keys.has(_C.DispatchKey.Python))


def _implement(name: str, kernel: Callable[..., Any], key: str = "PrivateUse1") -> None:
    _aten.impl(name, key, kernel, False)


def _wait_for_torch_threads() -> None:
    """Waits until the threads of autograd and gloo are idle, so that a program can exit after their work.

    They free their last tensors just after that work returns, and `sim` tensors need the GIL for that.
    If the interpreter has begun to exit by then, the process aborts.
    """
    with contextlib.suppress(OSError):
        states = Path("/proc/self/task").glob("*/stat")
        threads = [state for state in states if re.search(r"\(pt_(autograd|gloo)", state.read_text())]
        for _ in range(500 if threads else 0):
            time.sleep(0.01)
            if not any(") R " in thread.read_text() for thread in threads):
                return


def register() -> None:
    """Registers the device and all its kernels with torch."""
    atexit.register(_wait_for_torch_threads)
    faults.plant(os.environ.get("NIGHTRIG_SIM_FAULTS", ""))
    _setup_privateuseone_for_python_backend("sim", device)
    vars(torch.accelerator).update(_ACCELERATOR)
    memory.patch_storage_class()
    for name in operators.computing() - {"_efficientzerotensor"}:
        _implement(name, functools.partial(_compute, name))
    for name in operators.METADATA_ONLY:
        _implement(name, functools.partial(operators.handle(name).redispatch_boxed, memory.CPU_KEY))
    _implement("_efficientzerotensor", _zeros)
    # This answer keeps nn.TransformerEncoder from turning padded batches into nested tensors.
    _implement("_nested_tensor_from_mask_left_aligned", lambda *_: False)
    _implement("_pin_memory", _pinned, "CPU")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _implement("_has_compatible_shallow_copy_type", _can_take_data, key)
        _implement("_thnn_fused_lstm_cell", composites.lstm_cell, key)
        _implement("_thnn_fused_gru_cell", composites.gru_cell, key)
    _all_namespaces.fallback("AutocastPrivateUse1", torch.library.fallthrough_kernel, False)
    for name in composites.LOW_PRECISION + composites.FULL_PRECISION:
        _implement(name, composites.autocast(name), "AutocastPrivateUse1")
    collectives.register()

    # torch.compile must not trace into a kernel, just as it cannot trace into one that is written in C++.
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_compute.__code__, frames._FrameExecStrategy(skip, skip))
