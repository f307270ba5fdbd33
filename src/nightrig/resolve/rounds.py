"""Resolves the jobs of a run together.

Which siblings a job needs is known only once it is solved, and that decides which torch all jobs can
have. So torch is chosen and the jobs are solved in rounds, until no job needs more.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from nightrig.cache import Cache
from nightrig.errors import ConfigError, NightrigError
from nightrig.resolve import nightly
from nightrig.resolve.draft import Draft
from nightrig.resolve.memo import Memo, side_by_side
from nightrig.resolve.pinned import PinnedTorch
from nightrig.resolve.target import Target
from nightrig.resolve.tools import Tools, find_tools
from nightrig.resolve.torch_index import TorchIndex
from nightrig.resolve.torch_wheels import TorchWheels
from nightrig.values.base import Say
from nightrig.values.job import Job
from nightrig.values.lock import Lock

T = TypeVar("T")

MAX_ROUNDS = 8


def resolve(
    jobs: Sequence[Job], cache: Cache, say: Say, refresh: bool = False
) -> dict[str, Lock | NightrigError]:
    """A job that cannot be resolved gets its error, and stops no other. `refresh` ignores earlier answers."""
    lookups = Memo(cache, say, refresh)
    # The tools depend on no requirement, so they are looked up meanwhile.
    tools = threading.Thread(target=side_by_side, args=(lambda job: _tools(lookups, job), jobs), daemon=True)
    tools.start()
    outcomes: dict[str, Lock | NightrigError] = {}
    drafts: dict[str, Draft] = {}
    for job in jobs:
        try:
            drafts[job.id] = Draft(lookups, job)
        except NightrigError as error:
            outcomes[job.id] = error

    def for_each(step: Callable[[Draft], T]) -> dict[str, T]:
        results = dict(zip(drafts, side_by_side(step, list(drafts.values())), strict=True))
        for job, result in results.items():
            if isinstance(result, NightrigError):
                outcomes[job] = result
                del drafts[job]
        return {job: result for job, result in results.items() if not isinstance(result, NightrigError)}

    for _ in range(MAX_ROUNDS):
        nightlies = nightly.choose(
            {j: _nights(lookups, d) for j, d in drafts.items() if _torch(d) == "nightly"}
        )
        solved = for_each(functools.partial(_solve, lookups, nightlies))
        # A job that has just failed may have held the others back to an older nightly.
        fewer = 0 < len(nightlies.keys() & solved.keys()) < len(nightlies)
        if all(solved.values()) and not fewer:
            break
    for unsettled in [name for name, settled in solved.items() if not settled]:
        del drafts[unsettled]
        outcomes[unsettled] = ConfigError("each torch brings a source that asks for another: pin torch")
    outcomes |= for_each(lambda draft: _finish(lookups, draft))
    tools.join()
    return {job.id: outcomes[job.id] for job in jobs}


def _torch(draft: Draft) -> str:
    return draft.job.settings["torch"]


def _nights(lookups: Memo, draft: Draft) -> nightly.Nights:
    return nightly.Nights(TorchIndex(lookups, draft.target, draft.job.indexes.nightly), draft.siblings)


def _solve(lookups: Memo, nightlies: dict[str, TorchWheels | NightrigError], draft: Draft) -> bool:
    job = draft.job
    family = TorchWheels() if _torch(draft) == "none" else nightlies.get(job.id)
    if family is None:
        pinned = PinnedTorch(lookups, draft.target, job.device, job.indexes, _torch(draft))
        family = pinned.find(draft.siblings, draft.notes)
    if isinstance(family, NightrigError):
        raise family
    return draft.solve(family)


def _tools(lookups: Memo, job: Job) -> Tools:
    return find_tools(lookups, Target.of(job.settings), job.indexes.default)


def _finish(lookups: Memo, draft: Draft) -> Lock:
    tools = _tools(lookups, draft.job)
    draft.notes += tools.notes
    return draft.finish(tools.links)
