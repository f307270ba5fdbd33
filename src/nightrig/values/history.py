"""What the store remembers of one job in one run: `history/<job id>/<run id>.json`."""

from nightrig.values.base import FORMAT, Value
from nightrig.values.events import Table
from nightrig.values.lock import Lock
from nightrig.values.result import Outcome, Verdict


class Record(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    run: str
    job: str
    verdict: Verdict
    complete: bool
    """The whole suite had its chance to run, so a test that is absent was really not there."""
    torch: str = ""
    driver: str = ""
    executed: int = 0
    expected: int = 0
    """What a later night's `executed` is held against. A sharp drop does not lower it."""
    lock: Lock | None = None
    since: dict[str, str] = {}
    """For each test that was already failing, the first run of its series."""
    tables: tuple[Table, ...] = ()
    tests: dict[Outcome, dict[str, float]] = {}
    """By outcome, each test's seconds. Tests that were not run are left out."""

    def outcome(self, test: str) -> Outcome | None:
        return next((outcome for outcome, tests in self.tests.items() if test in tests), None)
