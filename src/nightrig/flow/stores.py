"""Which store holds a project's history, and where a recorded run is."""

from pathlib import PurePosixPath

from nightrig import paths
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.store import Store, open_store
from nightrig.values.base import digest
from nightrig.values.host import Host

_MARKS = ("run.json", "plan.json")


def history_store(project: Project, url: str | None) -> Store:
    """The store of `--store` or nightrig.yaml. Without one, the project's history lives in the cache."""
    host = project.host()
    own = paths.cache_folder() / "history" / digest(str(project.root.resolve()))[:16]
    return open_store(url or host.store or str(own), host.s3)


def find_runs(location: str, host: Host) -> list[Store]:
    """The run at `location`, or else all the runs below it, as in a folder of downloaded artifacts."""
    if PurePosixPath(location).name in _MARKS:
        location = location.rpartition("/")[0] or "."
    store = open_store(location, host.s3)
    if any(map(store.exists, _MARKS)):
        return [store]
    marks = (PurePosixPath(key) for key in store.keys(""))
    folders = {mark.parent for mark in marks if mark.name in _MARKS}
    return [store.at(str(folder)) for folder in sorted(folders) if not folders.intersection(folder.parents)]


def open_run(location: str, host: Host) -> Store:
    """A run folder, a zip of one, or a store URL."""
    runs = find_runs(location, host)
    if not runs:
        raise ConfigError(
            f"{location} holds no run: give a run's folder, a zip of it, or its URL in the store"
        )
    if len(runs) > 1:
        newest = "".join(f"\n  {run.url}" for run in runs[-5:])
        raise ConfigError(f"{location} holds {len(runs)} runs: name one, such as{newest}")
    return runs[0]
