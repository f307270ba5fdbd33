"""This host's accelerators: which chips it has, whether they fit a job, and who may use each."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nightrig.devices.discovery import host_device, require, survey
    from nightrig.devices.leases import Leases

__all__ = ["Leases", "host_device", "require", "survey"]

_HOMES = {"Leases": "leases"}


def __getattr__(name: str) -> object:
    """Imports late, because `nightrig plan` needs only `driver`."""
    if name not in __all__:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'discovery')}"), name)
