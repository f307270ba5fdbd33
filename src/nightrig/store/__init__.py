"""Stores for runs and history: S3, a folder, or a zip file, which is read-only."""

import os
from pathlib import Path

from nightrig.errors import ConfigError
from nightrig.store.base import Store
from nightrig.store.folder import FolderStore, ZipStore
from nightrig.values.host import S3

__all__ = ["Store", "open_store"]


def open_store(url: str, s3: S3) -> Store:
    """Returns the store at `s3://bucket/prefix`, in a folder, in a zip, or in a folder inside a zip."""
    scheme, separator, rest = url.partition("://")
    if separator and scheme.lower() == "s3":
        from nightrig.store.s3 import S3Store

        return S3Store.open(rest, s3)
    if separator and scheme != "file":
        raise ConfigError(
            f"{url} is not a store. Write s3://bucket/prefix or a folder. "
            "The address of an S3 server goes in AWS_ENDPOINT_URL"
        )
    path = Path(os.path.abspath(os.path.expanduser(rest if separator else url)))
    for archive in (path, *path.parents):
        if archive.suffix.lower() == ".zip" and archive.is_file():
            return ZipStore.open(archive).at("/".join(path.relative_to(archive).parts))
    return FolderStore(path)
