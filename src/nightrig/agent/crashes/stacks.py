"""Reads the dumps of faulthandler, pystack and py-spy, and shows them with the faulting thread first."""

from __future__ import annotations

import itertools
import os
import re
from collections import Counter
from typing import NamedTuple

_SIGNATURE_FRAMES = 3
_LONGEST_STACK = 120
_OTHER_FRAMES = 6
_OTHER_THREADS = 8

_THREAD = re.compile(r"(Current thread|Thread|Traceback for thread|Stack) (\w*)")
_FAULTHANDLER = re.compile(r'  File "(?P<file>.*)", line (?P<line>\S+) in (?P<function>.*)')
_PYSTACK = re.compile(
    r' +\((?P<kind>C|Python)\) File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>.*?)'
    r"(?: \(inlined\))?(?: \((?P<library>[^()]*)\))?"
)
_PY_SPY = re.compile(r"    (?P<function>\S.*) \((?P<file>[^()]*?)(?::(?P<line>\d+))?\)")
_IDLE = re.compile(
    r"(threading|selectors|queue|connection|thread|nightrig_startup)\.py$"
    r"|futex|cond_(timed)?wait|nanosleep|poll|epoll_wait|gomp_.*wait"
)
_C_RUNTIME = re.compile(r"lib(c|pthread|gcc_s|stdc\+\+)[.-]|ld-|linux-vdso")
_INTERPRETER = re.compile(r"(lib)?python|_ctypes|libffi")


class Frame(NamedTuple):
    function: str
    place: str
    line: str = ""
    native: bool = False

    def __str__(self) -> str:
        if self.native:
            return f"  {self.function} ({self.place}{', ' + self.line if self.line else ''})"
        return f'  File "{self.place}", line {self.line} in {self.function}'


class Thread(NamedTuple):
    id: str
    frames: list[Frame]
    """The innermost frame comes first."""


def python_threads(text: str) -> list[Thread]:
    """Parses the last faulthandler dump in the text. The thread that received the signal comes first."""
    threads: list[Thread] = []
    for line in text[max(0, text.rfind("Fatal Python error: ")) :].splitlines():
        if (header := _THREAD.match(line)) and line.endswith("(most recent call first):"):
            thread = Thread(header[2], [])
            threads.insert(0 if header[1] == "Current thread" else len(threads), thread)
        elif threads and (frame := _FAULTHANDLER.fullmatch(line)):
            thread.frames.append(Frame(frame["function"], frame["file"], frame["line"]))
    return threads


def newest_threads(text: str) -> list[Thread]:
    """Parses several faulthandler dumps of one process, and keeps the last stack of each thread."""
    threads = python_threads(text.replace("Current thread", "Thread"))
    return list({thread.id: thread for thread in threads}.values())


def native_threads(text: str, first: int) -> list[Thread]:
    """Parses the native and Python frames of pystack or py-spy. The thread with the id `first` is first."""
    threads: list[Thread] = []
    from_pystack = "Traceback for thread" in text
    parse_frame = _pystack_frame if from_pystack else _py_spy_frame
    for line in text.splitlines():
        if header := _THREAD.match(line):
            threads.append(Thread(header[2], []))
        elif threads and (frame := parse_frame(line)):
            threads[-1].frames.append(frame)
    threads = [
        Thread(id, _without_signal_handlers(frames[::-1] if from_pystack else frames))
        for id, frames in threads
    ]
    return sorted(threads, key=lambda thread: thread.id != str(first))


def _pystack_frame(line: str) -> Frame | None:
    found = _PYSTACK.fullmatch(line)
    if not found:
        return None
    if found["kind"] == "Python":
        return Frame(found["function"], found["file"], found["line"])
    source = f"{os.path.basename(found['file'])}:{found['line']}" if found["line"] != "0" else ""
    return Frame(found["function"], os.path.basename(found["library"] or ""), source, native=True)


def _py_spy_frame(line: str) -> Frame | None:
    found = _PY_SPY.fullmatch(line)
    if not found:
        return None
    if found["line"] and found["file"].endswith((".py", ">")):
        return Frame(found["function"], found["file"], found["line"])
    function = "???" if found["function"].startswith("0x") else found["function"]
    return Frame(function, os.path.basename(found["file"]), native=True)


def _without_signal_handlers(frames: list[Frame]) -> list[Frame]:
    """Drops the frames of signal handlers. They ran after the fault, and would hide it."""
    returns = [
        index for index, frame in enumerate(frames[:20]) if re.search("restore_rt|sigreturn", frame[0])
    ]
    return frames[returns[-1] + 1 :] if returns else frames


def python_only(threads: list[Thread]) -> list[Thread]:
    kept = [Thread(id, [frame for frame in frames if not frame.native]) for id, frames in threads]
    return [thread for thread in kept if thread.frames]


def shown(threads: list[Thread], longest: int = _LONGEST_STACK) -> str:
    """Formats the first thread in full and the others briefly. Idle or identical threads are counted."""
    if not threads:
        return ""
    first = threads[0].frames
    lines = ["Most recent call first:", *map(str, first[:longest])]
    if len(first) > longest:
        lines.append(f"  ... and {len(first) - longest} more")
    busy = [thread for thread in threads[1:] if not _is_idle(thread)]
    alike = Counter(tuple(thread.frames[:_OTHER_FRAMES]) for thread in busy).most_common(_OTHER_THREADS)
    for frames, count in alike:
        lines += ["", f"{count} other {_threads(count)}:", *map(str, frames)]
    folded = len(threads) - 1 - sum(count for _, count in alike)
    if folded:
        lines += ["", f"{folded} idle or further {_threads(folded)} not shown"]
    return "\n".join(lines) + "\n"


def _threads(count: int) -> str:
    return "thread" if count == 1 else "threads"


def _is_idle(thread: Thread) -> bool:
    """Returns whether the thread only waits. A test's own thread is always shown, even if it waits."""
    if any("nightrig/agent/runners" in frame.place for frame in thread.frames):
        return False
    return only_waits(thread)


def only_waits(thread: Thread) -> bool:
    """Returns whether the thread waits for a lock, a queue or a pipe, or only watches the device."""
    if thread.frames and "nightrig_startup" in thread.frames[-1].place:
        return True
    return all(_IDLE.search(top.function if top.native else top.place) for top in thread.frames[:1])


def place(frame: Frame) -> str:
    return f"{frame.function} ({os.path.basename(frame.place)})"


def signature(cause: str, python: list[Thread], native: list[Thread]) -> str:
    """Returns a text that is equal for one fault in different tests. It has no address, line or folder."""
    inner = itertools.takewhile(lambda frame: frame.native, native[0].frames if native else [])
    own = [
        frame for frame in inner if not _C_RUNTIME.match(frame.place) and not _INTERPRETER.match(frame.place)
    ]
    names = [re.sub(r"\(.*", "", frame.function.replace("(anonymous namespace)::", ""))[:80] for frame in own]
    places = [name for name in names if name != "???"][:_SIGNATURE_FRAMES]
    if (not places or names[0] == "???") and python and python[0].frames:
        places.append(place(python[0].frames[0]))
    return f"{cause} in {' < '.join(places)}" if places else cause
