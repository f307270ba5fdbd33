"""Compares driver versions with constraints. PEP 440 cannot read versions such as 24.1.rc2.2."""

import operator
import re

from nightrig.errors import ConfigError

_Part = tuple[int, str, int]

_COMPARE = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
    "==": operator.eq,
    "!=": operator.ne,
}
_CLAUSE = re.compile(r"\s*([<>=!]=|[<>])?\s*([0-9]+(?:[._-]?[a-z]++[0-9]*+|[._-][0-9]++)*)(?:\.\*)?\s*", re.I)
_ZERO: _Part = (1, "", 0)
_LONGEST = 200


def check_constraint(constraint: str) -> None:
    """Raises ConfigError unless this is a valid constraint, such as `>=25.2,<26`."""
    _clauses(constraint)


def satisfies(version: str, constraint: str) -> bool:
    """Says whether the version meets every clause. A clause compares only as many parts as it gives.

    So 24.1.rc2 meets `==24.1` and `>=24.1`, but also `<24.1.0`.
    """
    clauses, have = _clauses(constraint), _parts(version[:_LONGEST])
    if clauses and not have:
        return False
    return all(_COMPARE[sign]((have + [_ZERO] * len(want))[: len(want)], want) for sign, want in clauses)


def _clauses(constraint: str) -> list[tuple[str, list[_Part]]]:
    if not constraint.strip():
        return []
    clauses = []
    for text in constraint.split(","):
        match = _CLAUSE.fullmatch(text) if len(constraint) <= _LONGEST else None
        if not match:
            raise ConfigError(
                f"{constraint[:_LONGEST]!r} is not a driver constraint: write versions after"
                f' {", ".join(_COMPARE)}, joined by commas, such as ">=25.2,<26"'
            )
        clauses.append((match[1] or "==", _parts(match[2])))
    return clauses


def _parts(version: str) -> list[_Part]:
    """Splits a version into parts that sort correctly: one with letters, such as rc2, before any number."""
    found = re.findall(r"([a-z]+)([0-9]*)|([0-9]+)", version.lower())
    return [(1, "", int(number)) if number else (0, word, int(step or 0)) for word, step, number in found]
