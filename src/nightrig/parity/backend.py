"""Prepares a process for checks, whatever the backend: its torch modes, its precision and its device."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from nightrig.agent import contract


@contextlib.contextmanager
def cpu_side() -> Iterator[None]:
    """Switches off the backend's global torch modes, such as torchax's, which also change calls on the CPU.

    Samples, references and comparisons are all made in this block. It can also decorate a function.
    """
    contract.current().load()
    with contract.current().backend_modes(False):
        yield


def device_side(device: str) -> contextlib.AbstractContextManager[None]:
    """Switches the backend's global modes on again for work on `device`, unless that is the CPU."""
    return contract.current().backend_modes(device != "cpu")


@contextlib.contextmanager
def full_precision(device: str) -> Iterator[None]:
    """Turns off TF32 and Ascend's HF32, with which float32 convolutions keep 11 bits by default."""
    kind = device.partition(":")[0]
    with contextlib.ExitStack() as stack:
        if kind == "cuda":
            # Importing OpInfo forbids plain assignment to this flag.
            stack.enter_context(torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False))
        elif kind == "npu":
            convolution = torch.get_device_module(kind).conv
            stack.callback(setattr, convolution, "allow_hf32", convolution.allow_hf32)
            convolution.allow_hf32 = False
        yield


@functools.cache
def open_device(device: str) -> None:
    """Puts a tensor on the device, once in each process. Call it before any backward pass on the CPU.

    Autograd counts the devices during the process's first backward pass, and cannot use one that opens later.
    """
    # The check that follows meets the same error, and reports it.
    with contextlib.suppress(Exception), device_side(device):
        torch.ones(1).to(device)
