"""Reads `npu-smi info`, whose columns change with the chip and the driver, by the shape of its rows."""

import itertools
import re
from collections.abc import Sequence

from nightrig.devices.readings import Chip

_IN_USE = re.compile(r"(?<![\w-])-80(?:20|05)\b")
_BUS_ID = re.compile(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-9a-f]|NA", re.I)
_NUMBERS = re.compile(r"([0-9]+)(?:\s+([0-9]+))?")
# `Warning` is a minor alarm, under which a chip still computes.
_HEALTHY = {"ok", "warning"}

_Position = tuple[str, str]
"""A card's number, and a chip's on that card."""


def unusable_chips(output: str, ids: Sequence[str], *, may_open: bool = True) -> dict[str, Chip]:
    """Returns the busy and the unhealthy chips among `ids`. Output in an unknown layout gives none.

    `may_open` says whether this user may open the device nodes. If not, npu-smi prints the same error as
    for chips that another container holds, and that error says nothing about the chips.
    """
    rows = [[cell.strip() for cell in line.strip().split("|")[1:-1]] for line in output.splitlines()]
    rows = [row for row in rows if len(row) >= 3]
    if may_open and not rows and (code := _IN_USE.search(output)):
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
    for position, id in nodes.items():
        if health[position].lower() not in _HEALTHY:
            found[id] = Chip(id, f"unhealthy ({health[position]})")
    return found


def _chip_rows(rows: list[list[str]]) -> tuple[dict[_Position, str], dict[_Position, str]]:
    """Returns each chip's health and device number.

    A chip has two rows. The first has its card, name and health. The second has its number on the card, on
    some models a device number, and its bus id.
    """
    health, numbers = {}, {}
    for first, second in itertools.pairwise(rows):
        card = re.fullmatch(r"([0-9]+)\s+\S.*", first[0])
        chip = _NUMBERS.fullmatch(second[0])
        if card and chip and _BUS_ID.fullmatch(second[1]) and not _BUS_ID.fullmatch(first[1]):
            position = (card[1], chip[1])
            health[position] = first[1]
            numbers[position] = chip[2] or card[1]
    return health, numbers


def _nodes(numbers: dict[_Position, str], ids: Sequence[str]) -> dict[_Position, str]:
    """Returns each chip's id. In a container npu-smi's numbers differ from the ids, but their order fits."""
    if len(numbers) == len(ids) and set(numbers.values()) != set(ids):
        return dict(zip(numbers, ids, strict=True))
    return {position: number for position, number in numbers.items() if number in ids}
