"""Finds the jobs whose last night is too old, for `history --stale`."""

from datetime import UTC, datetime

from nightrig.flow.named_runs import RUN_ID
from nightrig.flow.site import read_overview
from nightrig.store import Store


def last_night_starts(store: Store) -> dict[str, datetime]:
    """Returns when the last night of each job began. These are the jobs that the store's site shows.

    A gate or a partial run does not count. Without a site or a run, the newest history record is used.
    """
    current = read_overview(store).current
    if current:
        return {job: datetime.fromisoformat(night.run.started) for job, night in current.items()}
    records = (key.removesuffix(".json").split("/")[1:] for key in store.keys("history/"))
    runs = {each[0]: each[1] for each in records if len(each) == 2 and RUN_ID.fullmatch(each[1])}
    newest = max(runs.values(), default="")
    return {
        job: datetime.strptime(run[:15], "%Y%m%d-%H%M%S").replace(tzinfo=UTC)
        for job, run in runs.items()
        if run == newest
    }
