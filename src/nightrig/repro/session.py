"""Opens a recorded job and a runtime for it, and shows the user what will run before it does."""

import shlex
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
from msgspec.structs import replace

from nightrig.config.jobs import host_arch
from nightrig.config.project import Project
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow.executor import Executor, effective_suite
from nightrig.flow.stored_run import StoredRun
from nightrig.flow.stores import is_known_store
from nightrig.judge.changes import between, differences
from nightrig.report.findings import change_text
from nightrig.report.progress import Progress
from nightrig.report.text import counted, label
from nightrig.repro import trust
from nightrig.repro.recorded import RecordedJob, RunSources
from nightrig.runtime import AUTO, open_runtime, runtime_class, runtime_for_repro
from nightrig.runtime.base import Runtime
from nightrig.values.base import Say
from nightrig.values.device import Device
from nightrig.values.events import Event, Facts
from nightrig.values.lock import Lock, Tree
from nightrig.values.result import Change, JobResult

_CPU_ADVICE = "`nightrig repro --device cpu` runs the job's tests on this host's processor instead"


@dataclass(frozen=True, kw_only=True)
class RecordedRequest:
    """The arguments that `repro`, `bisect` and `debug` share."""

    run: str
    job: str = ""
    runtime: str = ""
    store: str = ""
    trust: bool = False

    def locations(self) -> list[str]:
        """Returns each argument that may name a run whose code will be executed."""
        return [self.run]


class Session:
    """One command's access to a recorded job: the job, its stores, and this host's settings for it."""

    def __init__(
        self, project: Project, request: RecordedRequest, is_wanted: Callable[[JobResult], bool], say: Say
    ) -> None:
        """`is_wanted` chooses among the run's jobs, if the request names none."""
        run = StoredRun.open(request.run, project.host())
        self.recorded = RecordedJob.choose(run, request.job, is_wanted)
        foreign = (trust.is_foreign(each, project.host()) for each in request.locations())
        self._is_untrusted = not request.trust and any(foreign)
        self.project = trust.RestrictedProject(project) if self._is_untrusted else project
        plan = self.recorded.plan
        if self._is_untrusted and not is_known_store(project.host(), plan.store):
            plan = replace(plan, store="")  # Do not use this host's keys on a store of their choice.
        self.sources = RunSources(self.project, run, plan, request.store, say)
        self._requested_runtime = request.runtime

    def open_runtime(self, lock: Lock, *, needs_device: bool = True) -> list[Change]:
        """Opens the runtime, prints what the lock will execute, and returns what differs from the record.

        It raises InfrastructureError if this host cannot run the lock at all. Call it before `on_signals`,
        since it may ask the user a question.
        """
        self._runtime = self._choose_runtime()
        self._runtime.sweep()
        executor = self.executor(Progress(()), threading.Event())
        changes = _show(executor, self.recorded, lock, needs_device)
        if self._is_untrusted:
            executor.progress.say(trust.UNTRUSTED_NOTE)
            if not (self._runtime.contained or self._requested_runtime):
                trust.confirm_without_container()
        return changes

    def executor(self, progress: Progress, cancel: threading.Event) -> Executor:
        """Returns an executor for the runtime that `open_runtime` opened."""
        return Executor(self.project, self.sources.cache, self._runtime, progress, cancel)

    def _choose_runtime(self) -> Runtime:
        """Opens the requested runtime, or else the recorded one. Someone else's run prefers a container."""
        name = self._requested_runtime or runtime_for_repro(self.recorded.runtime)
        is_our_choice = not self._requested_runtime and name != AUTO
        if is_our_choice and self._is_untrusted and not runtime_class(name).contained:
            name = AUTO
        try:
            return open_runtime(name, self.project.host(), self.sources.cache)
        except InfrastructureError as error:
            if self._requested_runtime:
                raise
            raise InfrastructureError(
                f"the job ran in a container, and {error}\n"
                "With --runtime local, it runs with the same packages on this host's own system"
            ) from None


def _show(executor: Executor, recorded: RecordedJob, lock: Lock, needs_device: bool) -> list[Change]:
    """Prints what the lock will execute, and returns how this differs from the recorded run."""
    then, now = recorded.result.facts, {"runtime": executor.runtime.name}
    if needs_device:
        now["driver"] = _require_device(executor, lock)
    changes = [
        Change(name, then[name], now[name]) for name in now if name in then and then[name] != now[name]
    ]
    changes += between(recorded.lock, lock)
    entries = list(_job_entries(lock))
    if executor.runtime.contained:
        entries = [*_image_entries(lock, executor.project), *entries]
    else:
        changes = [change for change in changes if not change.name.startswith("base image")]
    lines = [
        *difference_lines(changes),
        f"{lock.job}, as run {recorded.plan.id} locked it:",
        # A command is never shortened, since its end could hide anything.
        *(f"  {name:<9}{label(text, 100 * len(text))}" for name, text in entries if text),
        *executor.runtime.notes,
    ]
    executor.progress.say(executor.mask.text("\n".join(lines)))
    return changes


def differences_inside(recorded: RecordedJob, events: Iterable[Event], shown: list[Change]) -> list[Change]:
    """Returns the differences that only the running job sees, such as a package that its `setup` installs."""
    then, now = _facts(recorded.events), _facts(events)
    if not (then and now):
        return []
    known = {change.name for change in shown if change.name != "python"}
    changes = differences(then.facts | then.packages, now.facts | now.packages)
    return [change for change in changes if change.name not in known]


def difference_lines(changes: Iterable[Change]) -> list[str]:
    """Returns the changes under a heading, or no line if there are none."""
    lines = [f"  {change_text(change)}" for change in changes]
    return ["Not the same as in the recorded run:", *lines] if lines else []


def _facts(events: Iterable[Event]) -> Facts | None:
    """Returns the first attempt's facts. The name of the device arrives later, in an event of its own."""
    found = [event for event in events if isinstance(event, Facts)]
    if not found:
        return None
    facts = {name: fact for event in reversed(found) for name, fact in event.facts.items()}
    return Facts(facts, found[0].packages)


def _require_device(executor: Executor, lock: Lock) -> str:
    """Returns the driver's version, after checking that this host has the lock's architecture and device."""
    arch = lock.settings["arch"]
    if not executor.runtime.schedules and arch != host_arch():
        raise InfrastructureError(f"the job ran on {arch}, and this host is {host_arch()}. {_CPU_ADVICE}")
    try:
        return "" if lock.device.type == "cpu" else executor.require(lock.settings)
    except (ConfigError, InfrastructureError) as error:
        raise InfrastructureError(f"{error}\n{_CPU_ADVICE}") from None


def _image_entries(lock: Lock, project: Project) -> Iterator[tuple[str, str]]:
    """Yields what the image is made of. The Dockerfile is left out if it is this host's default one."""
    pinned = f" ({lock.base_digest.rpartition(':')[2][:12]})" if lock.base_digest else ""
    yield "image", lock.image or f"built on {lock.base_image}{pinned}"
    yield "system", " ".join((*lock.device.system, *effective_suite(lock).system))
    if lock.template != project.template(Device().template):
        yield from (("template", line) for line in lock.template.splitlines())


def _job_entries(lock: Lock) -> Iterator[tuple[str, str]]:
    """Yields what the job installs and runs, as pairs of a heading and a text."""
    suite, device = effective_suite(lock), lock.device
    packages = counted(len(lock.packages), "package")
    if lock.torch:
        packages += f" with torch {lock.torch}"
    if hosts := sorted({urlsplit(wheel.url).netloc for wheel in lock.wheels if wheel.url}):
        packages += f", from {', '.join(hosts)}"
    yield "packages", packages
    yield "source", _tree_text(lock.source)
    yield "backend", _tree_text(lock.backend_source)
    if device.backend and lock.backend_source:
        yield "build", device.backend.build
    yield "activate", " ".join(device.activate)
    yield "toolkit", device.toolkit
    for key, text in msgspec.structs.asdict(device.contract).items():
        yield from (("contract", f"{key}: {line}") for line in text.splitlines())
    yield "env", shlex.join(f"{name}={value}" for name, value in (device.env | suite.env).items() if value)
    yield from (("setup", command) for command in suite.setup)
    for runner, arguments in (("pytest", suite.pytest), ("unittest", suite.unittest)):
        if arguments is not None:
            yield "tests", shlex.join([runner, *arguments])
    for name, command in (suite.commands or {}).items():
        yield "command", f"{name}: {command if isinstance(command, str) else command.run}"


def _tree_text(tree: Tree | None) -> str:
    if tree is None:
        return ""
    patched = ", patched" if tree.patches else ""
    return f"{tree.url or 'an archived folder'} ({(tree.commit or tree.sha256)[:12]}{patched})"
