"""Checks that a job's attempts, taken together, cover all of its tests.

A shard can be split again, so shards form a tree. A shard is covered if it has a finished attempt of its
own, or if all parts of one of its splits are covered. The shards of one host also take tests from each
other, and this module says which ones.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from nightrig.judge.attempts import AttemptLog, attempt_logs, progress_of
from nightrig.judge.outcomes import is_placeholder
from nightrig.values.attempt import Selection, Shard
from nightrig.values.events import Collected, Event, Problem, Taken

ShardPath = tuple[Shard, ...]


def overlap(one: ShardPath, other: ShardPath) -> bool:
    """Says whether the two shards may have a test in common."""
    for mine, theirs in zip(one, other, strict=False):
        if mine != theirs:
            return mine.count != theirs.count
    return True


def outstanding(attempts: Sequence[AttemptLog]) -> list[AttemptLog]:
    """Returns the unfinished attempts whose work no later attempt completed."""
    covered = _covered(attempt.path for attempt in attempts if attempt.finished)
    found = []
    for index, attempt in enumerate(attempts):
        if not attempt.finished:
            resumed = any(each.finished and overlap(each.path, attempt.path) for each in attempts[index:])
            if attempt.lacks_begin or not resumed or not _within(attempt.path, covered):
                found.append(attempt)
    return found


def gaps(attempts: Sequence[AttemptLog], unfinished: Sequence[AttemptLog], root: ShardPath) -> list[str]:
    """Returns an error for each attempt that did not finish, and each shard under `root` that never began."""
    if not attempts:
        return ["the job never reported: it did not start, or its results were lost"]
    errors = []
    for attempt in unfinished:
        prefix = f"{_label(attempt.path)}: " if len(attempt.path) > len(root) else ""
        errors += [prefix + error for error in attempt.errors]
    return errors + [f"{_label(path)} never reported" for path in _missing(attempts, root)]


def collection_errors(attempts: Sequence[AttemptLog], whole: bool) -> list[str]:
    """Returns what is wrong with the lists of tests that the finished attempts collected."""
    finished = [attempt for attempt in attempts if attempt.finished]
    without_list = [attempt for attempt in finished if not attempt.all(Collected)]
    # An attempt whose runner would not start has a `Problem`, which already fails the job.
    if not all(attempt.all(Problem) or attempt.stopped_from_outside for attempt in without_list):
        return ["the job ended without saying which tests it had collected"]
    lists = [event for attempt in finished for event in attempt.all(Collected)]
    if len({(event.digest, event.total) for event in lists}) > 1:
        totals = ", ".join(str(total) for total in sorted({event.total for event in lists}))
        return [
            f"the shards did not collect the same tests (totals: {totals}), so some tests may not have run. "
            "Test ids and parameters must not depend on the process or the machine. "
            "If parameters come from a set, sort them"
        ]
    if not whole or without_list or not lists:
        return []
    taken = len(lists[0].tests) if len(lists) == 1 else len({test for each in lists for test in each.tests})
    if taken < lists[0].total:
        return [f"{lists[0].total - taken} of the {lists[0].total} selected tests were in no shard"]
    return []


def taken_by(events: Sequence[Event], path: ShardPath) -> tuple[str, ...]:
    """Returns the tests that this shard took from others. It stays responsible for them after a restart."""
    own = (attempt for attempt in attempt_logs(events) if attempt.path == path)
    return tuple(event.id for attempt in own for event in attempt.all(Taken))


def done_by_others(events: Sequence[Event], path: ShardPath) -> tuple[str, ...]:
    """Returns the tests to which the other shards of the same split have given a result.

    A file that could not be collected is not among them, because it never moves to another shard.
    """
    shards = progress_of(events)
    count = path[-1].count
    siblings = [(*path[:-1], Shard(index, count)) for index in range(1, count + 1)]
    others = (shards[other] for other in siblings if other in shards and other != path)
    return tuple(test for other in others for test in other.done if not is_placeholder(test))


def as_recorded(selection: Selection, events: Sequence[Event]) -> Selection:
    """Returns the selection with which a shard runs the same tests, in the same order, as in these events."""
    own = progress_of(events).get(selection.shards)
    return replace(selection, taken=own.done if own else (), done=done_by_others(events, selection.shards))


def _label(path: ShardPath) -> str:
    return "shard " + " part ".join(f"{shard.index}/{shard.count}" for shard in path)


def _missing(attempts: Sequence[AttemptLog], root: ShardPath) -> list[ShardPath]:
    covered = _covered(attempt.path for attempt in attempts if attempt.finished)
    begun = {attempt.path[:depth] for attempt in attempts for depth in range(len(attempt.path) + 1)}
    splits = dict.fromkeys(
        (attempt.path[:depth], attempt.path[depth].count)
        for attempt in attempts
        for depth in range(len(root), len(attempt.path))
    )
    parts = [(*parent, Shard(index, count)) for parent, count in splits for index in range(1, count + 1)]
    return [path for path in (root, *parts) if path not in begun and not _within(path, covered)]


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
