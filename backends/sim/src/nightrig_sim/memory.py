"""Device memory. A `sim` storage is a label on a CPU storage, so one tensor can be seen from both sides."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

DEVICE = torch.device(torch._C._get_privateuse1_backend_name(), 0)
CPU = torch.device("cpu")
CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_C: Any = torch._C
_blank = _C._acc.create_empty_tensor
_label = _C._construct_storage_from_data_pointer
# The CPU's kernel only edits the tensor's description, which is the same on any device.
_set = _C._dispatch_find_schema_or_throw("aten::set_", "source_Storage_storage_offset").redispatch_boxed


class Usage:
    current = 0
    peak = 0
    allocations = 0


usage = Usage()


class Block:
    """Keeps a CPU storage alive, and counted, for as long as the device storage that points into it."""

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


def device_storage(host: UntypedStorage) -> UntypedStorage:
    size = host.nbytes()
    storage = _label(host.data_ptr(), DEVICE, size)
    storage.block = Block(host, size)
    return storage  # type: ignore[no-any-return]


def on_host(tensor: Tensor) -> Tensor:
    """A CPU tensor over the memory of a device tensor."""
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    storage: Any = tensor.untyped_storage()
    try:
        block = storage.block
    except AttributeError:  # C++ made this storage over memory that another owns, as pickling does.
        block = storage.block = Block(_label(storage.data_ptr(), CPU, storage.nbytes()), 0)
    host.set_(block.host, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        _C._set_conj(host, True)
    if tensor.is_neg():
        _C._set_neg(host, True)
    return host


def on_device(host: Tensor) -> Tensor:
    """A device tensor over the memory of a CPU tensor."""
    if host.layout is not torch.strided or host.is_quantized or host.is_nested:
        raise NotImplementedError("Sparse, quantized and nested tensors are not supported on the sim backend")
    tensor: Tensor = _blank((0,), host.dtype)
    storage = device_storage(host.untyped_storage())
    _set(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())
    if host.is_conj():
        _C._set_conj(tensor, True)
    if host.is_neg():
        _C._set_neg(tensor, True)
    return tensor


def follow(tensor: Tensor, host: Tensor) -> None:
    """Give a device tensor the shape and memory that an operator left its CPU side with."""
    storage: Any = tensor.untyped_storage()
    memory = host.untyped_storage()
    if storage.block.host is not memory:
        storage = device_storage(memory)
    elif storage.data_ptr() != memory.data_ptr() or storage.nbytes() != memory.nbytes():
        relabel(storage)
    elif tensor.shape == host.shape and tensor.stride() == host.stride():
        return
    _set(CPU_KEY, tensor, storage, host.storage_offset(), host.shape, host.stride())


def relabel(storage: Any) -> None:
    """Point a device storage, and so all its views, at its CPU storage again after that was resized."""
    host = storage.block.host
    del storage.block
    fresh: Any = device_storage(host)
    storage._swap_data_ptr_(_label(0, DEVICE, 0))  # torch swaps unequal sizes only if one is empty.
    storage._swap_data_ptr_(fresh)
    storage.block = fresh.block


def serve_storages() -> None:
    """Python cannot register an allocator, and without one `deepcopy` and `torch.load` would crash."""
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
        relabel(self)
        return self

    UntypedStorage.__new__ = staticmethod(new)  # type: ignore[assignment]
    UntypedStorage.resize_ = resize_  # type: ignore[method-assign]
