"""Finds results among the inputs of `report` that it cannot read, so that none is left out in silence."""

import contextlib
import re
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator, Sequence

from nightrig.flow.stored_run import StoredRun
from nightrig.store import Store
from nightrig.store.folder import ZipStore

_EVENTS = re.compile(r"(^|/)jobs/[^/]+/events\.jsonl$")
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_SEARCHED_TAR_BYTES = 1 << 30
_SEARCHED_XML_BYTES = 4096


def unread_results(store: Store, runs: Sequence[StoredRun]) -> Iterator[str]:
    """Yields a message for each file of a folder or a zip that holds results, and is in none of the runs."""
    folders = tuple(f"{run.url}/" for run in runs)
    for key in store.keys(""):
        url = f"{store.url}/{key}"
        if url.startswith(folders):
            continue
        if _EVENTS.search(key):
            yield f"{url} belongs to a run that has lost its plan.json: copy the whole run again"
        elif _is_packed_result(store, key):
            yield f"{url} holds results, but `report` does not read it there: unpack it first"


def _is_packed_result(store: Store, key: str) -> bool:
    """Returns True for a run in a tar file, and for a JUnit file or a zipped run inside a zip."""
    name, in_zip = key.lower(), isinstance(store, ZipStore)
    if not name.endswith((*_TAR_SUFFIXES, ".zip", ".xml") if in_zip else _TAR_SUFFIXES):
        return False
    with (
        tempfile.TemporaryFile() as file,
        contextlib.suppress(tarfile.TarError, zipfile.BadZipFile, EOFError),
    ):
        store.read_into(key, file)
        file.seek(0)
        if name.endswith(".xml"):
            return b"<testsuite" in file.read(_SEARCHED_XML_BYTES)
        if name.endswith(".zip"):
            return any(map(_EVENTS.search, zipfile.ZipFile(file).namelist()))
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                if _EVENTS.search(member.name):
                    return True
                if member.offset_data + member.size > _SEARCHED_TAR_BYTES:
                    break
    return False
