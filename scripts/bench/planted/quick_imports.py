"""Imports timm and transformers without the large packages that their models never call in eager mode.

The trial starts some 300 processes, and these packages would take half of each one's time. torchvision
must be left out anyway, since its build on PyPI does not load beside a CPU build of torch.
"""

import contextlib
import gc
import importlib.machinery
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

UNUSED = (
    "torchvision",
    "torch._dynamo",
    "torch.distributed.tensor",
    "torch.distributed.fsdp",
    "torch.distributed.checkpoint",
    "torch.distributed._composable",
    "torch.distributed._functional_collectives",
    "torch.nn.attention.flex_attention",
    "torch.onnx",
)


class _Anything(type):
    """A class that has every attribute. When it is used as a decorator, it changes nothing."""

    def __getattr__(cls, name: str) -> type:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Anything(name, (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args and callable(args[0]) else cls


class _Placeholder(types.ModuleType):
    def __getattr__(self, name: str) -> type:
        return getattr(_Anything("", (), {}), name)


class _PlaceholderFinder:
    def __init__(self) -> None:
        self.names: list[str] = []

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        is_unused = f"{name}.".startswith(tuple(f"{each}." for each in UNUSED))
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_unused else None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        self.names.append(spec.name)
        return _Placeholder(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        pass


@contextlib.contextmanager
def without_unused_packages() -> Iterator[None]:
    """Gives placeholders for `UNUSED` to the imports in the block.

    Later imports get the real packages, except those of `torch.distributed`, for which `Module.to` asks.
    """
    finder = _PlaceholderFinder()
    sys.meta_path.insert(0, finder)
    gc.disable()
    try:
        importlib.import_module("torch.distributed.tensor")
        yield
    finally:
        gc.freeze()
        gc.enable()
        sys.meta_path.remove(finder)
        for name in (each for each in reversed(finder.names) if not each.startswith("torch.distributed")):
            parent, _, child = name.rpartition(".")
            del sys.modules[name]
            vars(sys.modules.get(parent, torch)).pop(child, None)
