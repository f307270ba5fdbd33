"""Chooses new failures to rerun on the CPU (the CPU control), and says what their results show."""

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
    """Returns the CPU ids of a few new failures of each group. Groups take turns, in case time runs out."""
    if lock.device.type == "cpu":
        return ()
    new = {test.id for test in job.tests if test.status == "new" and test.outcome != "not_run"}
    rerunnable = {test for test in new if not test.startswith(CHECK_PREFIX)}
    picks = [[test for test in group.tests if test in rerunnable][:per_group] for group in job.groups]
    turns = filter(None, chain.from_iterable(zip_longest(*picks)))
    return tuple(dict.fromkeys(cpu_id(test, lock.device.type) for test in turns))


def cpu_id(test_id: str, device_type: str) -> str:
    """Returns the test's id on the CPU, such as `TestOpsCPU::test_add_cpu` for `TestOpsNPU::test_add_npu`."""
    device = re.escape(device_type)
    name, bracket, parameters = test_id.partition("[")
    if "::" not in name:
        return test_id
    name, generic = re.subn(rf"(?:PRIVATEUSE1|{device.upper()})(?=::[^:]*$)", "CPU", name)
    # In PyTorch's device-generic tests, a dtype may follow the device. Only the last mention is the device.
    ending = "(?:_[^:]*)?$" if generic else "$"
    name = re.sub(rf"(::[^:]*)_{device}(?={ending})", r"\1_cpu", name)
    return name + bracket + re.sub(rf"(?<![^\W_]){device}(?::\d+)?(?![^\W_])", "cpu", parameters)


def with_control(
    groups: tuple[Group, ...], controls: Sequence[AttemptLog], lock: Lock, rules: Rules
) -> tuple[Group, ...]:
    """Returns the groups, each with what the reruns of its tests on the CPU agree on."""
    usable = [attempt for attempt in controls if not attempt.all(Check)]
    results = {test.id: test for test in fold_tests(usable)}
    if not results:
        return groups
    crashes = {crash.name: crash for attempt in usable for crash in attempt.all(Crash)}
    judged = []
    for group in groups:
        reruns = (results.get(cpu_id(test, lock.device.type)) for test in group.tests[: group.new])
        claims = {_claim(group, test, crashes, rules) for test in reruns if test and _is_conclusive(test)}
        judged.append(replace(group, control=claims.pop()) if len(claims) == 1 else group)
    return tuple(judged)


def _is_conclusive(rerun: TestResult) -> bool:
    return rerun.outcome not in ("skipped", "not_run", "timeout") and (rerun.ran or rerun.outcome in FAILING)


def _claim(group: Group, rerun: TestResult, crashes: Mapping[str, Crash], rules: Rules) -> _Claim:
    """Returns what one rerun shows. One that fails in another way may only be missing the hidden device."""
    if rerun.outcome in PASSING:
        return "only on the device"
    if rerun.outcome in ("flaky", "xfailed"):
        return ""
    same_cause = group.cause and classify(rerun, crashes, rules)[0].name == group.cause
    return "fails on CPU too" if same_cause or signature(rerun, crashes.values()) == group.signature else ""
