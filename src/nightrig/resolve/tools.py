"""The programs that take a crashed or hung job's stacks. A job can do without them."""

from nightrig.cache.network import OutOfReach
from nightrig.cache.uv import Link, Unsolvable
from nightrig.resolve.lookups import HOUR, Answer, Lookups, local_files
from nightrig.resolve.solver import Problem, Solver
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


def find_tools(lookups: Lookups, target: Target, default_index: str) -> Tools:
    solver = Solver(lookups, target, default_index)

    def solve(*names: str) -> tuple[Link, ...]:
        try:
            return solver.afresh(Problem(names, ("--only-binary=:all:",)), fail_fast=True) if names else ()
        except (Unsolvable, OutOfReach):
            return ()

    def ask(has_old_answer: bool) -> Answer[Tools]:
        links = solve(*TOOLS) or solve(*(name for name in TOOLS if solve(name)))
        missing = tuple(name for name in TOOLS if all(link.name != name for link in links))
        if has_old_answer and not links:
            raise OutOfReach("the tools that were found before will do")
        return Answer(Tools(links, missing), HOUR if missing else LIFE, local_files(links))

    return lookups.remembered(["tools", target, lookups.surroundings(default_index)], Tools, ask)
