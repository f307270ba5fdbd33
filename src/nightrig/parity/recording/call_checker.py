"""Checks recorded calls on one chip, inside a replay worker."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nightrig.agent.device_probe import probe_device
from nightrig.parity import backend
from nightrig.parity.checking import check_call, describe_error
from nightrig.parity.findings import ParityStatus, Reason, TensorComparison
from nightrig.parity.recording.journal import INCOMPARABLE, PASSED, ReplayResult, ReplaySettings
from nightrig.parity.recording.rebuild import rebuild
from nightrig.parity.recording.recorded_calls import RecordedCall, Unreplayable
from nightrig.parity.reproducer import CheckedCall, crash_reproducer, reproducer
from nightrig.parity.rule import Tolerance

SCRIPTS_PER_OPERATOR = 3


class CallChecker:
    """Checks recorded calls and writes their reproducers.

    It calls `on_device` with True or False whenever the work moves to the device or the CPU, so that a crash
    is blamed on the right one.
    """

    def __init__(self, settings: ReplaySettings, on_device: Callable[[bool], None]) -> None:
        self.settings, self.on_device = settings, on_device
        self.last_failure: tuple[RecordedCall, CheckedCall] | None = None

    @backend.cpu_side()
    def check(self, recorded: RecordedCall) -> ReplayResult:
        self.on_device(False)
        try:
            call = rebuild(recorded, mixed=self.settings.mixed)
        except Unreplayable as error:
            return ReplayResult(INCOMPARABLE, str(error))
        except Exception as error:
            return ReplayResult(INCOMPARABLE, f"its arguments cannot be rebuilt: {describe_error(error)}")
        tolerance = self.settings.tolerance and Tolerance(*self.settings.tolerance)
        call = replace(call, reference=self._reporting_cpu(call.function), tolerance=tolerance)
        backward = call.upstream is not None
        self.on_device(True)
        torch.manual_seed(0)
        finding = check_call(call, self.settings.device, backward=backward)
        if backward and finding.reason is Reason.CPU_REJECTS:  # A dump lists no gradient for unused outputs.
            call = replace(call, upstream=())
            finding = check_call(call, self.settings.device, backward=True)
        if finding.failed:
            self.last_failure = recorded, CheckedCall(call, finding, self.settings.device, backward)
        if finding.status is ParityStatus.PASSED and all(0 in each.shape for each in finding.comparisons):
            return ReplayResult(INCOMPARABLE, "all its results are empty")
        messages = finding.message.splitlines()
        if call.name != recorded.op:
            direction = "the gradient of " if backward else ""
            messages.append(f"replayed as {direction}{call.name}")
        return ReplayResult(
            finding.status.value,
            "; ".join(filter(None, messages)),
            details=tuple(map(_detail, finding.comparisons)),
            fallbacks=finding.fallbacks,
        )

    def _reporting_cpu(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps `function` so that the time it runs is reported as the CPU's."""

        def on_cpu(*args: Any, **kwargs: Any) -> Any:
            self.on_device(False)
            try:
                return function(*args, **kwargs)
            finally:
                self.on_device(True)

        return on_cpu

    def write_reproducer(self) -> None:
        """Writes a script for the last call, if it failed.

        This runs the call again and may crash, so send the result first.
        """
        if self.last_failure is None:
            return
        (recorded, checked), self.last_failure = self.last_failure, None
        self._save(recorded, lambda: reproducer(checked))

    @backend.cpu_side()
    def write_crash_reproducer(self, recorded: RecordedCall) -> None:
        """Writes a script for a call that crashed or hung in another worker, without using the device."""
        call = rebuild(recorded, mixed=self.settings.mixed)
        self._save(recorded, lambda: crash_reproducer(call, self.settings.device, call.upstream is not None))

    def _save(self, recorded: RecordedCall, make_script: Callable[[], str | None]) -> None:
        folder = self.settings.out / "repro"
        if len(list(folder.glob(f"{recorded.op}.*"))) >= SCRIPTS_PER_OPERATOR:
            return
        if script := make_script():
            folder.mkdir(exist_ok=True)
            name = re.sub(r"[^\w.]", "_", f"{recorded.name}.{recorded.phase}", flags=re.ASCII)
            (folder / f"{name[:200]}.py").write_text(script, encoding="utf-8", errors="backslashreplace")

    def check_health(self) -> None:
        """Raises RuntimeError if the device no longer computes, as after a fatal error."""
        if problem := probe_device(self.settings.device):
            raise RuntimeError(problem)


def _detail(each: TensorComparison) -> tuple[str, ...]:
    """Returns a tensor's row for details.csv."""
    figures = (f"{figure:.6g}" for figure in (each.error, each.cpu_error, each.ratio))
    status = ParityStatus.WRONG.value if each.problem else PASSED
    return (
        each.name,
        each.dtype,
        str(list(each.shape)),
        status,
        *figures,
        str(each.wrong_elements),
        each.problem,
    )
