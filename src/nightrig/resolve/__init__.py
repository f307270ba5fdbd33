"""Turns jobs into locks: exact wheels, commits and archives. Other packages use only the names below."""

from nightrig.resolve.locking import resolve
from nightrig.resolve.pairing import torch_and_backend
from nightrig.resolve.releases import releases_between, with_release
from nightrig.resolve.relock import (
    is_installable,
    nightlies,
    requirements_of,
    with_backend_wheel,
    with_build_requirements,
    with_installable_wheels,
    with_requirements,
    with_torch,
)
from nightrig.resolve.torch_index import comes_with_torch, day_of

__all__ = [
    "comes_with_torch",
    "day_of",
    "is_installable",
    "nightlies",
    "releases_between",
    "requirements_of",
    "resolve",
    "torch_and_backend",
    "with_backend_wheel",
    "with_build_requirements",
    "with_installable_wheels",
    "with_release",
    "with_requirements",
    "with_torch",
]
