"""Finds a minimal subset of items, such as operators or earlier tests, that has some effect."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from nightrig.repro.probes import Answer, find_boundary

T = TypeVar("T")


def minimal_subset(items: Sequence[T], suffices: Callable[[list[T]], bool], limit: int = 0) -> list[T]:
    """Returns some of `items`, in their order, that suffice and of which none can be left out.

    The caller has seen that all items suffice, and that none at all do not. Earlier items are preferred.
    The result was always seen to suffice, even if adding an item can undo the effect. If more than `limit`
    items are needed, the search stops early, and its result is longer than `limit` but not minimal.
    """
    known = {frozenset(range(len(items))): True, frozenset[int](): False}

    def ask(places: Iterable[int]) -> bool:
        key = frozenset(places)
        if key not in known:
            known[key] = suffices([items[place] for place in sorted(key)])
        return known[key]

    def with_first(count: int) -> Answer:
        return "bad" if ask([*range(count), *needed]) else "good"

    # The first `count` items suffice together with `needed`. The shortest such start ends in a needed item.
    needed: set[int] = set()
    count = len(items)
    while count and not ask(needed):
        if limit and len(needed) >= limit:
            return [items[place] for place in [*range(count), *sorted(needed)]]
        count = find_boundary(count + 1, with_first).bad - 1
        needed.add(count)
    while (spare := next((place for place in needed if ask(needed - {place})), None)) is not None:
        needed.remove(spare)
    return [items[place] for place in sorted(needed)]
