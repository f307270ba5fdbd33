"""Compares the stacks of a hung test's ranks, shows equal ones once, and finds the rank that differs."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

from nightrig.agent.crashes import stacks
from nightrig.agent.process import signal_name
from nightrig.agent.rank_log import Rank
from nightrig.agent.text import named_ranks

_WAITING_FILES = re.compile(r"/torch/(distributed|nn/parallel|autograd)/")
_MOST_FRAMES = 25


class _Activity(enum.IntEnum):
    """What a rank does. The higher the value, the more likely it is that the others wait for this rank."""

    WAITING = 0
    """It is in a collective, in the backward pass of DDP, or in a function `synchronize` or `wait`."""
    FINISHED = 1
    """It has exited, or is idle."""
    WORKING = 2
    CRASHED = 3


class _Alike(NamedTuple):
    """Ranks that have the same stacks."""

    ranks: list[Rank]
    activity: _Activity
    threads: list[stacks.Thread]

    @property
    def name(self) -> str:
        return named_ranks([rank.number for rank in self.ranks])


class RankComparison(NamedTuple):
    headline: str
    """One line that names the odd ranks, or says that there are none."""
    text: str
    """Every distinct stack, those of the odd ranks first."""
    pid: int
    """The process of the first rank in `text` that has a stack."""
    threads: list[stacks.Thread]
    """The busy threads of that process."""
    dumps: str
    """All that the ranks wrote."""


def compare(ranks: Sequence[Rank]) -> RankComparison | None:
    """Returns None if no rank is busy, because the ranks then have no part in the hang."""
    groups = _folded(ranks)
    if all(group.activity == _Activity.FINISHED for group in groups):
        return None
    odd = _odd(groups)
    ordered = [*odd, *(group for group in groups if group not in odd)]
    if odd:
        numbers = sorted(rank.number for group in odd for rank in group.ranks)
        headline = f"{named_ranks(numbers)} of {len(ranks)} {'differs' if len(numbers) == 1 else 'differ'}: "
        headline += "; ".join(f"{group.name} {_place(group)}" for group in ordered[:3])
        headline += "; ..." if len(ordered) > 3 else ""
    elif len(groups) == 1:
        headline = f"no rank differs: {groups[0].name} {_place(groups[0])}"
    else:
        headline = f"the {len(ranks)} ranks are at {len(groups)} different places"
    sections = [_section(group, is_odd=group in odd) for group in ordered]
    first = next((group for group in ordered if group.threads), ordered[0])
    dumps = "".join(f"Rank {rank.number}, process {rank.pid}:\n{rank.dump}\n" for rank in ranks)
    return RankComparison(headline, "\n".join(sections), first.ranks[0].pid, first.threads, dumps)


def _folded(ranks: Sequence[Rank]) -> list[_Alike]:
    groups: dict[object, _Alike] = {}
    for rank in ranks:
        activity, threads = _examined(rank)
        key = (activity, rank.signal, *(tuple(thread.frames) for thread in threads))
        groups.setdefault(key, _Alike([], activity, threads)).ranks.append(rank)
    return list(groups.values())


def _examined(rank: Rank) -> tuple[_Activity, list[stacks.Thread]]:
    """Returns what the rank does, and the threads that show it, the most telling one first."""
    if rank.signal:
        return _Activity.CRASHED, stacks.python_threads(rank.dump)[:1]
    newest = [thread for thread in stacks.newest_threads(rank.dump) if thread.frames]
    busy = [thread for thread in newest if not stacks.only_waits(thread)]
    if not busy:
        return _Activity.FINISHED, newest[-1:]  # faulthandler lists the main thread last.
    busy.sort(key=lambda thread: (_waits_for_ranks(thread), thread.frames))
    return _Activity.WAITING if _waits_for_ranks(busy[0]) else _Activity.WORKING, busy


def _waits_for_ranks(thread: stacks.Thread) -> bool:
    innermost = thread.frames[0]
    return innermost.function in ("synchronize", "wait") or bool(_WAITING_FILES.search(innermost.place))


def _odd(groups: list[_Alike]) -> list[_Alike]:
    """Returns the groups that the others most likely wait for, or none if nothing sets any apart.

    A majority is odd only if it crashed. Among the rest, the activity decides, so two ranks are enough.
    """
    half = sum(len(group.ranks) for group in groups) / 2
    rest = [group for group in groups if len(group.ranks) <= half or group.activity == _Activity.CRASHED]
    highest = max((group.activity for group in rest), default=None)
    odd = [group for group in rest if group.activity == highest]
    return odd if len(odd) < len(groups) else []


def _place(group: _Alike) -> str:
    if group.ranks[0].signal:
        return f"ended with {signal_name(group.ranks[0].signal)}"
    if not group.threads:
        return "gave no stack, or had exited"
    if group.activity == _Activity.FINISHED:
        return "idle"
    return f"in {stacks.place(group.threads[0].frames[0])}"


def _section(group: _Alike, *, is_odd: bool) -> str:
    title = f"{group.name.capitalize()}{' (odd)' if is_odd else ''}, {_place(group)}"
    return f"{title}\n{stacks.shown(group.threads, _MOST_FRAMES)}"
