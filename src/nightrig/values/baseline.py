"""Defines a suite's known failures, as its `baseline` file lists them."""

import datetime
from typing import Annotated, Literal

from nightrig.values.base import FORMAT, Value, doc

ANY_FAILURE = "any"
"""As a value of `fails_with`, this excuses whatever error a test has."""

Failure = Literal["failed", "error", "crashed", "timeout", "not_run"]
Conditions = dict[str, tuple[str, ...]]


class Entry(Value, frozen=True):
    """Lists tests that fail for one reason."""

    reason: str = ""
    link: Annotated[str, doc("The issue that tracks it.")] = ""
    when: Annotated[Conditions, doc("Axes, each with the values or globs to which this applies.")] = {}
    outcome: Annotated[tuple[Failure, ...], doc("What is known besides `failed` and `error`.")] = ()
    fails_with: Annotated[
        tuple[str, ...], doc("The known errors, in their own words, or `any`. Another error is new.")
    ] = ()
    expires: Annotated[str, doc("The last day on which this applies, as YYYY-MM-DD.")] = ""
    skip: Annotated[bool, doc("Do not run these tests.")] = False
    flaky: Annotated[
        bool, doc("These tests fail as `fails_with` says only sometimes, so a pass fixes nothing.")
    ] = False
    exact: Annotated[bool, doc("Each of `tests` is one id: no glob, and a file is not its tests.")] = False
    platforms: Annotated[tuple[str, ...], doc("PyTorch's platform and chip tags, for `disabled`.")] = ()
    tests: Annotated[tuple[str, ...], doc("Ids of tests, classes, files or folders, and globs.")] = ()
    disabled: Annotated[tuple[str, ...], doc("Keys of a .pytorch-disabled-tests.json; always skipped.")] = ()

    def expired(self, today: datetime.date) -> bool:
        return bool(self.expires) and datetime.date.fromisoformat(self.expires) < today

    @property
    def why(self) -> str:
        return f"{self.reason} {self.link}".strip()


class Baseline(Value, frozen=True):
    format: int = FORMAT
    known: tuple[Entry, ...] = ()
