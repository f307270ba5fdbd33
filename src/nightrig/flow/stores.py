"""Decides which store holds a project's history, and to which store a run may be published."""

from pathlib import Path

from nightrig import paths
from nightrig.config.project import Project
from nightrig.store import Store, open_store
from nightrig.values.base import digest, write_atomically
from nightrig.values.host import Host


def history_store(project: Project, url: str | None) -> Store:
    """Returns the store of `--store` or nightrig.yaml, or else the project's history in this host's cache."""
    host = project.host()
    local = paths.cache_folder() / "history" / digest(str(project.root.resolve()))[:16]
    return open_store(url or host.store or str(local), host.s3)


def chosen_store(host: Host, option: str) -> str:
    """Returns the absolute URL of the store that `--store` or nightrig.yaml names. It is empty for none."""
    url = option or host.store
    return open_store(url, host.s3).url if url else ""


def remember_store(url: str) -> None:
    """Records that this host's user chose the store, so that `report` may publish to it later."""
    if url:
        write_atomically(_marker(url), url.encode(errors="surrogateescape"))


def is_known_store(host: Host, url: str) -> bool:
    """Returns whether this host's user chose the store: in nightrig.yaml, or for an earlier run.

    A run from someone else can name any bucket or folder, so its word alone is not enough to write there.
    """
    return url == chosen_store(host, "") or _marker(url).exists()


def _marker(url: str) -> Path:
    return paths.cache_folder() / "stores" / digest(ascii(url))
