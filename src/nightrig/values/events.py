"""Defines the lines of `events.jsonl`. The agent writes plain JSON of this shape; `event` names the kind.

A job's file holds its attempts one after another. Each is a `Begin`, the agent's events, and an `Exit`.
"""

from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from nightrig.values.attempt import Shard
from nightrig.values.base import FORMAT

TryOutcome = Literal[
    "passed", "skipped", "xfailed", "xpassed", "failed", "error", "crashed", "timeout", "not_run"
]


class _Event(msgspec.Struct, frozen=True, tag_field="event", omit_defaults=True, gc=False):
    pass


class Begin(_Event, frozen=True, tag="begin", kw_only=True, omit_defaults=False):
    """Marks the start of an attempt. The orchestrator writes it."""

    format: int = FORMAT
    attempt: str
    purpose: Literal["tests", "control"] = "tests"
    """A control reruns failures on the CPU, and changes no test's outcome."""
    shards: tuple[Shard, ...] = ()
    time: float = 0
    facts: dict[str, str] = {}
    """`runtime`, `arch`, `driver`, `chips`, `image`."""
    fingerprint: str = ""
    """The fingerprint of the lock that the attempt ran with. It is empty in runs of the first release."""
    notes: tuple[str, ...] = ()


class Exit(_Event, frozen=True, tag="exit"):
    """Marks the end of an attempt. The orchestrator writes it."""

    time: float = 0
    error: str = ""
    out_of_memory: bool = False
    cancelled: bool = False
    stopped: str = ""
    """`budget` or `fail-fast`, if nightrig ended the attempt on purpose or never started it."""


class Facts(_Event, frozen=True, tag="facts"):
    """Reports what the agent found in the job's environment."""

    facts: dict[str, str] = {}
    """`python`, `torch`, `device_name`, `toolkit`."""
    packages: dict[str, str] = {}
    """What is really installed."""


class RunnerStarted(_Event, frozen=True, tag="process"):
    """Marks the start of a fresh runner process. The tests up to the next one share its state."""


class Collected(_Event, frozen=True, tag="collected"):
    """Lists the tests that the attempt is responsible for, including those that were `done` before it."""

    tests: tuple[str, ...]
    total: int
    """How many tests were selected before the split into shards."""
    digest: str
    """A hash of all their ids and `parameters`. The shards of one job must agree on it."""
    parameters: dict[str, str] = {}
    """A hash of the parameters of each test whose id does not show them, such as `test_add[dtype0]`."""
    keywords: str = ""
    unmatched: tuple[str, ...] = ()
    """The tests that `-k` left out. They are not part of `total`."""


class Taken(_Event, frozen=True, tag="taken"):
    """Makes the attempt responsible for a test of another shard too. It is written before the claim."""

    id: str


class Stopped(_Event, frozen=True, tag="stopped"):
    """Lists the tests that the agent left out on purpose."""

    reason: Literal["budget", "failure", "collect"]
    """After a `failure`, the orchestrator decides whether the job goes on."""
    tests: tuple[str, ...]
    running: str = ""
    """The test that was ended before it had a result."""
    seconds: float = 0
    """How long that test had run."""


class Start(_Event, frozen=True, tag="start"):
    id: str


class Result(_Event, frozen=True, tag="result"):
    """Reports one try of one test. A file that could not be collected is reported as a test."""

    id: str
    outcome: TryOutcome
    duration: float = 0
    message: str = ""
    detail: str = ""
    """The traceback."""
    output: str = ""
    """The start and the end of what the test printed, if it did not pass."""
    crash: str = ""
    """The `Crash.name` with its evidence."""
    used_device: bool | None = None
    """Whether the test worked on the device. None where that cannot be observed."""
    ran: bool = True
    """False for an outcome that was decided without running the test, as by `xfail(run=False)`."""
    teardown: str = ""
    """The error that the test's teardown raised, whatever the outcome of the test itself."""
    shared_teardown: bool = False
    """That teardown belongs to a class, a module or the session, so other tests may have caused its error."""
    leak: str = ""
    """What earlier tests kept of a resource that this try lacked. A try in a fresh process follows."""


class Check(_Event, frozen=True, tag="check"):
    """Reports that one of our own set-up checks failed. It is shown as the test `nightrig::NAME`."""

    name: str
    message: str
    detail: str = ""
    crash: str = ""


class Problem(_Event, frozen=True, tag="problem"):
    """Reports a fault that belongs to no test, such as a crash at exit. It fails the job."""

    message: str
    crash: str = ""


class Infrastructure(_Event, frozen=True, tag="infrastructure"):
    """Reports that the attempt stopped for a cause outside the suite, such as a dead chip or a full disk."""

    message: str
    tests: tuple[str, ...] = ()
    """Tests that may have run after the chip was lost. Only their failures count, so a resume runs them."""


class Crash(_Event, frozen=True, tag="crash"):
    """Reports a crash or a hang. If its core is deleted later, an event of the same name replaces it."""

    name: str
    """Its folder under `crashes/`."""
    cause: str
    """`SIGSEGV`, `exit 0`, `out of memory`, `timeout`, ..."""
    signature: str
    test: str = ""
    child: bool = False
    """A child of the runner died, not the runner."""
    python_stack: str = ""
    native_stack: str = ""
    core: str = ""
    """The file's name within the folder; empty if none was kept."""
    note: str = ""
    """Why there is no core, and how to get one."""


class Table(_Event, frozen=True, tag="table"):
    """Holds a table that the suite wrote for the summary, such as operator support or speed."""

    title: str
    columns: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]


class Met(_Event, frozen=True, tag="met"):
    """Reports device use and matched patterns at once, so that an interrupted attempt does not lose them."""

    device_used: bool | None = False
    matched: tuple[str, ...] = ()


class End(_Event, frozen=True, tag="end"):
    """Marks that the agent finished. Device use and `expect` are judged over all of a job's attempts."""

    device_used: bool | None = False
    """Whether a test used the device. None if the backend's use cannot be observed."""
    matched: tuple[str, ...] = ()
    """The suite's `expect` patterns that this attempt's output matched."""
    faults: int = 0
    """How many `Check` and `Problem` events the agent wrote. If fewer are there, the file is damaged."""


Event = (
    Begin
    | Exit
    | Facts
    | RunnerStarted
    | Collected
    | Taken
    | Stopped
    | Start
    | Result
    | Check
    | Problem
    | Infrastructure
    | Crash
    | Table
    | Met
    | End
)

_decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def parse_events(lines: Iterable[bytes]) -> Iterator[Event]:
    """Yields the events of a file, and skips a last line that was cut short.

    Skipping cannot turn a job green: a lost result leaves its test `not_run`, a lost `End` leaves the attempt
    unfinished, and a whole line that is damaged becomes a `Problem`.
    """
    for line in lines:
        try:
            yield _decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if line.endswith(b"\n") and line.strip():
                yield Problem(f"a line of events.jsonl is damaged: {line[:80]!r}")


def event_line(event: Event) -> bytes:
    return msgspec.json.encode(event) + b"\n"
