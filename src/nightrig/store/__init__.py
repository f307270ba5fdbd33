"""The publish stage's storage: S3, a folder, or (to read) a downloaded artifact."""

import os
from pathlib import Path

from nightrig.errors import ConfigError
from nightrig.store.base import Store
from nightrig.store.folder import ArchiveStore, FolderStore
from nightrig.values.host import S3

__all__ = ["Store", "open_store"]


def open_store(url: str, s3: S3) -> Store:
    scheme, separator, rest = url.partition("://")
    if separator and scheme.lower() == "s3":
        from nightrig.store.s3 import S3Store

        return S3Store.open(rest, s3)
    if separator and scheme != "file":
        raise ConfigError(
            f"{url}: a store is s3://bucket/prefix or a folder; an endpoint goes in AWS_ENDPOINT_URL"
        )
    path = Path(os.path.abspath(os.path.expanduser(rest if separator else url)))
    for archive in (path, *path.parents):
        if archive.suffix == ".zip" and archive.is_file():
            return ArchiveStore(archive).at("/".join(path.relative_to(archive).parts))
    return FolderStore(path)
