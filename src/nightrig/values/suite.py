"""Defines a suite, `pipelines/NAME.yaml`."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from nightrig.values.base import Seconds, Value, doc

SYSTEM_PACKAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+:=~-]*")

Env = dict[str, str | None]
"""None unsets a variable."""

_NOT_FOR_BUILDS = re.compile(
    r"NIGHTRIG_.*|TORCH_DEVICE_BACKEND_AUTOLOAD|HOME|VIRTUAL_ENV|PYTHON(HOME|DONTWRITEBYTECODE|PYCACHEPREFIX)"
)


def build_variables(env: Env) -> Env:
    """Returns the variables of `env` that builds get: all but nightrig's own, and those that it sets."""
    return {
        name: value
        for name, value in env.items()
        if name.isidentifier() and name.isascii() and not _NOT_FOR_BUILDS.fullmatch(name)
    }


class Source(Value, frozen=True):
    git: Annotated[str, doc("A repository's URL.")] = ""
    ref: Annotated[
        str, doc("A branch, tag or commit; `torch` and `backend` are the commits of those two.")
    ] = ""
    pypi: Annotated[str, doc("A requirement whose source archive holds the tests.")] = ""
    path: Annotated[str, doc("A folder, relative to matrix.yaml.")] = ""
    only: Annotated[tuple[str, ...], doc("Take just these files and folders of the source.")] = ()
    patches: Annotated[tuple[str, ...], doc("Patch files, relative to matrix.yaml, applied in order.")] = ()
    submodules: Annotated[bool, doc("Also fetch the submodules of a git source.")] = False


class Timeouts(Value, frozen=True):
    test: Annotated[Seconds, doc("For one test, with its set-up and teardown.")] = 1800
    startup: Annotated[Seconds, doc("For a runner to start and collect its tests.")] = 1800
    job: Annotated[Seconds, doc("For all the tests of a job, or of one shard.")] = 86400


class Command(Value, frozen=True):
    run: Annotated[str, doc("A bash command. It passes if it exits 0.")]
    junit: Annotated[
        str, doc("A path or glob of the JUnit files that it writes. Their cases become tests.")
    ] = ""
    expect: Annotated[tuple[str, ...], doc("Regular expressions that its output must match.")] = ()


class Variation(Value, frozen=True):
    """Says what a suite changes on one device. `system`, `install` and `env` add; the others replace."""

    system: tuple[str, ...] = ()
    install: tuple[str, ...] = ()
    env: Env = {}
    pytest: tuple[str, ...] | None = None
    unittest: tuple[str, ...] | None = None
    commands: dict[str, str | Command] | None = None
    expect: tuple[str, ...] | None = None
    min_tests: Annotated[int, Meta(ge=0)] | None = None
    min_device_tests: Annotated[int, Meta(ge=0)] | None = None


class Suite(Value, frozen=True):
    extends: Annotated[str, doc("Another suite, whose settings this one starts from.")] = ""
    description: str = ""
    source: Source | None = None
    system: Annotated[tuple[str, ...], doc("System packages, such as libgl or libsndfile.")] = ()
    install: Annotated[tuple[str, ...], doc("Requirements, `-r FILE`, or `.` for the source.")] = ()
    override: Annotated[
        tuple[str, ...], doc("Requirements that replace the suite's own version limits.")
    ] = ()
    setup: Annotated[tuple[str, ...], doc("Bash commands that run in the job before its tests.")] = ()
    cwd: Annotated[str, doc("The working directory, relative to the source.")] = "."
    env: Annotated[Env, doc("Environment variables; null unsets one.")] = {}
    pytest: Annotated[tuple[str, ...] | None, doc("Arguments for pytest.")] = None
    unittest: Annotated[tuple[str, ...] | None, doc("unittest files, and -k patterns.")] = None
    commands: Annotated[dict[str, str | Command] | None, doc("Named bash commands, each one test.")] = None
    expect: Annotated[tuple[str, ...], doc("Regular expressions that the job's output must match.")] = ()
    timeout: Timeouts = Timeouts()
    retries: Annotated[int, Meta(ge=0, le=100), doc("Further tries of a failed test.")] = 0
    fail_on_flaky: Annotated[bool, doc("Fail the job if a test passes only on a retry.")] = False
    max_crashes: Annotated[int, Meta(ge=1), doc("Consecutive crashes after which the rest is not run.")] = 10
    min_tests: Annotated[int, Meta(ge=0), doc("Fewer executed tests fail the job.")] = 1
    min_device_tests: Annotated[
        int, Meta(ge=0), doc("An accelerator job fails if fewer tests than this pass on the device.")
    ] = 0
    baseline: Annotated[str, doc("Known failures, relative to matrix.yaml.")] = ""
    uses_device: Annotated[bool, doc("Fail an accelerator job that never touches the device.")] = True
    devices: Annotated[int, Meta(ge=1), doc("Chips for the job, or for each shard.")] = 1
    uses_collectives: Annotated[
        bool | None,
        doc(
            "On an accelerator, fail a test that skips for too few chips, falls back to gloo or passes with "
            "a crashed rank. By default this is on if `devices` is 2 or more."
        ),
    ] = None
    shards: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | Literal["auto"], doc("Split the tests over this many leases.")
    ] = 1
    by_device: Annotated[
        dict[str, Variation],
        doc(
            "Changes for a profile, or for `accelerator`. `system`, `install` and `env` add; others replace."
        ),
    ] = {}
