"""The CPU control: which new failures to rerun without the accelerator, and what their results prove."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from typing import Literal

from msgspec.structs import replace

from nightrig.judge.attempts import AttemptLog
from nightrig.judge.outcomes import fold_tests
from nightrig.judge.triage import classify, signature
from nightrig.values.events import Check, Crash
from nightrig.values.lock import Lock
from nightrig.values.result import CHECK_PREFIX, FAILING, PASSING, Group, JobResult, TestResult
from nightrig.values.rules import Rules

_Claim = Literal["", "fails on CPU too", "only on the device"]


def candidates(job: JobResult, lock: Lock, per_group: int) -> tuple[str, ...]:
    """CPU-side ids of a few new failures of each group. Groups take turns, in case time runs out."""
    if lock.device.type == "cpu":
        return ()
    ran = {test.id for test in job.tests if test.status == "new" and test.outcome != "not_run"}
    picks = [
        [test for test in group.tests[: group.new] if test in ran and not test.startswith(CHECK_PREFIX)][
            :per_group
        ]
        for group in job.groups
    ]
    turns = filter(None, chain.from_iterable(zip_longest(*picks)))
    return tuple(dict.fromkeys(cpu_id(test, lock.device.type) for test in turns))


def cpu_id(test_id: str, device_type: str) -> str:
    """`TestOpsPRIVATEUSE1::test_add_npu_float32` is `TestOpsCPU::test_add_cpu_float32` on the CPU."""
    device = re.escape(device_type)
    name, bracket, parameters = test_id.partition("[")
    if "::" not in name:
        return test_id
    name, generic = re.subn(rf"(?:PRIVATEUSE1|{device.upper()})(?=::[^:]*$)", "CPU", name)
    # A generic test has its device after its own name, which may hold the same word.
    name = re.sub(rf"(::[^:]*)_{device}(?={'_[^:]*$|' if generic else ''}$)", r"\1_cpu", name)
    return name + bracket + re.sub(rf"(?<![^\W_]){device}(?::\d+)?(?![^\W_])", "cpu", parameters)


def with_control(
    groups: tuple[Group, ...], controls: Sequence[AttemptLog], lock: Lock, rules: Rules
) -> tuple[Group, ...]:
    sound = [attempt for attempt in controls if not attempt.all(Check)]
    results = {test.id: test for test in fold_tests(sound)}
    if not results:
        return groups
    crashes = {crash.name: crash for attempt in sound for crash in attempt.all(Crash)}
    judged = []
    for group in groups:
        reruns = (results.get(cpu_id(test, lock.device.type)) for test in group.tests[: group.new])
        ran = [
            test
            for test in reruns
            if test
            and test.outcome not in ("skipped", "not_run", "timeout")
            and (test.ran or test.outcome in FAILING)
        ]
        claims = {_claim(group, test, crashes, rules) for test in ran}
        judged.append(replace(group, control=claims.pop()) if len(claims) == 1 else group)
    return tuple(judged)


def _claim(group: Group, rerun: TestResult, crashes: Mapping[str, Crash], rules: Rules) -> _Claim:
    """A rerun that fails in another way, such as for want of the hidden device, proves nothing."""
    if rerun.outcome in PASSING:
        return "only on the device"
    if rerun.outcome in ("flaky", "xfailed"):
        return ""
    same_cause = group.cause and classify(rerun, crashes, rules)[0].name == group.cause
    return "fails on CPU too" if same_cause or signature(rerun, crashes.values()) == group.signature else ""
