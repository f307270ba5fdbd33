"""A grid's combinations, by GitHub Actions' rules, and their ids."""

import itertools
import math
import re

from nightrig.errors import ConfigError
from nightrig.values.base import digest
from nightrig.values.job import Axes, Grid

MAX_CELLS = 100_000
MAX_ID = 100
_OPERATORS = {">=": "ge", "<=": "le", "!=": "ne", "==": "", ">": "gt", "<": "lt", ",": "_", " ": ""}


def combinations(grid: Grid) -> list[Axes]:
    """The product, less `exclude`; each `include` entry extends the cells that it fits, or is a new one."""
    if (size := math.prod(map(len, grid.axes.values()))) > MAX_CELLS:
        raise ConfigError(
            f"{grid.where}: {size:,} combinations, and the limit is {MAX_CELLS:,}: drop an axis"
        )
    product = (dict(zip(grid.axes, values, strict=True)) for values in itertools.product(*grid.axes.values()))
    cells = [c for c in product if c and not any(entry.items() <= c.items() for entry in grid.exclude)]
    added = []
    for entry in grid.include:
        original = {axis: value for axis, value in entry.items() if axis in grid.axes}
        fitting = [cell for cell in cells if original.items() <= cell.items()]
        for cell in fitting:
            cell.update(entry)
        if not fitting:
            added.append(dict(entry))
    return cells + added


def with_values(grid: Grid, axis: str, values: tuple[str, ...]) -> Grid:
    """The grid with one axis's values replaced, as by `--suite` and `--torch`."""
    if not values:
        return grid
    if grid.include and axis not in grid.axes:
        include = [entry | {axis: value} for entry in grid.include for value in values]
        return Grid(grid.axes and grid.axes | {axis: values}, grid.exclude, tuple(include), grid.where)
    include = [entry for entry in grid.include if entry.get(axis, values[0]) in values]
    return Grid(grid.axes | {axis: values}, grid.exclude, tuple(include), grid.where)


def driver_word(constraint: str) -> str:
    """`>=25.2` as `ge25.2`, for names and labels."""
    for sign, word in _OPERATORS.items():
        constraint = constraint.replace(sign, word)
    return constraint


def job_id(axes: Axes) -> str:
    """Depends on the job's own axes alone, so that history follows it when the matrix changes."""
    words = {name: value for name, value in axes.items() if value}
    if "driver" in words:
        words["driver"] = driver_word(words["driver"])
    device, torch, suite = (words.pop(name) for name in ("device", "torch", "suite"))
    others = [f"{name}{'' if value[0].isdigit() else '_'}{value}" for name, value in sorted(words.items())]
    exact = "-".join([device, torch, *others, suite])
    safe = re.sub(r"[^A-Za-z0-9._-]+|\.{2,}|\.$", "_", exact)
    if safe == exact and len(safe) <= MAX_ID:
        return safe
    return f"{safe[: MAX_ID - 7]}-{digest(axes)[:6]}"
