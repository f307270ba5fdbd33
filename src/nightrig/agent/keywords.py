"""Reads the expression of `-k`, which has pytest's syntax and serves every kind of suite."""

from __future__ import annotations

import re
from collections.abc import Callable

Matcher = Callable[[str], bool]

_TOKEN = re.compile(r"[()]|[^\s()]+")
_MOST_TOKENS = 2000
_DEEPEST = 50


def keyword_matcher(expression: str) -> Matcher:
    """Returns a function that says whether a text fits the expression. Raises ValueError for a mistake.

    A word fits a text that contains it, in any case. `not`, `and`, `or` and brackets combine words.
    """
    parser = _Parser(_TOKEN.findall(expression))
    matches = parser.whole()
    return lambda text: matches(text.lower())


class _Parser:
    def __init__(self, tokens: list[str]) -> None:
        if len(tokens) > _MOST_TOKENS:
            raise ValueError(f"it has more than {_MOST_TOKENS} words")
        self._tokens = tokens[::-1]

    def whole(self) -> Matcher:
        matcher = self._either(0)
        if self._tokens:
            raise ValueError(f"expected `and` or `or` before `{self._tokens[-1]}`")
        return matcher

    def _accept(self, token: str) -> bool:
        found = self._tokens[-1:] == [token]
        if found:
            self._tokens.pop()
        return found

    def _either(self, depth: int) -> Matcher:
        parts = [self._both(depth)]
        while self._accept("or"):
            parts.append(self._both(depth))
        return lambda text: any(part(text) for part in parts)

    def _both(self, depth: int) -> Matcher:
        parts = [self._single(depth)]
        while self._accept("and"):
            parts.append(self._single(depth))
        return lambda text: all(part(text) for part in parts)

    def _single(self, depth: int) -> Matcher:
        if depth > _DEEPEST:
            raise ValueError(f"it is nested more than {_DEEPEST} deep")
        if self._accept("not"):
            negated = self._single(depth + 1)
            return lambda text: not negated(text)
        if self._accept("("):
            inner = self._either(depth + 1)
            if not self._accept(")"):
                raise ValueError("a `(` is not closed")
            return inner
        if not self._tokens:
            raise ValueError("expected a word at the end")
        if self._tokens[-1] in ("and", "or", ")"):
            raise ValueError(f"expected a word before `{self._tokens[-1]}`")
        word = self._tokens.pop().lower()
        return lambda text: word in text
