"""What a bisection found, as `--json` prints it and in words."""

from collections.abc import Iterator

from nightrig.report.text import label
from nightrig.repro.probes import Probe
from nightrig.values.base import FORMAT, Value


class Culprit(Value, frozen=True):
    name: str
    """`torch`, a package, `suite source`, `backend source` or another part of the lock."""
    last_good: str
    first_bad: str
    link: str = ""
    untested: tuple[str, ...] = ()
    """What lies between the two and could not be judged. The cause may be any of these."""
    notes: tuple[str, ...] = ()

    @property
    def summary(self) -> str:
        others = f", or {len(self.untested)} between them that could not be tested" if self.untested else ""
        ends = f"last good {self.last_good or '(none)'}, first bad {self.first_bad or '(none)'}"
        return f"{self.name}: {ends}{others} {self.link}".strip()


class Bisection(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    run: str
    job: str
    test: str
    culprit: Culprit
    after: tuple[str, ...]
    """The tests that ran first in each probe, since the failure depends on order."""
    repeats: int
    probes: tuple[Probe, ...]


def lines(found: Bisection) -> Iterator[str]:
    culprit = found.culprit
    yield f"Culprit: {label(culprit.name)}"
    yield f"  last good  {label(culprit.last_good or '(none)')}"
    yield f"  first bad  {label(culprit.first_bad or '(none)')}"
    if culprit.link:
        yield f"  commits    {culprit.link}"
    if culprit.untested:
        yield "These lie between the two and could not be judged, so the cause may be any of them too:"
        yield from (f"  {label(each, 600)}" for each in culprit.untested)
    yield from culprit.notes
