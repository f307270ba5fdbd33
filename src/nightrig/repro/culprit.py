"""Defines the answer of a bisection, as `bisect.json` stores it and as the user reads it."""

from collections.abc import Iterator

from nightrig.report.text import counted, label
from nightrig.repro.probes import Probe
from nightrig.values.base import FORMAT, Value


class Culprit(Value, frozen=True):
    """The change that made the test fail."""

    name: str
    """`torch`, a package, `suite source`, `backend source` or another part of the lock."""
    last_good: str
    first_bad: str
    link: str = ""
    untested: tuple[str, ...] = ()
    """What lies between the two and could not be judged. The cause may be any of these."""
    notes: tuple[str, ...] = ()
    subject: str = ""
    """The first line of the first bad commit's message."""

    def summary(self) -> str:
        """Returns the culprit in one line, for the reports."""
        others = f", or {len(self.untested)} between them that could not be tested" if self.untested else ""
        ends = f"last good {self.last_good or '(none)'}, first bad {self.first_bad or '(none)'}"
        subject = f' "{label(self.subject)}"' if self.subject else ""
        return f"{self.name}: {ends}{subject}{others} {self.link}".strip()

    def lines(self) -> Iterator[str]:
        """Yields the text that ends the command's output."""
        yield f"Culprit: {label(self.name)}"
        yield f"  last good  {label(self.last_good or '(none)')}"
        yield f"  first bad  {label(self.first_bad or '(none)')}"
        if self.subject:
            yield f"  subject    {label(self.subject)}"
        if self.link:
            yield f"  commits    {self.link}"
        if self.untested:
            yield "These lie between the two and could not be judged, so the cause may be any of them too:"
            yield from (f"  {label(each, 600)}" for each in self.untested)
        yield from self.notes


class Bisection(Value, frozen=True, kw_only=True):
    """The content of `bisect.json`."""

    format: int = FORMAT
    run: str
    job: str
    test: str
    culprit: Culprit
    after: tuple[str, ...]
    """The tests that ran first in each probe, because the failure depends on order."""
    repeats: int
    probes: tuple[Probe, ...]

    def caveats(self) -> tuple[str, ...]:
        """Returns what a reader of the reports must know to rely on the culprit."""
        notes = list(self.culprit.notes)
        if self.culprit.untested:
            notes.append(
                f"These could not be judged, and may be the cause: {'; '.join(self.culprit.untested)}"
            )
        if self.after:
            notes.append(
                f"The test passes alone, so each probe ran {counted(len(self.after), 'test')} before it."
            )
        if self.repeats > 1:
            notes.append(f"The failure is flaky, so a probe was good only if it passed {self.repeats} times.")
        return tuple(notes)
