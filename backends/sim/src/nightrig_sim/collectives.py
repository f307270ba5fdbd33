"""The device's collectives. gloo runs them on the CPU tensors that share the device's memory.

Like an operator, a collective finishes before it returns, even with `async_op`. Only sends, receives and
barriers can be waited for later.
"""

import functools
import threading
import time
import warnings
from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nightrig_sim import faults, operators
from nightrig_sim.memory import DEVICE, on_host

BACKEND = "hccl"
"""This is Ascend's name for it, because PyTorch's tests refuse a backend whose name they do not know."""

_C: Any = torch._C
_KEY = _C.DispatchKeySet(_C.DispatchKey.PrivateUse1)
_c10d = _C._dispatch_library("IMPL", "c10d", "")

_KEPT_SECONDS = 2
_kept_works: deque[tuple[float, Any]] = deque()
_keeping = threading.Lock()


def register() -> None:
    """Makes `BACKEND` the device's default. A gloo group takes its tensors too, as it takes CUDA's."""
    if not dist.is_available():
        return
    dist.Backend.register_backend(BACKEND, _C._distributed_c10d.ProcessGroupGloo, devices=[DEVICE.type])
    dist.Backend.backend_capability["gloo"].append(DEVICE.type)
    c10d: Any = dist.distributed_c10d
    c10d._new_process_group_helper = functools.partial(_new_group, c10d._new_process_group_helper)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel replaces one of its own.
        for name, kernels in operators.COLLECTIVES.items():
            for kernel in kernels:
                original = torch.library.get_kernel(f"c10d::{kernel}", "PrivateUse1")
                run = functools.partial(_run, f"distributed.{name}", original)
                _c10d.impl(kernel, "PrivateUse1", run, False)


def _new_group(make: Any, size: int, rank: int, members: Any, backend: str, *args: Any, **kwargs: Any) -> Any:
    """Names the backend if the caller did not. torch would take the group for gloo's, and DDP would fail."""
    return make(
        size, rank, members, BACKEND if backend == dist.Backend.UNDEFINED else backend, *args, **kwargs
    )


def _run(name: str, original: Any, /, *args: Any) -> Any:
    """Runs one collective. Its first argument holds the tensors that it writes."""
    given = dict(enumerate(args))
    active = faults.active(name, given)
    for fault in active:
        fault.before(name, given)
    on_cpu = [_to_host(value) for value in args]
    returned = original.call_boxed(_KEY, *on_cpu)
    if name in operators.WITHOUT_RESULT:
        return returned

    has_outputs = isinstance(returned, tuple)
    gloo_work = returned[1] if has_outputs else returned
    wait(gloo_work)
    _keep(gloo_work)
    for fault in active:
        fault.after([output for output in faults.tensors_in(on_cpu[:1]) if output.numel()])
    # gloo's own work would give the CPU tensors as its result.
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result(faults.tensors_in(args[:1]))
    work = _C._distributed_c10d._create_work_from_future(done).boxed()
    return (args[0], work) if has_outputs else work


def wait(boxed_work: Any) -> None:
    """Waits for the other ranks. By this name, nightrig tells a waiting rank from one that hangs."""
    _C._distributed_c10d.Work.unbox(boxed_work).wait()


def _keep(work: Any) -> None:
    """Keeps a finished work for a while, so that gloo's thread is not the one that frees its tensors.

    That thread would wait for the GIL while it holds the lock of gloo's queue. The next collective would
    wait for that lock while it holds the GIL, and the rank would hang.
    """
    with _keeping:
        now = time.monotonic()
        while _kept_works and now - _kept_works[0][0] > _KEPT_SECONDS:
            _kept_works.popleft()
        _kept_works.append((now, work))


def _to_host(value: Any) -> Any:
    if isinstance(value, list):
        return [_to_host(item) for item in value]
    return on_host(value) if isinstance(value, Tensor) and not value.is_cpu else value
