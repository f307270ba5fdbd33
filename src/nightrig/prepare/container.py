"""A container's settings, apart from any engine's API."""

import secrets
from dataclasses import dataclass, field
from typing import NamedTuple

ROOT = "/nightrig"
CA_BUNDLE = "/run/nightrig/ca.pem"

OWNER_LABEL = "nightrig.owner"
RUN_LABEL = "nightrig.run"
JOB_LABEL = "nightrig.job"


class Mount(NamedTuple):
    source: str
    target: str
    writable: bool = False


@dataclass(frozen=True, kw_only=True)
class Container:
    image: str
    command: list[str]
    user: str
    name: str = field(default_factory=lambda: f"nightrig-{secrets.token_hex(6)}")
    variables: dict[str, str] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    mounts: list[Mount] = field(default_factory=list)
    network: str = ""
    nodes: list[str] = field(default_factory=list)
    gpus: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    capabilities: list[str] = field(default_factory=list)
    security: list[str] = field(default_factory=list)
    shm_size: int = 0
    memory: int = 0
    cores: bool = False
    terminal: bool = False
    """Its standard streams are the user's. Otherwise its input is the orchestrator's lifeline."""
