"""Turns jobs into locks: exact wheels, commits and archives."""

from nightrig.resolve.relock import nightlies, with_torch
from nightrig.resolve.rounds import resolve

__all__ = ["nightlies", "resolve", "with_torch"]
