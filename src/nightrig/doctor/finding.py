"""What a check says."""

from typing import Literal

from nightrig.values.base import Value

State = Literal["ok", "warning", "problem"]
"""A problem stops jobs. A warning costs evidence, speed or isolation."""


class Finding(Value, frozen=True):
    check: str
    state: State
    detail: str
    fix: str = ""
