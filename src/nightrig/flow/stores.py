"""Which store holds a project's history, and where a recorded run is."""

from nightrig import paths
from nightrig.config.project import Project
from nightrig.flow.stored_run import StoredRun
from nightrig.store import Store, open_store
from nightrig.values.base import digest
from nightrig.values.host import Host


def history_store(project: Project, url: str | None) -> Store:
    """The store of `--store` or nightrig.yaml. Without one, the project's history lives in the cache."""
    host = project.host()
    own = paths.cache_folder() / "history" / digest(str(project.root.resolve()))[:16]
    return open_store(url or host.store or str(own), host.s3)


def find_runs(location: str, host: Host) -> list[Store]:
    return [run.store for run in StoredRun.find(location, host)]


def open_run(location: str, host: Host) -> Store:
    return StoredRun.open(location, host).store
