"""Keeps the report's table of the operators and tests for which the backend used the CPU."""

import uuid
from collections.abc import Iterable

from nightrig.parity import settings

_FILE_STEM = f"parity-fallbacks-{uuid.uuid4().hex[:8]}"
_noted: dict[str, set[str]] = {}


def note_fallbacks(name: str, fallbacks: Iterable[str]) -> None:
    """Adds what the backend reported while `name` was checked to this process's table."""
    if new := set(fallbacks) - _noted.get(name, set()):
        _noted.setdefault(name, set()).update(new)
        rows = [(operator, "; ".join(sorted(said))) for operator, said in _noted.items()]
        settings.write_table(_FILE_STEM, "CPU fallbacks", ["operator", "what the backend said"], rows)


def noted() -> list[str]:
    """Returns the names that have had a fallback in this process."""
    return list(_noted)
