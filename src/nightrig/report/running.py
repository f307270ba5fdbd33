"""How far one job has got."""

import time
from dataclasses import dataclass, field

from nightrig.report.text import elapsed


@dataclass
class Running:
    id: str
    started: float = field(default_factory=time.monotonic)
    doing: str = ""
    control: bool = False
    tests: set[str] = field(default_factory=set)
    done: set[str] = field(default_factory=set)
    failing: set[str] = field(default_factory=set)
    announced: int = 0

    @property
    def score(self) -> str:
        done = f"{len(self.done):,}/{max(len(self.tests), len(self.done)):,}" if self.tests else ""
        return done + (f", {len(self.failing):,} failing" if done and self.failing else "")

    @property
    def age(self) -> str:
        return elapsed(time.monotonic() - self.started)
