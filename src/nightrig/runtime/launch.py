"""How every runtime starts the agent: one script, and one set of variables."""

import getpass
import os
from dataclasses import dataclass
from pathlib import Path

from nightrig.devices.readings import Reader
from nightrig.prepare import variables
from nightrig.prepare.steps import UNFIT, StepResult, preamble
from nightrig.values.attempt import Attempt, AttemptExit
from nightrig.values.base import write_atomically
from nightrig.values.host import Host

_LIFELINE = """\
exec 9<&0 </dev/null
export NIGHTRIG_LIFELINE=9
"""

_KNOWN_USER = """\
id -un >/dev/null 2>&1 || echo "$USER:x:$(id -u):$(id -g)::$HOME:/bin/bash" >>/etc/passwd
for gid in $(id -G); do grep -q ":$gid:" /etc/group || echo "group$gid:x:$gid:" >>/etc/group; done
"""

# An image holds the source as root's. The copy belongs to the job's user, as a checkout would.
_START = """\
mkdir -p "$HOME" "$NIGHTRIG_SOURCE"
if [ -d "$NIGHTRIG_ROOT/source" ]; then
    cp -R --preserve=timestamps "$NIGHTRIG_ROOT/source/." "$NIGHTRIG_SOURCE"
fi
cd "$NIGHTRIG_SOURCE"
exec python "$1/lib/nightrig/agent/__main__.py" "$1" "$2"
"""


@dataclass(frozen=True, kw_only=True)
class Places:
    """Paths as the job sees them."""

    root: str
    work: str
    """Empty and writable. It gets the job's home and its copy of the source."""
    inbox: str
    outbox: str
    models: str
    ca_bundle: str
    """Empty where the host has none."""
    wheelhouses: tuple[str, ...] = ()
    """For the suite's own installs."""


def command(attempt: Attempt, places: Places, *, lifeline: bool, in_container: bool = False) -> list[str]:
    """With `lifeline`, the agent stops when standard input closes."""
    script = (
        _LIFELINE * lifeline + _KNOWN_USER * in_container + preamble(attempt.lock.device.activate) + _START
    )
    return ["bash", "-c", script, "nightrig", places.inbox, places.outbox]


def environment(attempt: Attempt, places: Places, host: Host, inherited: dict[str, str]) -> dict[str, str]:
    """All of a job's variables but its chips and `order.env`. `inherited` is what it gets of the host's."""
    terminal = {"TERM": os.environ.get("TERM", "xterm")} if attempt.order.interactive else {}
    network = variables.network(host, places.ca_bundle)
    if links := [Path(folder).as_uri() for folder in places.wheelhouses]:
        links += network.get("PIP_FIND_LINKS", "").split()
        network |= {"PIP_FIND_LINKS": " ".join(links), "UV_FIND_LINKS": ",".join(links)}
    return {
        "LANG": "C.UTF-8",
        "USER": user_name(),
        "HF_HOME": f"{places.models}/huggingface",
        "TORCH_HOME": f"{places.models}/torch",
        **terminal,
        **network,
        **inherited,
        "HOME": f"{places.work}/home",
        "NIGHTRIG_ROOT": places.root,
        "NIGHTRIG_SOURCE": f"{places.work}/source",
        "NIGHTRIG_TOOLS": f"{places.root}/tools",
    }


def chip_selection(attempt: Attempt, *, renumbered: bool) -> dict[str, str]:
    """Ascending, since Ascend's runtime finds no device at all in `1,0`."""
    if not attempt.access.visible or not attempt.chips:
        return {}
    chips = sorted(attempt.chips, key=lambda chip: (len(chip), chip))
    return {attempt.access.visible: ",".join(map(str, range(len(chips))) if renumbered else chips)}


def status_file(attempt: Attempt) -> str:
    """Returns where, in the output folder, the output of the profile's `status` command is kept."""
    return f"artifacts/device-status-{attempt.order.attempt}.txt"


def save_device_status(attempt: Attempt, outbox: Path) -> None:
    """Runs the profile's `status` command on this host, and keeps its output as an artifact."""
    if attempt.chips and attempt.access.status:
        reader = Reader()
        text = reader.output(attempt.access.status) or "\n".join(reader.failures)
        write_atomically(outbox / status_file(attempt), text.encode())


def model_cache(host: Host, cache: Path) -> Path:
    return Path(host.model_cache).expanduser().absolute() if host.model_cache else cache / "models"


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "nightrig"


def notes(host: Host) -> tuple[str, ...]:
    return tuple(
        f"jobs never inherit {name}, whatever nightrig.yaml says" for name in variables.refused(host)
    )


def ending(attempt: Attempt, outcome: StepResult, host: Host) -> AttemptExit:
    """The agent exits 0 whatever the tests did. On a terminal, the status is that of the user's shell."""
    if outcome.status == 0 or (attempt.order.interactive and outcome.status != UNFIT):
        return AttemptExit(out_of_memory=outcome.out_of_memory)
    if outcome.status == UNFIT:
        error = outcome.tail() or "the job's environment could not be entered"
    elif outcome.out_of_memory:
        error = "the job ran out of memory: raise `memory` in nightrig.yaml, or run fewer jobs at once"
    else:
        how = f"signal {-outcome.status}" if outcome.status < 0 else f"status {outcome.status}"
        error = f"the job's supervisor ended early, with {how}\n{outcome.tail()}".strip()
    return AttemptExit(error=variables.masked(error, host), out_of_memory=outcome.out_of_memory)
