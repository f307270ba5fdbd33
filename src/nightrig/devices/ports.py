"""Gives each attempt its own TCP ports, so that tests on several chips can run side by side on one host."""

import contextlib
import itertools
import secrets
import socket
from collections.abc import Iterator

from nightrig.errors import InfrastructureError

# Both ranges lie below torch's default port, 29500, and below the ports that Linux hands out by itself.
_RENDEZVOUS_BLOCKS = range(20000, 24000, 2)
_DEVICE_BLOCKS = range(24000, 29440, 64)
"""HCCL takes one port for each chip of the host, upwards from the one that it is given."""


@contextlib.contextmanager
def reserve_ports(port_variable: str = "") -> Iterator[dict[str, str]]:
    """Yields the variables that name an attempt's ports. No other attempt gets them until this one ends.

    `port_variable` names the first of the ports for the device's own collectives, if it has any.
    """
    with contextlib.ExitStack() as held:
        rendezvous = str(_reserve(_RENDEZVOUS_BLOCKS, held))
        variables = {"MASTER_PORT": rendezvous, "PET_MASTER_PORT": rendezvous}  # torchrun reads the second.
        if port_variable:
            variables[port_variable] = str(_reserve(_DEVICE_BLOCKS, held))
        yield variables


def _reserve(blocks: range, held: contextlib.ExitStack) -> int:
    """Finds a block of free ports, and returns the first port of it that the job may use.

    The block's lowest port stays bound as its lock, which the kernel releases if this process dies.
    """
    offset = secrets.randbelow(len(blocks))
    for first in itertools.chain(blocks[offset:], blocks[:offset]):
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            attempt.enter_context(_bound(first))
            for port in range(first + 1, first + blocks.step):
                with _bound(port):
                    pass
            held.push(attempt.pop_all())
            return first + 1
    raise InfrastructureError(
        f"no ports are free between {blocks.start} and {blocks.stop}: run fewer jobs at once on this host"
    )


@contextlib.contextmanager
def _bound(port: int) -> Iterator[None]:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", port))
        yield
