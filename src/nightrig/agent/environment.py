"""The environment variables that the suite runs with."""

from __future__ import annotations

import os
from pathlib import Path

from nightrig.agent.order import Order

_AGENT = Path(__file__).absolute().parent
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")
_NOT_INHERITED = ("NIGHTRIG_LIFELINE", "NIGHTRIG_TOOLS", "TORCH_DEVICE_BACKEND_AUTOLOAD")


def suite_environment(order: Order, cwd: Path, inbox: Path, artifacts: Path, scratch: Path) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    env.update(
        PWD=str(cwd),
        PYTHONHASHSEED=str(order.seed % 2**32),
        PYTHONUNBUFFERED="1",
        PYTHONFAULTHANDLER="1",
    )
    if order.log_variable:
        env[order.log_variable] = str(scratch / "device-logs")
        (scratch / "device-logs").mkdir()
    for name, value in order.env.items():
        if value is None:
            env.pop(name, None)
        elif name in _SEARCH_PATHS:
            env[name] = _join(value, env.get(name, ""))
        else:
            env[name] = value
    if order.constraints:
        constraints = scratch / "constraints.txt"
        constraints.write_text("\n".join(order.constraints) + "\n")
        for name in ("PIP_CONSTRAINT", "UV_CONSTRAINT"):
            env[name] = f"{constraints} {env.get(name, '')}".strip()
    env.update(
        PYTHONPATH=_join(str(_AGENT / "startup"), env.get("PYTHONPATH", ""), str(_AGENT.parents[1])),
        NIGHTRIG_DEVICE=order.device,
        NIGHTRIG_SEED=str(order.seed),
        NIGHTRIG_ARTIFACTS=str(artifacts),
        NIGHTRIG_PREVIOUS=str(inbox / "previous"),
        NIGHTRIG_BACKEND=order.backend,
        NIGHTRIG_PROCESS_LOG=str(scratch / "process-log"),
        NIGHTRIG_DEVICE_LOG=str(scratch / "device-use-log"),
    )
    return env


def _join(*paths: str) -> str:
    return os.pathsep.join(filter(None, paths))
