"""Device memory. A `sim` storage points into a CPU storage, so both devices can see the same tensor."""

import os
from typing import Any

import torch
from torch import Tensor, UntypedStorage

DEVICE = torch.device(torch._C._get_privateuse1_backend_name(), 0)
CPU = torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_C: Any = torch._C
_empty_tensor = _C._acc.create_empty_tensor
_storage_at = _C._construct_storage_from_data_pointer
# The CPU's kernel only edits the tensor's metadata, which is the same on any device.
_set = _C._dispatch_find_schema_or_throw("aten::set_", "source_Storage_storage_offset").redispatch_boxed

_MIB = 1 << 20


def _capacity() -> int:
    """Returns how many bytes one process may allocate, or 0 if there is no limit."""
    text = os.environ.get("NIGHTRIG_SIM_MEMORY_MIB", "").strip() or "0"
    if not text.isdecimal():
        raise ValueError(f"NIGHTRIG_SIM_MEMORY_MIB is {text!r}: give a whole number, such as 64")
    return int(text) * _MIB


_CAPACITY = _capacity()


class Usage:
    current = 0
    peak = 0
    allocations = 0


usage = Usage()


class Block:
    """Keeps a CPU storage alive, and counts its size, while a device storage points into it."""

    __slots__ = ("host", "size")

    def __init__(self, host: UntypedStorage, size: int) -> None:
        self.host = host
        self.size = size
        usage.allocations += 1
        usage.current += size
        if usage.current > usage.peak:
            usage.peak = usage.current

    def __del__(self, usage: Usage = usage) -> None:  # Globals may be gone when the interpreter exits.
        usage.current -= self.size


def _require_room(size: int) -> None:
    """Raises an error like that of a real device if the process would pass NIGHTRIG_SIM_MEMORY_MIB."""
    if _CAPACITY and usage.current + size > _CAPACITY:
        raise torch.OutOfMemoryError(
            f"sim out of memory. Tried to allocate {size / _MIB:.2f} MiB"
            f" ({_CAPACITY / _MIB:.2f} MiB total capacity; {usage.current / _MIB:.2f} MiB already allocated)"
        )


def device_storage(host: UntypedStorage) -> UntypedStorage:
    size = host.nbytes()
    storage = _storage_at(host.data_ptr(), DEVICE, size)
    storage.block = Block(host, size)
    return storage  # type: ignore[no-any-return]


def on_host(tensor: Tensor) -> Tensor:
    """Returns a CPU tensor that shares the memory of a device tensor."""
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    storage: Any = tensor.untyped_storage()
    try:
        block = storage.block
    except AttributeError:  # C++ made this storage over memory that another owns, as pickling does.
        block = storage.block = Block(_storage_at(storage.data_ptr(), CPU, storage.nbytes()), 0)
    host.set_(block.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        _C._set_conj(host, True)
    if tensor.is_neg():
        _C._set_neg(host, True)
    return host


def on_device(host: Tensor) -> Tensor:
    """Returns a device tensor that shares the memory of a CPU tensor."""
    if host.layout is not torch.strided or host.is_quantized or host.is_nested:
        raise NotImplementedError("Sparse, quantized and nested tensors are not supported on the sim backend")
    _require_room(host.untyped_storage().nbytes())
    tensor: Tensor = _empty_tensor((0,), host.dtype)
    storage = device_storage(host.untyped_storage())
    _set(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())
    if host.is_conj():
        _C._set_conj(tensor, True)
    if host.is_neg():
        _C._set_neg(tensor, True)
    return tensor


def update_from_host(tensor: Tensor, host: Tensor) -> None:
    """Gives a device tensor the shape and memory that its CPU tensor has after an operator ran."""
    storage: Any = tensor.untyped_storage()
    memory = host.untyped_storage()
    if storage.block.host is not memory:
        storage = device_storage(memory)
    elif storage.data_ptr() != memory.data_ptr() or storage.nbytes() != memory.nbytes():
        _repoint(storage)
    elif tensor.shape == host.shape and tensor.stride() == host.stride():
        return
    _set(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())


def _repoint(storage: Any) -> None:
    """Points a device storage, and so all its views, at the new memory of its resized CPU storage."""
    host = storage.block.host
    del storage.block
    fresh: Any = device_storage(host)
    storage._swap_data_ptr_(_storage_at(0, DEVICE, 0))  # torch swaps unequal sizes only if one is empty.
    storage._swap_data_ptr_(fresh)
    storage.block = fresh.block


def patch_storage_class() -> None:
    """Lets `UntypedStorage` allocate on the device, as `deepcopy` and `torch.load` need.

    A backend that is written in Python cannot register an allocator.
    """
    create, resize = UntypedStorage.__new__, UntypedStorage.resize_

    def new(cls: type[UntypedStorage], *args: Any, **kwargs: Any) -> UntypedStorage:
        device = kwargs.get("device")
        if device is not None and torch.device(device).type == DEVICE.type:
            return device_storage(create(cls, *args))
        return create(cls, *args, **kwargs)

    def resize_(self: Any, size: int) -> Any:
        if self.device != DEVICE:
            return resize(self, size)
        resize(self.block.host, size)
        _repoint(self)
        return self

    UntypedStorage.__new__ = staticmethod(new)  # type: ignore[assignment]
    UntypedStorage.resize_ = resize_  # type: ignore[method-assign]
