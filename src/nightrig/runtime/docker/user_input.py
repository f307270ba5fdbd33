"""Connects the user's terminal to a container."""

import contextlib
import os
import selectors
import socket
import termios
import threading
import tty
from collections.abc import Callable, Iterator

from nightrig.concurrency import POLL, in_background


def is_terminal() -> bool:
    return os.isatty(0) and os.isatty(1)


@contextlib.contextmanager
def forwarding(descriptor: int, resize: Callable[[int, int], object]) -> Iterator[None]:
    """Sends standard input to a socket. A terminal sends every key, even Ctrl-C, and reports its size."""
    done = threading.Event()
    saved = termios.tcgetattr(0) if is_terminal() else None

    def forward(stream: socket.socket) -> None:
        size = os.terminal_size((0, 0))
        with stream, selectors.PollSelector() as selector:
            stream.settimeout(3600)
            selector.register(0, selectors.EVENT_READ)
            while not done.is_set():
                if saved and size != os.get_terminal_size(1):
                    size = os.get_terminal_size(1)
                    resize(size.lines, size.columns)
                if selector.select(POLL):
                    if not (data := os.read(0, 1 << 16)):
                        stream.shutdown(socket.SHUT_WR)
                        return
                    stream.sendall(data)

    if saved:
        tty.setraw(0, termios.TCSANOW)
    stream = socket.socket(fileno=os.dup(descriptor))
    thread = in_background(lambda: forward(stream))
    try:
        yield
    finally:
        done.set()
        with contextlib.suppress(TimeoutError):
            thread.exception(1)
        if saved:
            termios.tcsetattr(0, termios.TCSADRAIN, saved)
