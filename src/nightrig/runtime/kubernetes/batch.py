"""Deletes all the Jobs that one cancel ends, in one request."""

import secrets
import threading
from concurrent.futures import Future
from typing import Any

from nightrig.concurrency import in_background
from nightrig.runtime.kubernetes.api import Api, Object, Refused

_LABEL = "nightrig.batch"


class Batch:
    """It has a label of its own, since other orchestrators may be running parts of the same run."""

    def __init__(self, api: Api, cancel: threading.Event) -> None:
        self._api, self._cancel = api, cancel
        self._id = secrets.token_hex(8)
        self._made: set[str] = set()
        self.cancelled: Future[Any] = in_background(self._made_by_cancel)
        self._deleted = in_background(self._delete_all)

    def create(self, job: Object) -> Object:
        metadata = {**job["metadata"], "labels": {**job["metadata"]["labels"], _LABEL: self._id}}
        made = self._api.create_job({**job, "metadata": metadata}, self._cancel)
        self._made.add(metadata["name"])
        return made

    def delete(self, name: str) -> None:
        """A Job that was still being created at the cancel, or was rejoined, needs a request of its own."""
        if not (self._cancel.is_set() and name in self.cancelled.result() and self._deleted.result()):
            self._api.delete_job(name)

    def _made_by_cancel(self) -> set[str]:
        self._cancel.wait()
        return self._made.copy()

    def _delete_all(self) -> bool:
        try:
            if self.cancelled.result():
                self._api.delete_jobs(f"{_LABEL}={self._id}")
        except Refused:
            return False
        return True
