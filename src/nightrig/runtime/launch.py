"""Starts the agent in the same way in every runtime, and explains how it ended."""

import getpass
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nightrig.concurrency import cancellable
from nightrig.devices.discovery import visible_numbers
from nightrig.devices.readings import HostReader
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.paths import make_accessible
from nightrig.prepare import variables
from nightrig.prepare.steps import UNFIT, StepResult, preamble
from nightrig.values.attempt import Attempt, AttemptExit
from nightrig.values.base import write_atomically
from nightrig.values.host import Host

# Standard input is a pipe from the orchestrator. The agent stops when it closes.
_LIFELINE = """\
exec 9<&0 </dev/null
export NIGHTRIG_LIFELINE=9
"""

_ADD_USER = """\
id -un >/dev/null 2>&1 || echo "$USER:x:$(id -u):$(id -g)::$HOME:/bin/bash" >>/etc/passwd
for gid in $(id -G); do grep -q ":$gid:" /etc/group || echo "group$gid:x:$gid:" >>/etc/group; done
"""

# In an image the source belongs to root. The copy belongs to the job's user, as a checkout would.
_START = """\
mkdir -p "$HOME" "$NIGHTRIG_SOURCE"
if [ -d "$NIGHTRIG_ROOT/source" ]; then
    cp -R --preserve=timestamps "$NIGHTRIG_ROOT/source/." "$NIGHTRIG_SOURCE"
fi
cd "$NIGHTRIG_SOURCE"
exec python "$1/lib/nightrig/agent/__main__.py" "$1" "$2"
"""


@dataclass(frozen=True, kw_only=True)
class JobPaths:
    """The paths as the job sees them."""

    root: str
    work: str
    """An empty, writable folder for the job's home and its copy of the source."""
    inbox: str
    outbox: str
    models: str
    ca_bundle: str
    wheelhouses: tuple[str, ...] = ()
    claims: str = ""


def command(attempt: Attempt, paths: JobPaths, *, in_container: bool = False) -> list[str]:
    """Returns the command that enters the job's environment and starts the agent."""
    script = preamble(attempt.lock.device.activate) + _START
    if in_container:
        script = _ADD_USER + script
    if not attempt.order.interactive:
        script = _LIFELINE + script
    return ["bash", "-c", script, "nightrig", paths.inbox, paths.outbox]


def environment(attempt: Attempt, paths: JobPaths, host: Host, inherited: dict[str, str]) -> dict[str, str]:
    """Returns a job's variables, except for its chips and `order.env`. `inherited` comes from the host."""
    terminal = {"TERM": os.environ.get("TERM", "xterm")} if attempt.order.interactive else {}
    network = variables.network(host, paths.ca_bundle)
    if links := [Path(folder).as_uri() for folder in paths.wheelhouses]:
        links += network.get("PIP_FIND_LINKS", "").split()
        network |= {"PIP_FIND_LINKS": " ".join(links), "UV_FIND_LINKS": ",".join(links)}
    return {
        "LANG": "C.UTF-8",
        "USER": _user_name(),
        "HF_HOME": f"{paths.models}/huggingface",
        "TORCH_HOME": f"{paths.models}/torch",
        **terminal,
        **network,
        **inherited,
        "HOME": f"{paths.work}/home",
        "NIGHTRIG_ROOT": paths.root,
        "NIGHTRIG_SOURCE": f"{paths.work}/source",
        "NIGHTRIG_TOOLS": f"{paths.root}/tools",
        **({"NIGHTRIG_CLAIMS": paths.claims} if attempt.claims else {}),
    }


def chip_selection(attempt: Attempt, *, renumbered: bool) -> dict[str, str]:
    """Returns the variable that selects the chips. They ascend, since Ascend finds no device in `1,0`."""
    if not attempt.access.visible or not attempt.chips:
        return {}
    from_zero = map(str, range(len(attempt.chips)))
    chips = from_zero if renumbered else visible_numbers(attempt.access, attempt.chips)
    return {attempt.access.visible: ",".join(sorted(chips, key=lambda chip: (len(chip), chip)))}


def status_file(attempt: Attempt) -> str:
    """Returns where, in the output folder, the output of the profile's `status` command is kept."""
    return f"artifacts/device-status-{attempt.order.attempt}.txt"


def model_cache(host: Host, cache: Path) -> Path:
    return Path(host.model_cache).expanduser().absolute() if host.model_cache else cache / "models"


def _user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return "nightrig"


def run_on_this_host(
    attempt: Attempt, outbox: Path, host: Host, run_agent: Callable[[], StepResult], cancel: threading.Event
) -> AttemptExit:
    """Calls `run_agent`, and turns its result or error into the attempt's exit.

    The output of the profile's `status` command is saved first. Afterwards the user can read and remove all
    of `outbox`, whatever modes the tests gave their files.
    """
    try:
        outbox.mkdir(parents=True, exist_ok=True)
        if attempt.chips and attempt.access.status:
            reader = HostReader()
            status = cancellable(lambda: reader.output(attempt.access.status), cancel)
            write_atomically(outbox / status_file(attempt), (status or "\n".join(reader.failures)).encode())
        return attempt_exit(attempt, run_agent(), host)
    except Cancelled:
        return AttemptExit()
    except (InfrastructureError, OSError) as error:
        return AttemptExit(error=str(error))
    finally:
        make_accessible(outbox)


def attempt_exit(attempt: Attempt, result: StepResult, host: Host) -> AttemptExit:
    """Explains how the agent ended. It exits with 0 whatever the tests did, unless it became a shell."""
    if result.status == 0 or (attempt.order.interactive and result.status != UNFIT):
        return AttemptExit(out_of_memory=result.out_of_memory)
    result = result.masked(host)
    if result.status == UNFIT:
        error = result.tail() or "the job's environment could not be entered"
    elif result.out_of_memory:
        error = "the job ran out of memory: raise `memory` in nightrig.yaml, or run fewer jobs at once"
    else:
        how = f"signal {-result.status}" if result.status < 0 else f"status {result.status}"
        error = f"the job's supervisor ended early, with {how}\n{result.tail()}".strip()
    return AttemptExit(error=error, out_of_memory=result.out_of_memory)
