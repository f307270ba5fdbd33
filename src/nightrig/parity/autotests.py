"""`@autotest`: plain torch code with random arguments, run on the CPU and on the device."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hypothesis
import pytest
import torch

from nightrig.parity import modes, settings
from nightrig.parity.calls import Call
from nightrig.parity.check import REJECTED, check_call
from nightrig.parity.failures import Checked
from nightrig.parity.findings import Status
from nightrig.parity.generators import Example, Rejected
from nightrig.parity.rule import Tolerance, dtype_name

_COMPILED_EXAMPLES = 3
"""Each one is compiled anew."""


def autotest(
    *,
    examples: int = 20,
    dtypes: Sequence[torch.dtype] = (torch.float32,),
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **arguments: Any,
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Make pytest tests of a function: one for each dtype, direction and mode.

    The other keywords are the function's arguments, as generators or plain values. What it returns is
    compared, as are the buffers that it changes and the gradients of its tensors and parameters.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., None]:
        inspect.signature(function).bind_partial(**arguments)
        name = function.__name__.removeprefix("test_")
        call = Call(name, function, reference=reference, tolerance=Tolerance.given(rtol, atol))

        def test(dtype: torch.dtype, check: str, mode: str) -> None:
            __tracebackhide__ = True
            count = examples if mode == modes.EAGER else min(examples, _COMPILED_EXAMPLES)
            label = f"{function.__module__.rpartition('.')[2]}.{name}-{dtype_name(dtype)}-{check}-{mode}"
            _Search(call, arguments, dtype, check == "backward", mode).conclude(count, label)

        cases = [
            pytest.param(dtype, check, mode, id=f"{dtype_name(dtype)}-{check}-{mode}")
            for dtype in dtypes
            for check in ("forward", "backward")
            for mode in modes.selected()
        ]
        test.__dict__.update(function.__dict__)
        pytest.mark.parametrize(("dtype", "check", "mode"), cases)(test)
        # Not functools.wraps: pytest would take the function's own parameters for fixtures.
        for attribute in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(test, attribute, getattr(function, attribute))
        return test

    return decorate


class _Mismatch(Exception):
    pass


@dataclass
class _Search:
    call: Call
    arguments: Mapping[str, Any]
    dtype: torch.dtype
    backward: bool
    mode: str
    passed: int = 0
    excuse: str = ""
    rejection: str = ""
    smallest: Checked | None = None

    def conclude(self, examples: int, label: str) -> None:
        __tracebackhide__ = True
        device = settings.device()
        torch.manual_seed(settings.seed(label))

        @hypothesis.seed(settings.seed(self.call.name))
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            phases=[hypothesis.Phase.generate, *[hypothesis.Phase.shrink] * (self.mode == modes.EAGER)],
        )
        @hypothesis.given(hypothesis.strategies.data())
        def search(data: hypothesis.strategies.DataObject) -> None:
            self._try(Example(data.draw, self.dtype), device)

        with contextlib.suppress(_Mismatch, hypothesis.errors.Unsatisfiable, hypothesis.errors.Flaky):
            search()
        if self.smallest:
            pytest.fail(self.smallest.explain(label), pytrace=False)
        if not self.passed and self.excuse:
            pytest.skip(f"not comparable: {self.excuse}")
        if not self.passed:
            pytest.fail(f"no valid example was found; the last one: {self.rejection}", pytrace=False)

    def _try(self, example: Example, device: str) -> None:
        try:
            call = replace(self.call, kwargs=example.value(dict(self.arguments)))
        except Rejected as error:
            self.rejection = str(error)
            hypothesis.reject()
        with _no_new_parameters():
            finding = check_call(call, device, backward=self.backward, mode=self.mode)
        if finding.status is Status.PASSED and not finding.comparisons:
            pytest.fail("nothing was compared: return the tensors to compare", pytrace=False)
        elif finding.status is Status.PASSED:
            self.passed += 1
        elif finding.message.startswith(REJECTED):
            self.rejection = finding.message
            hypothesis.reject()
        elif finding.status is Status.INCOMPARABLE:
            self.excuse = finding.message
        else:
            self.smallest = Checked(call, finding, device, self.backward, self.mode)
            raise _Mismatch


@contextlib.contextmanager
def _no_new_parameters() -> Iterator[None]:
    """A module made in the test would have other weights on each side."""
    made: list[str] = []
    hook = torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda owner, name, parameter: made.append(type(owner).__name__)
    )
    with hook:
        yield
    if made:
        pytest.fail(f"pass the {made[0]} to the test as an argument: module({made[0]}, ...)", pytrace=False)
