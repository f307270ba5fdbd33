"""The programs that take a crashed or hung job's stacks. A job can do without them."""

import contextlib
from collections.abc import Callable

from nightrig.cache.network import OutOfReach
from nightrig.cache.uv import Link, Unsolvable
from nightrig.resolve.memo import HOUR, Answer, Memo, local_files
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.target import Target
from nightrig.values.base import Value

TOOLS = ("pystack", "py-spy", "zstandard")
LIFE = 30 * 24 * HOUR
"""They are not under test, and each change rebuilds images."""


class Tools(Value, frozen=True):
    links: tuple[Link, ...]
    missing: tuple[str, ...]

    @property
    def notes(self) -> list[str]:
        text = f"No wheel of {', '.join(self.missing)} is in reach, so a crash will leave less evidence."
        return [text] if self.missing else []


def find_tools(lookups: Memo, target: Target, default_index: str) -> Tools:
    solver = Solver(lookups, target, default_index)

    def one_by_one(solve: Callable[[SolveRequest], tuple[Link, ...]]) -> tuple[Link, ...]:
        links: tuple[Link, ...] = ()
        names: list[str] = []
        for name in TOOLS:
            with contextlib.suppress(Unsolvable, OutOfReach):
                links = solve(_problem(*names, name))
                names.append(name)
        return links

    def ask(has_old_answer: bool) -> Answer[Tools]:
        try:
            links = solver.afresh(_problem(*TOOLS), fail_fast=True)
        except Unsolvable:
            links = one_by_one(lambda problem: solver.afresh(problem, fail_fast=True))
        except OutOfReach:
            if has_old_answer:
                raise
            links = one_by_one(solver.offline)
        missing = tuple(name for name in TOOLS if all(link.name != name for link in links))
        return Answer(Tools(links, missing), HOUR if missing else LIFE, local_files(links))

    return lookups.remembered(["tools", target, lookups.surroundings(default_index)], Tools, ask)


def _problem(*names: str) -> SolveRequest:
    return SolveRequest(names, ("--only-binary=:all:",))
