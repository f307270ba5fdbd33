"""Decides whether a recorded run is someone else's, and what such a run may have of this host."""

import os
import sys

from msgspec.structs import replace

from nightrig import paths
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.store import open_store
from nightrig.store.folder import FolderStore, ZipStore
from nightrig.values.host import Host

UNTRUSTED_NOTE = (
    "This run may be someone else's, so it gets none of this host's secrets or forwarded variables. "
    "If you trust it, add --trust"
)


def is_foreign(location: str, host: Host) -> bool:
    """Returns True for a run in a zip, or in another user's folder that is not in this host's store."""
    store = open_store(location, host.s3)
    if not isinstance(store, FolderStore):
        return isinstance(store, ZipStore)
    if host.store and store.folder.is_relative_to(host.store):
        return False
    return store.folder.exists() and store.folder.stat().st_uid != os.getuid()


class RestrictedProject(Project):
    """A project whose jobs get no variables of this host, and cannot change what other jobs use."""

    def __init__(self, project: Project) -> None:
        super().__init__(project.root, project.matrix_file)
        host = project.host()
        self._restricted_host = replace(
            host,
            forward=(),
            secrets=(),
            mounts=tuple(mount.removesuffix(":rw") for mount in host.mounts),
            model_cache=str(paths.cache_folder() / "untrusted-models"),
            registry="",
        )

    def host(self) -> Host:
        return self._restricted_host


def confirm_without_container() -> None:
    """Asks the user before someone else's code runs on this host. Without a terminal, it does not ask."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return
    print("Without a container, this code can read and change your files. Run it? [y/N]", file=sys.stderr)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise ConfigError("nothing was run. Start a container engine, or add --trust if you trust this run")
