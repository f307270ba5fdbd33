"""A progress bar on stderr. In a log it is a line for every tenth of the calls."""

import sys
import time

from nightrig.parity.exits import say

WIDTH = 24


class Progress:
    def __init__(self, total: int, done: int, failed: int) -> None:
        self.total, self.done, self.failed = total, done, failed
        self.resumed, self.started = done, time.monotonic()
        self.live = sys.stderr.isatty()
        self.draw()

    def advance(self, failed: bool) -> None:
        self.done += 1
        self.failed += failed
        if self.live or self.done * 10 // self.total != (self.done - 1) * 10 // self.total:
            self.draw()

    def draw(self) -> None:
        bar = ("#" * (WIDTH * self.done // self.total)).ljust(WIDTH, "-")
        line = f"[{bar}] {self.done}/{self.total} calls, {self.failed} failed"
        if self.resumed < self.done < self.total:
            left = (time.monotonic() - self.started) / (self.done - self.resumed) * (self.total - self.done)
            line += f", {int(left // 60)}:{int(left % 60):02} left"
        print(
            f"\r{line}\x1b[K" if self.live else line,
            end="" if self.live else "\n",
            file=sys.stderr,
            flush=True,
        )

    def warn(self, text: str) -> None:
        self.clear()
        say(text)

    def clear(self) -> None:
        if self.live:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
