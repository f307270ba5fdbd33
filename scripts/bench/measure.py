"""Times nightrig beside a peer in one run, and prints the result as a row of a Markdown table."""

import os
import resource
import statistics
import time
from collections.abc import Callable

HEADER = "| benchmark | nightrig | peer | ratio | limit |\n| --- | --- | --- | --- | --- |"

# Both sides keep their bytecode, as they do for users.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


class Seconds(float):
    """A wall time, with the CPU time that was spent in it. Arithmetic and `float()` drop the CPU time."""

    cpu: float

    def __new__(cls, wall: float, cpu: float) -> "Seconds":
        seconds = super().__new__(cls, wall)
        seconds.cpu = cpu
        return seconds


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and of all that ended below it. A container's is not included."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def timed(action: Callable[[], object]) -> Seconds:
    wall, cpu = time.perf_counter(), _cpu_seconds()
    action()
    return Seconds(time.perf_counter() - wall, _cpu_seconds() - cpu)


def median(times: list[Seconds]) -> Seconds:
    return Seconds(statistics.median(times), statistics.median(each.cpu for each in times))


def medians(*actions: Callable[[], object], rounds: int = 5) -> list[Seconds]:
    """Returns the median time of each action. They take turns, so that a busy moment hurts all alike."""
    times: list[list[Seconds]] = [[] for _ in actions]
    for _ in range(rounds):
        for action, own in zip(actions, times, strict=True):
            own.append(timed(action))
    return [median(own) for own in times]


def row(name: str, ours: float, peer: float, limit: float, unit: str = "s") -> None:
    """Prints one row, with CPU times in brackets. A ratio above `limit` is printed in bold."""

    def cell(value: float) -> str:
        return f"{value:.3g} {unit}" + (f" ({value.cpu:.3g})" if isinstance(value, Seconds) else "")

    ratio = f"{ours / peer:.2f}x" if ours / peer <= limit else f"**{ours / peer:.2f}x**"
    if isinstance(ours, Seconds) and isinstance(peer, Seconds):
        ratio += f" ({ours.cpu / peer.cpu:.2f})"
    print(f"| {name} | {cell(ours)} | {cell(peer)} | {ratio} | {limit:.3g}x |", flush=True)
