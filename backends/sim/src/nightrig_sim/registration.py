"""Makes `sim` torch's PrivateUse1 device."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from nightrig_sim import composites, device, faults, memory, operators
from nightrig_sim.kernel import Kernel

_C: Any = torch._C

# A library's kernels last as long as it does. `torch.library.Library` would slow both start and exit.
_aten = _C._dispatch_library("IMPL", "aten", "")
_everything = _C._dispatch_library("IMPL", "_", "")

# torch.accelerator's names for what `torch.sim` does. Its own versions need a backend in C++.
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
    """Stands in for torch's zero tensors, which have no memory to compute on."""
    return torch.zeros(size, **options)


def _pinned(tensor: torch.Tensor, device: object = None) -> torch.Tensor:
    """All host memory is as near to this device, and `DataLoader(pin_memory=True)` must work."""
    return tensor.clone()


def _can_take_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """Without `tensor.data = source` across devices, `Module.to` makes new parameters, untying weights."""
    if all(_is_plain(each) for each in (tensor, source)):
        return True
    return bool(torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(tensor, source))


def _is_plain(tensor: torch.Tensor) -> bool:
    keys = _C._dispatch_keys(tensor)
    dense = keys.has(_C.DispatchKey.CPU) or keys.has(_C.DispatchKey.PrivateUse1)
    return bool(dense and not keys.has(_C.DispatchKey.Python))


def _implement(name: str, kernel: Callable[..., Any], key: str = "PrivateUse1") -> None:
    _aten.impl(name, key, kernel, False)


def register() -> None:
    faults.plant(os.environ.get("NIGHTRIG_SIM_FAULTS", ""))
    _setup_privateuseone_for_python_backend("sim", device)
    vars(torch.accelerator).update(_ACCELERATOR)
    memory.serve_storages()
    for name in operators.computing() - {"_efficientzerotensor"}:
        _implement(name, functools.partial(_compute, name))
    for name in operators.DESCRIPTIONS:
        _implement(name, functools.partial(operators.handle(name).redispatch_boxed, memory.CPU_KEY))
    _implement("_efficientzerotensor", _zeros)
    # This answer keeps nn.TransformerEncoder from turning padded batches into nested tensors.
    _implement("_nested_tensor_from_mask_left_aligned", lambda *_: False)
    _implement("_pin_memory", _pinned, "CPU")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        _implement("_has_compatible_shallow_copy_type", _can_take_data, key)
        _implement("_thnn_fused_lstm_cell", composites.lstm_cell, key)
        _implement("_thnn_fused_gru_cell", composites.gru_cell, key)
    _everything.fallback("AutocastPrivateUse1", torch.library.fallthrough_kernel, False)
    for name in composites.LOW_PRECISION + composites.FULL_PRECISION:
        _implement(name, composites.autocast(name), "AutocastPrivateUse1")

    # To torch.compile a kernel is opaque, as one in C++ is.
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(_compute.__code__, frames._FrameExecStrategy(skip, skip))
