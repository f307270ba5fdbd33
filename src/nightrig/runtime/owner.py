"""Names the orchestrator that made a container or a folder, so that another can tell whether it is dead."""

import contextlib
import os
import socket
from pathlib import Path

from nightrig.values.base import digest


def _start_time(pid: int) -> str:
    """Returns when the process began, or "" for a zombie. A later process may get the same id."""
    state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return "" if state == b"Z" else fields[18].decode()


def _here() -> tuple[str, str, str]:
    """Returns ids of this machine, of its current boot, and of our namespace of process ids."""
    machine = ""
    with contextlib.suppress(OSError):
        machine = Path("/etc/machine-id").read_text()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return digest([socket.gethostname(), machine])[:6], boot[:6], digest(os.readlink("/proc/self/ns/pid"))[:6]


def me() -> str:
    return ".".join([*_here(), str(os.getpid()), _start_time(os.getpid())])


def is_dead(owner: str) -> bool:
    """Says whether `owner` has surely ended. One that we cannot see, as in another container, has not."""
    parts = owner.split(".")
    machine, boot, namespace = _here()
    if len(parts) != 5 or parts[0] != machine or not parts[3].isdecimal():
        return False
    if parts[1] != boot:
        return True
    if parts[2] != namespace:
        return False
    try:
        os.kill(int(parts[3]), 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        pass
    try:
        return _start_time(int(parts[3])) != parts[4]
    except OSError:  # /proc hides other users' processes.
        return False
