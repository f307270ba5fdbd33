"""Defines what a runtime is asked to run, and what it answers."""

from typing import Literal

from nightrig.values.base import FORMAT, Value
from nightrig.values.device import Access, Contract
from nightrig.values.host import Cores
from nightrig.values.lock import Lock
from nightrig.values.suite import Command, Env, Timeouts


class Shard(Value, frozen=True):
    """Names one share of a job's tests."""

    index: int
    """Counts from 1."""
    count: int


class Skips(Value, frozen=True):
    """Lists the tests that a baseline keeps from running, each with its reason."""

    patterns: dict[str, str] = {}
    """Test ids and globs."""
    disabled: dict[str, str] = {}
    """Keys of a .pytorch-disabled-tests.json that apply to this job."""
    inverted: bool = False
    """Run these tests and no others, to find the ones that pass again."""


class Forecast(Value, frozen=True):
    """Holds what history expects of each test. It is stored with a run as `forecast.json`."""

    format: int = FORMAT
    chances: dict[str, float] = {}
    """The chance of a failure. A test that is missing here is new."""
    seconds: dict[str, float] = {}


class Pace(Value, frozen=True):
    """Says which tests of an attempt come first, and when it stops before its last test."""

    stop_at: float = 0
    """The Unix time at which the tests must have ended; 0 for no budget."""
    share_until: float = 0
    """The Unix time at which this job's share of the budget ends."""
    pause_at_failure: bool = False
    expected_failures: tuple[str, ...] = ()
    """Ids and globs of tests whose failure causes no pause, and which are not worth running first."""
    forecast: Forecast = Forecast()
    collect_only: bool = False


class Selection(Value, frozen=True):
    """Says which of a suite's tests one attempt runs."""

    only: tuple[str, ...] | None = None
    """Runs only these ids, in this order. An id that is not collected is `not_run`."""
    collect_all: bool = False
    """With `only`: also imports the suite's other files, as a whole run does."""
    done: tuple[str, ...] = ()
    """Tests that an earlier attempt finished. They count for the split into shards, but do not run."""
    taken: tuple[str, ...] = ()
    """Tests that belong to this shard wherever the split puts them. They run first, in this order."""
    shards: tuple[Shard, ...] = ()
    """The splits, first over machines and then over chips. Each divides the share of the one before."""
    durations: dict[str, float] = {}
    skips: Skips = Skips()
    retries_left: dict[str, int] = {}
    """The tests of `done` that had failed, each with the number of retries that it may still have."""
    parameters: dict[str, str] = {}
    """`Collected.parameters` of an earlier attempt. With them, each id means the same test as there."""
    keywords: str = ""
    """The expression of `-k`."""
    pace: Pace = Pace()


class Order(Value, frozen=True, kw_only=True):
    """Holds all that the agent is told. It is stored as `order.json`."""

    format: int = FORMAT
    attempt: str
    """Unique within the job, and safe as a file name. Crash folders start with it."""
    pytest: tuple[str, ...] | None = None
    unittest: tuple[str, ...] | None = None
    commands: dict[str, Command] | None = None
    setup: tuple[str, ...] = ()
    cwd: str = "."
    env: Env = {}
    expect: tuple[str, ...] = ()
    timeout: Timeouts = Timeouts()
    retries: int = 0
    max_crashes: int = 10
    selection: Selection = Selection()
    seed: int = 0
    torch: str = ""
    """The version that must be installed before and after the tests; empty for none."""
    constraints: tuple[str, ...] = ()
    """Pins that bind the suite's own pip and uv calls."""
    device: str = "cpu"
    """torch's device type."""
    backend: str = ""
    """The module that must be loaded after `import torch`."""
    contract: Contract = Contract()
    toolkit: str = ""
    log_variable: str = ""
    fatal: tuple[str, ...] = ()
    uses_collectives: bool = False
    """Whether a test fails if it skips for too few chips, or if its ranks use only gloo."""
    cores: Cores = Cores()
    known_signatures: tuple[str, ...] = ()
    """Crash signatures whose core an earlier attempt kept."""
    interactive: Literal["", "shell", "pdb", "gdb", "core"] = ""
    """Sets the job up, then gives the user a terminal. `core` opens the input file `core` in gdb."""


class Attempt(Value, frozen=True):
    """Holds what a runtime needs to run the agent once."""

    run: str
    lock: Lock
    order: Order
    access: Access = Access()
    """From this host's own profile of the device."""
    chips: tuple[str, ...] = ()
    """The leased chips' ids on the host. Empty on the CPU, and where the runtime does the scheduling."""
    devices: int = 0
    """How many chips the attempt needs."""
    claims: str = ""
    """The folder on this host in which the job's shards claim tests. It is empty if they share none."""


class Prepared(Value, frozen=True):
    """Describes an image or environment that is ready for attempts."""

    lock: Lock
    """The lock, with what preparing added: the base image's digest, built wheels and the pushed image."""
    place: str
    """The image's name or the environment's folder."""
    notes: tuple[str, ...] = ()


class AttemptExit(Value, frozen=True):
    """Says how an attempt ended, as seen from outside it."""

    error: str = ""
    """What went wrong in the infrastructure, and how to fix it."""
    out_of_memory: bool = False
    resumable: bool = False
    """The attempt was stopped from outside, as by an eviction. Another one may continue its work."""
