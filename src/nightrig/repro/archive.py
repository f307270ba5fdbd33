"""The places that may hold a recorded run's blobs, kept wheels and history."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from nightrig import paths
from nightrig.cache import Cache
from nightrig.config.project import Project
from nightrig.errors import NightrigError
from nightrig.flow.stores import history_store
from nightrig.store import Store, open_store
from nightrig.store.records import read_history
from nightrig.values.base import Say
from nightrig.values.history import Record
from nightrig.values.plan import Plan

T = TypeVar("T")


class Archive:
    """A store that fails is named and left out: an artifact must work without the keys to the bucket."""

    def __init__(self, project: Project, run: Store, plan: Plan, store: str, say: Say) -> None:
        self._project = project
        self._say = say
        self._runs = [run]
        own = f"/{plan.id}/parts/{plan.part}" if plan.part else f"/{plan.id}"
        around = run.url.removesuffix(own) if run.url.endswith(own) else ""
        urls = [url for url in (store, around, plan.store) if url]
        self._stores: dict[str, Store | None] = dict.fromkeys([*urls, ""])
        """By URL. The empty one is the project's own."""
        self.cache = Cache(paths.cache_folder(), project.host(), self._fetch_blob)

    def history(self, job: str, before: str | None, limit: int) -> list[Record]:
        """From the first store that has any. The blobs of those runs can then be had too."""
        for store, records in self._ask(lambda store: read_history(store, job, before, limit)):
            self._runs += [store.at(record.run) for record in records]
            return records
        return []

    def include(self, run: Store) -> None:
        self._runs.append(run)

    def _fetch_blob(self, sha256: str, destination: Path) -> bool:
        def fetch(store: Store) -> bool:
            return store.download(f"blobs/{sha256}", destination)

        own, *others = self._runs
        return fetch(own) or any(self._ask(fetch)) or any(map(fetch, reversed(others)))

    def _ask(self, question: Callable[[Store], T]) -> Iterator[tuple[Store, T]]:
        """The answers that are not empty."""
        host = self._project.host()
        for url, store in list(self._stores.items()):
            try:
                store = store or (open_store(url, host.s3) if url else history_store(self._project, ""))
                self._stores[url], answer = store, question(store)
            except NightrigError as error:
                self._stores.pop(url, None)
                self._say(f"going on without a store: {error}")
                continue
            if answer:
                yield store, answer
