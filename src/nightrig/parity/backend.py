"""Handles what differs between backends: reduced precision, missing operators and CPU fallbacks."""

import contextlib
import functools
import re
from collections.abc import Iterator

import torch

_UNSUPPORTED = re.compile(
    r"not (currently |yet )?(been )?(implemented|supported)|unsupported|(does not|doesn't|don't|not) support"
    r"|only supports?\b|is only supported|could not run '|no kernel",
    re.IGNORECASE,
)
_DEVICE_FAULT = re.compile(r"(CUDA|HIP) error|internal assert", re.IGNORECASE)
_FALLBACK = re.compile(r"^.*fall(?:s|ing)? ?back\b.*\bCPU\b.*$", re.IGNORECASE | re.MULTILINE)


def is_unsupported(error: BaseException) -> bool:
    """Returns True if `error` says that the backend does not implement the call."""
    if _DEVICE_FAULT.search(str(error)):
        return False
    return isinstance(error, NotImplementedError) or bool(_UNSUPPORTED.search(str(error)))


def fallbacks_in(text: str) -> tuple[str, ...]:
    """Returns the distinct lines of `text` in which a backend says that it fell back to the CPU."""
    return tuple(dict.fromkeys(_FALLBACK.findall(text)))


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
    with contextlib.suppress(Exception):  # The check that follows meets the same error, and reports it.
        torch.ones(1).to(device)
