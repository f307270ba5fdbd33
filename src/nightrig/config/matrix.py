"""Loads matrix.yaml, and expands each device's axes into combinations by GitHub Actions' rules."""

import difflib
import itertools
import math
import re

import msgspec

from nightrig.config.project import Project
from nightrig.config.yamlfile import Document
from nightrig.devices.driver import check_constraint
from nightrig.errors import ConfigError
from nightrig.values.base import digest
from nightrig.values.job import Axes, Grid, Indexes, Matrix

COMMON_AXES = ("torch", "suite", "python", "arch", "driver", "backend", "devices")
_LISTS = ("exclude", "include")
_RESERVED = ("device", "profile", "variant")
_FORMS = {
    "torch": (
        r"none|nightly(-20\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01]))?|\d+\.\d+(\.\d+)?((a|b|rc|\.dev|\.post)\d+)*(\+[\w.]+)?",
        "nightly, nightly-YYYYMMDD, a version such as 2.12.0, or none",
    ),
    "python": (r"3\.(9|[1-9]\d)", "3.9 or newer, such as 3.11"),
    "arch": (r"x86_64|aarch64", "x86_64 or aarch64"),
    "devices": (r"[1-9][0-9]{0,3}", "a number of chips, such as 2"),
}


def load_matrix(project: Project) -> tuple[dict[str, Grid], Indexes]:
    if not project.matrix_file.exists():
        raise ConfigError(f"no matrix.yaml in {project.root}: `nightrig init` writes one, or pass --matrix")
    document = Document.open(project.matrix_file, Matrix)
    matrix = msgspec.convert(document.data, Matrix)
    grids = {name: _Reader(project, document, name).grid(keys) for name, keys in matrix.matrix.items()}
    return grids, matrix.indexes


def value_problem(project: Project, axis: str, value: str) -> str:
    """Returns what is wrong with one value of an axis, or nothing if it is valid."""
    if axis in _FORMS and not re.fullmatch(_FORMS[axis][0], value):
        return f"{axis} {value!r} is not known: write {_FORMS[axis][1]}; several go in [brackets]"
    if axis == "suite" and value not in project.names("pipelines"):
        return project.unknown("pipelines", value)
    if axis == "driver":
        try:
            check_constraint(value)
        except ConfigError as error:
            return str(error)
    return ""


class _Reader:
    def __init__(self, project: Project, document: Document, device: str) -> None:
        self._project = project
        self._document = document
        self._device = device
        if device not in project.names("images"):
            raise self._error(project.unknown("images", device))
        self._known = [*COMMON_AXES, *_LISTS, *project.device(device).axes]

    def grid(self, keys: dict[str, tuple[str | Axes, ...]]) -> Grid:
        axes = {name: self._values(name, values) for name, values in keys.items() if name not in _LISTS}
        exclude, include = (self._entries(name, keys.get(name, ())) for name in _LISTS)
        for index, entry in enumerate(exclude):
            for axis in entry.keys() - axes.keys():
                raise self._error(
                    f"`exclude` names {axis!r}, which is not an axis here", "exclude", index, axis
                )
        return Grid(axes, exclude, include, self._document.where("matrix", self._device))

    def _error(self, message: str, *path: str | int) -> ConfigError:
        return self._document.error(message, "matrix", self._device, *path)

    def _values(self, axis: str, values: tuple[str | Axes, ...]) -> tuple[str, ...]:
        self._check_axis(axis, axis)
        if not values:
            raise self._error(f"the axis {axis!r} has no value: give it one, or remove it", axis)
        texts = []
        for index, value in enumerate(values):
            if not isinstance(value, str):
                raise self._error(f"{axis!r} takes plain values; combinations go in `include`", axis, index)
            texts.append(self._checked(axis, value, axis, index))
        return tuple(texts)

    def _entries(self, name: str, entries: tuple[str | Axes, ...]) -> tuple[Axes, ...]:
        checked = []
        for index, entry in enumerate(entries):
            if isinstance(entry, str) or not entry:
                raise self._error(
                    f"each entry of `{name}` is like {{torch: nightly, suite: timm}}", name, index
                )
            for axis in entry:
                self._check_axis(axis, name, index, axis)
            checked.append({axis: self._checked(axis, entry[axis], name, index, axis) for axis in entry})
        return tuple(checked)

    def _checked(self, axis: str, value: str, *path: str | int) -> str:
        if problem := value_problem(self._project, axis, value.strip()):
            raise self._error(problem, *path)
        return value.strip()

    def _check_axis(self, axis: str, *path: str | int) -> None:
        """Refuses a name that looks like a typo. Any other name can be an axis for a suite's templates."""
        if axis in self._known:
            return
        if axis not in _RESERVED and (
            close := difflib.get_close_matches(axis.lower(), self._known, n=1, cutoff=0.75)
        ):
            raise self._error(f"unknown axis {axis!r}; did you mean {close[0]!r}?", *path)
        if axis in (*_RESERVED, "indexes") or not re.fullmatch(r"[A-Za-z][\w-]*", axis, re.ASCII):
            raise self._error(f"{axis!r} cannot be an axis: check its indentation, or rename it", *path)


MAX_CELLS = 100_000
MAX_ID = 100
_OPERATORS = {">=": "ge", "<=": "le", "!=": "ne", "==": "", ">": "gt", "<": "lt", ",": "_", " ": ""}


def combinations(grid: Grid) -> list[Axes]:
    """Returns the product of the axes, without `exclude`.

    Each `include` entry extends the combinations that it fits, or else is a new one.
    """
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
    """Returns the grid with one axis's values replaced, as `--suite` and `--torch` do."""
    if not values:
        return grid
    if grid.include and axis not in grid.axes:
        include = [entry | {axis: value} for entry in grid.include for value in values]
        return Grid(grid.axes and grid.axes | {axis: values}, grid.exclude, tuple(include), grid.where)
    include = [entry for entry in grid.include if entry.get(axis, values[0]) in values]
    return Grid(grid.axes | {axis: values}, grid.exclude, tuple(include), grid.where)


def software_key(settings: Axes) -> str:
    """Returns a key that is equal for jobs that get the same torch and backend, whatever they then run."""
    return digest(
        {axis: value for axis, value in settings.items() if axis not in ("suite", "driver", "devices")}
    )


def driver_word(constraint: str) -> str:
    """Returns a constraint as a word for names and labels: `>=25.2` becomes `ge25.2`."""
    for sign, word in _OPERATORS.items():
        constraint = constraint.replace(sign, word)
    return constraint


def job_id(axes: Axes) -> str:
    """Returns a job's id. It depends only on the job's own axes, so history survives matrix changes."""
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
