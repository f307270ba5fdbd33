"""Defines the explanation of a failed test, and what `explain` exchanges with its watcher in the job."""

from typing import Literal

from nightrig.values.base import FORMAT, Value

ExplanationKind = Literal[
    "operator", "tolerance", "cpu_too", "flaky", "order", "not_reproduced", "unexplained"
]
OperatorFault = Literal["wrong", "raises", "crashes", "hangs", "rounding", "random"]
BUGS: tuple[OperatorFault, ...] = ("wrong", "raises", "crashes", "hangs")
FAULT_WORDS: dict[OperatorFault, str] = {
    "wrong": "is wrong",
    "raises": "raises an error",
    "crashes": "crashes",
    "hangs": "hangs",
    "rounding": "rounds differently from the CPU, within the parity rule",
    "random": "draws other random numbers than the CPU",
}


class OperatorEvidence(Value, frozen=True):
    """Describes one call of an operator that had to leave the device for a test to pass."""

    operator: str
    fault: OperatorFault
    """`rounding` and `random` are no bugs: the results differ from the CPU's in a way that is allowed."""
    call: str = ""
    """The overload and its arguments, with each tensor's dtype, shape and strides."""
    line: str = ""
    """`file:number: source` of the line that made the call, or of its forward call."""
    backward: str = ""
    """The autograd node, if the call was made in a backward pass."""
    message: str = ""
    reproducer: str = ""
    """The path of a script that fails on the device and passes on the CPU."""
    script: str = ""
    """That script's text, if it is short."""


class Explanation(Value, frozen=True, kw_only=True):
    """Says why a test failed. `nightrig explain --json` prints it."""

    format: int = FORMAT
    test: str
    kind: ExplanationKind
    operators: tuple[str, ...] = ()
    """The faulty operators. It is empty unless the kind is `operator`."""
    after: tuple[str, ...] = ()
    """The tests that must run first, and the files that must be imported, for the test to fail."""
    reproducer: str = ""
    """The path of the first operator's script."""
    summary: str = ""
    evidence: tuple[OperatorEvidence, ...] = ()
    rate: float | None = None
    """The share of its tries in which a flaky test failed."""
    eager: Literal["", "passes", "fails"] = ""
    """How a test that uses `torch.compile` ends when compiling is turned off."""
    ruled_out: tuple[str, ...] = ()
    runs: int = 0
    """How many times the test was run to find this."""
    run: str = ""
    """The run whose failure was explained."""
    carried: bool = False
    """It is shown in a later run, in which the test failed in the same way."""
    signature: str = ""
    fingerprint: str = ""
    """A hash of the packages, sources and driver with which it was found."""


class Watch(Value, frozen=True, kw_only=True):
    """The settings of the watcher in a job, which reads them as JSON from NIGHTRIG_WATCH."""

    on_cpu: tuple[str, ...] = ()
    """The operators to compute on the CPU. `add` also stands for `add_`."""
    compare: Literal["none", "some", "all"] = "some"
    """Which of the other calls are compared with the CPU."""
    draw: tuple[str, ...] = ()
    """The random operators whose distributions are compared. This changes the test's random numbers."""
    save: tuple[str, ...] = ()
    """Calls of `on_cpu`, as `CallNote.call` describes them, whose arguments are saved for a reproducer."""
    stall: float = 0
    """If it is not 0, the process ends when one call has taken this many seconds."""
    folder: str = "watch"
    """Where the notes go, below the job's artifacts."""


class CallNote(Value, frozen=True):
    """One thing that the watcher saw of one operator during one test."""

    kind: Literal["seen", "close", "wrong", "raises", "running", "random", "incomparable", "kept", "compiled"]
    """`close` differs from the CPU within the rule. `running` had begun when its process ended. `kept` stayed
    on the device, because the CPU refused it."""
    test: str = ""
    """Empty outside a test of pytest or unittest."""
    operator: str = ""
    call: str = ""
    line: str = ""
    backward: str = ""
    composite: bool = False
    """The device has no kernel for it, so torch runs it as other operators."""
    message: str = ""
