"""Whether a job's attempts, taken together, answer for all of its tests.

Shard paths form a tree. A node is covered by a finished attempt of its own, or by all parts of one split.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from nightrig.judge.attempts import AttemptLog
from nightrig.values.attempt import Shard
from nightrig.values.events import Collected

ShardPath = tuple[Shard, ...]


def label(path: ShardPath) -> str:
    return "shard " + " part ".join(f"{shard.index}/{shard.count}" for shard in path)


def overlap(one: ShardPath, other: ShardPath) -> bool:
    """False only where the two are known to have no test in common."""
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            return mine.count != theirs.count
    return True


def outstanding(attempts: Sequence[AttemptLog]) -> list[AttemptLog]:
    """The unfinished attempts whose work no later one completed."""
    finished = [(place, attempt.path) for place, attempt in enumerate(attempts) if attempt.finished]
    covered = _covered(path for _, path in finished)
    return [
        attempt
        for place, attempt in enumerate(attempts)
        if not attempt.finished
        and not (
            not attempt.headless
            and _within(attempt.path, covered)
            and any(later > place and overlap(path, attempt.path) for later, path in finished)
        )
    ]


def missing(attempts: Sequence[AttemptLog], root: ShardPath) -> list[ShardPath]:
    """The shards under `root` for which no attempt was even begun."""
    covered = _covered(attempt.path for attempt in attempts if attempt.finished)
    begun = {attempt.path[:depth] for attempt in attempts for depth in range(len(attempt.path) + 1)}
    splits = dict.fromkeys(
        (attempt.path[:depth], attempt.path[depth].count)
        for attempt in attempts
        for depth in range(len(root), len(attempt.path))
    )
    parts = [(*parent, Shard(index, count)) for parent, count in splits for index in range(1, count + 1)]
    return [path for path in (root, *parts) if path not in begun and not _within(path, covered)]


def disagreement(attempts: Sequence[AttemptLog], whole: bool) -> str:
    """What is wrong with the sets of tests that finished attempts collected, if anything."""
    lists = [event for attempt in attempts if attempt.finished for event in attempt.all(Collected)]
    if len({(event.digest, event.total) for event in lists}) > 1:
        totals = ", ".join(str(total) for total in sorted({event.total for event in lists}))
        return (
            f"the shards did not collect the same tests (totals: {totals}), so some may have run in none: "
            "test ids and parameters must not depend on the process or the machine. "
            "If parameters come from a set, sort them"
        )
    if not whole or not lists:
        return ""
    taken = len(lists[0].tests) if len(lists) == 1 else len({test for each in lists for test in each.tests})
    if taken < lists[0].total:
        return f"{lists[0].total - taken} of the {lists[0].total} selected tests were in no shard"
    return ""


def _covered(finished: Iterable[ShardPath]) -> set[ShardPath]:
    covered: set[ShardPath] = set()
    parts: dict[tuple[ShardPath, int], set[int]] = defaultdict(set)
    for path in finished:
        covered.add(path)
        while path:
            parent, shard = path[:-1], path[-1]
            parts[parent, shard.count].add(shard.index)
            if len(parts[parent, shard.count]) < shard.count:
                break
            covered.add(path := parent)
    return covered


def _within(path: ShardPath, covered: set[ShardPath]) -> bool:
    return any(path[:depth] in covered for depth in range(len(path) + 1))
