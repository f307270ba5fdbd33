"""A pytest plugin that lets PyTorch's distributed tests count the chips of an out-of-tree backend.

The tests are device-generic, but their helpers know only CUDA, XPU and HPU. On an NPU they would skip for
lack of GPUs, or fall back to gloo. This changes the helpers, in pytest and in each rank, and no test.
"""

import importlib
import os
from collections.abc import Callable
from multiprocessing import spawn
from typing import Any

import torch
import torch.distributed as dist

from nightrig.agent import contract

_DEVICE = os.environ.get("NIGHTRIG_DEVICE", "cpu")


def _chips() -> int:
    return int(contract.current().device_function(_DEVICE, "device_count")())


def _unchanged(test: Callable[..., Any]) -> Callable[..., Any]:
    return test


def _adapt(helpers: Any) -> None:
    own = dist.Backend.default_device_backend_map.get(_DEVICE)
    base = helpers.DistributedTestBase
    skip_if_fewer, create_group, backend_of = helpers.skip_if_lt_x_gpu, base.create_pg, base.backend
    requires_backend = helpers.requires_accelerator_dist_backend

    def create_pg(test: Any, *args: Any, **kwargs: Any) -> Any:
        contract.current().select_chip(_DEVICE, test.rank % _chips())
        return create_group(test, *args, **kwargs)

    helpers.at_least_x_gpu = lambda count: _chips() >= count
    helpers.skip_if_lt_x_gpu = lambda x, **more: _unchanged if _chips() >= x else skip_if_fewer(x, **more)
    helpers.requires_accelerator_dist_backend = lambda backends=None: (
        _unchanged if own and (backends is None or own in backends) else requires_backend(backends)
    )
    base.backend = lambda test, device: own if own and _DEVICE in str(device) else backend_of(test, device)
    base.create_pg = create_pg


def _load_plugins() -> None:
    for name in filter(None, os.environ.get("PYTEST_PLUGINS", "").split(",")):
        importlib.import_module(name)


class _PluginLoader:
    """Imports the suite's plugins when it is unpickled, which a spawned rank does before its test."""

    def __reduce__(self) -> tuple[Callable[[], None], tuple[()]]:
        return _load_plugins, ()


def _install() -> None:
    _adapt(importlib.import_module("torch.testing._internal.common_distributed"))
    preparation = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**preparation(name), "nightrig": _PluginLoader()}


if torch._C._get_privateuse1_backend_name() == _DEVICE:
    _install()
