"""Reads `npu-smi info`, whose columns change with the chip and the driver, by the shape of its rows."""

import itertools
import re
from collections.abc import Sequence

from nightrig.devices.chip import Chip

_IN_USE = re.compile(r"(?<![\w-])-80(?:20|05)\b")
_BUS_ID = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]|NA", re.I)
_NUMBERS = re.compile(r"([0-9]+)(?:\s+([0-9]+))?")
# `Warning` is a minor alarm, under which a chip still computes.
_HEALTHY = {"ok", "warning"}

_Place = tuple[str, str]
"""A card's number, and a chip's on that card."""


def troubled(output: str, ids: Sequence[str]) -> dict[str, Chip]:
    """The busy and unhealthy ones among all of a host's chips. An unknown layout names none."""
    rows = [[cell.strip() for cell in line.strip().split("|")[1:-1]] for line in output.splitlines()]
    rows = [row for row in rows if len(row) >= 3]
    if not rows and (code := _IN_USE.search(output)):
        return {
            id: Chip(id, f"in use by another container (npu-smi error {code[0]})", busy=True) for id in ids
        }

    health, numbers = _chip_rows(rows)
    nodes = _nodes(numbers, ids)
    found = {}
    for row in rows:
        match = _NUMBERS.fullmatch(row[0])
        if match and row[1].isdecimal() and (id := nodes.get((match[1], match[2]))):
            found[id] = Chip(id, f"in use by process {row[1]}", busy=True)
    for place, id in nodes.items():
        if health[place].lower() not in _HEALTHY:
            found[id] = Chip(id, f"unhealthy ({health[place]})")
    return found


def _chip_rows(rows: list[list[str]]) -> tuple[dict[_Place, str], dict[_Place, str]]:
    """A chip has two rows: card, name and health; then chip, on some models a device number, and bus."""
    health, numbers = {}, {}
    for first, second in itertools.pairwise(rows):
        card = re.fullmatch(r"([0-9]+)\s+\S.*", first[0])
        chip = _NUMBERS.fullmatch(second[0])
        if card and chip and _BUS_ID.fullmatch(second[1]) and not _BUS_ID.fullmatch(first[1]):
            place = (card[1], chip[1])
            health[place] = first[1]
            numbers[place] = chip[2] or card[1]
    return health, numbers


def _nodes(numbers: dict[_Place, str], ids: Sequence[str]) -> dict[_Place, str]:
    """Where npu-smi's numbers are not those of the nodes, as inside a container, their order still is."""
    if len(numbers) == len(ids) and set(numbers.values()) != set(ids):
        return dict(zip(numbers, ids, strict=True))
    return {place: number for place, number in numbers.items() if number in ids}
