"""Times nightrig beside a peer in one run, and prints the result as a row of a Markdown table."""

import statistics
import time
from collections.abc import Callable

HEADER = "| benchmark | nightrig | peer | ratio | limit | |\n| --- | --- | --- | --- | --- | --- |"


def medians(*actions: Callable[[], object], rounds: int = 5) -> list[float]:
    """Median wall seconds of each action. They take turns, so that a busy moment hurts all alike."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, own in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def row(name: str, ours: float, peer: float, limit: float, unit: str = "s") -> None:
    """`limit` is the highest ratio that meets the target."""
    ratio = ours / peer
    state = "met" if ratio <= limit else "missed"
    print(
        f"| {name} | {ours:.3g} {unit} | {peer:.3g} {unit} | {ratio:.2f}x | {limit:.3g}x | {state} |",
        flush=True,
    )
