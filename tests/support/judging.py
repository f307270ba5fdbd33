"""Builds events and locks for tests of the judge."""

import datetime

from nightrig.judge import judge_job
from nightrig.judge.baselines.reading import parse_baseline
from nightrig.judge.triage import load_rules
from nightrig.values.attempt import Shard
from nightrig.values.device import Device
from nightrig.values.events import Begin, Collected, End, Exit, Result
from nightrig.values.lock import Lock
from nightrig.values.suite import Suite

TODAY = datetime.date(2026, 6, 15)
ENDED, EXITED = End(device_used=True), Exit()


def lock_of(device="cpu", settings=None, **suite):
    axes = {"device": device, "torch": "nightly", "suite": "smoke", **(settings or {})}
    return Lock(
        job="-".join(axes.values()),
        axes=axes,
        settings={"python": "3.11", "arch": "x86_64", **axes},
        suite=Suite(pytest=(), **suite),
        device=Device(type=device),
        torch="2.13.0",
    )


def attempt(outcomes, *extra, name="a1", shards=(), total=None, digest="d", end=ENDED, exit=EXITED, **begin):
    """`outcomes` gives each collected test an outcome, a Result, a list of tries, or None for no result."""
    tries = [
        each if isinstance(each, Result) else Result(test, each, message=f"ValueError: {each}")
        for test, given in outcomes.items()
        for each in (given if isinstance(given, list) else [given])
        if each
    ]
    events = [
        Begin(attempt=name, shards=tuple(Shard(*shard) for shard in shards), **begin),
        Collected(tuple(outcomes), len(outcomes) if total is None else total, digest),
        *tries,
        *extra,
        end,
        exit,
    ]
    return [event for event in events if event is not None]


def judged(events, lock=None, baseline=None, **options):
    lock = lock or lock_of()
    known = parse_baseline(baseline.encode(), "baseline.yaml") if baseline else None
    return judge_job(
        lock.job, lock.axes, lock, events, baseline=known, rules=load_rules(None), today=TODAY, **options
    )


def outcomes(job):
    return {test.id: test.outcome for test in job.tests}


def statuses(job):
    return {test.id: test.status for test in job.tests if test.status}
