"""A worker's work: checks recorded calls on its chip."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from nightrig.parity import calls as checked
from nightrig.parity.check import REJECTED, check_call, describe_error
from nightrig.parity.findings import Comparison, Finding, Status
from nightrig.parity.recording.calls import Call, Unreplayable
from nightrig.parity.recording.replay.rebuild import rebuild
from nightrig.parity.recording.replay.results import INCOMPARABLE, PASSED, Result, Settings
from nightrig.parity.reproducer import reproducer
from nightrig.parity.rule import Tolerance

SCRIPTS_PER_OPERATOR = 3


class Examiner:
    """`on_device` is told whether what runs next is the device's doing, so that a death is blamed rightly."""

    def __init__(self, settings: Settings, mixed: bool, on_device: Callable[[bool], None]) -> None:
        self.settings, self.mixed, self.on_device = settings, mixed, on_device
        self.failure: tuple[Call, checked.Call, Finding] | None = None

    def examine(self, recorded: Call) -> Result:
        self.on_device(False)
        try:
            call = rebuild(recorded, mixed=self.mixed)
        except Unreplayable as error:
            return Result(INCOMPARABLE, str(error))
        except Exception as error:
            return Result(INCOMPARABLE, f"its arguments cannot be made: {describe_error(error)}")
        tolerance = self.settings.tolerance and Tolerance(*self.settings.tolerance)
        call = replace(call, reference=self._announced(call.function), tolerance=tolerance)
        backward = call.upstream is not None
        self.on_device(True)
        torch.manual_seed(0)
        finding = check_call(call, self.settings.device, backward=backward)
        if backward and finding.message.startswith(REJECTED):  # A dump lists no gradient for unused outputs.
            call = replace(call, upstream=())
            finding = check_call(call, self.settings.device, backward=True)
        if finding.failed:
            self.failure = recorded, call, finding
        if finding.status is Status.PASSED and all(0 in each.shape for each in finding.comparisons):
            return Result(INCOMPARABLE, "it gives no values")
        route = f"replayed as {'the gradient of ' * backward}{call.name}" if call.name != recorded.op else ""
        return Result(
            finding.status.value,
            "; ".join(filter(None, [*finding.message.splitlines(), route])),
            details=tuple(map(_detail, finding.comparisons)),
            fallbacks=finding.fallbacks,
        )

    def _announced(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def on_cpu(*args: Any, **kwargs: Any) -> Any:
            self.on_device(False)
            try:
                return function(*args, **kwargs)
            finally:
                self.on_device(True)

        return on_cpu

    def write_reproducer(self) -> None:
        """Runs a failed call once more, so it comes after the result is safe with the supervisor."""
        if self.failure is None:
            return
        (recorded, call, finding), self.failure = self.failure, None
        folder = self.settings.out / "repro"
        if len(list(folder.glob(f"{recorded.op}.*"))) >= SCRIPTS_PER_OPERATOR:
            return
        if script := reproducer(call, finding, self.settings.device, backward=call.upstream is not None):
            folder.mkdir(exist_ok=True)
            name = re.sub(r"[^\w.]", "_", f"{recorded.name}.{recorded.phase}", flags=re.ASCII)
            (folder / f"{name[:200]}.py").write_text(script, encoding="utf-8", errors="backslashreplace")

    def check_health(self) -> None:
        """Raises if the device no longer holds and returns a tensor, as after a fatal error."""
        values = torch.arange(8.0)
        if not torch.equal(values.to(self.settings.device).cpu(), values):
            raise RuntimeError("a tensor comes back from the device changed")


def _detail(each: Comparison) -> tuple[str, ...]:
    figures = (f"{figure:.6g}" for figure in (each.error, each.cpu_error, each.ratio))
    status = Status.WRONG.value if each.problem else PASSED
    return (
        each.name,
        each.dtype,
        str(list(each.shape)),
        status,
        *figures,
        str(each.wrong_elements),
        each.problem,
    )
