"""Reads `order.json`. These classes mirror `nightrig.values`, which the agent cannot import."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TypedDict


class Command(TypedDict):
    run: str
    junit: str
    expect: list[str]


class Timeouts(TypedDict):
    test: float
    startup: float
    job: float


class Shard(TypedDict):
    index: int
    count: int


class Skips(TypedDict):
    patterns: dict[str, str]
    disabled: dict[str, str]
    inverted: bool


class Forecast(TypedDict):
    format: int
    chances: dict[str, float]
    seconds: dict[str, float]


class Pace(TypedDict):
    stop_at: float
    share_until: float
    pause_at_failure: bool
    expected_failures: list[str]
    forecast: Forecast
    collect_only: bool


class Selection(TypedDict):
    only: list[str] | None
    collect_all: bool
    done: list[str]
    taken: list[str]
    retries_left: dict[str, int]
    shards: list[Shard]
    durations: dict[str, float]
    skips: Skips
    parameters: dict[str, str]
    keywords: str
    pace: Pace


class CorePolicy(TypedDict):
    keep: str
    budget: int


class Order:
    attempt: str
    pytest: list[str] | None
    unittest: list[str] | None
    commands: dict[str, Command] | None
    setup: list[str]
    cwd: str
    env: dict[str, str | None]
    expect: list[str]
    timeout: Timeouts
    retries: int
    max_crashes: int
    selection: Selection
    seed: int
    torch: str
    constraints: list[str]
    device: str
    backend: str
    contract: dict[str, str]
    toolkit: str
    log_variable: str
    fatal: list[str]
    uses_collectives: bool
    cores: CorePolicy
    known_signatures: list[str]
    interactive: str

    def __init__(self, path: Path) -> None:
        vars(self).update(json.loads(path.read_bytes()))
