"""What the user is told before a recorded lock runs: what cannot be the same, and what it will execute."""

import shlex
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from nightrig.config.jobs import host_arch
from nightrig.config.project import Project
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.flow.executor import Executor, effective_suite
from nightrig.judge.changes import between, differences
from nightrig.report.text import counted, label
from nightrig.repro.recorded import Recorded
from nightrig.values.device import Device
from nightrig.values.events import Event, Facts
from nightrig.values.lock import Lock, Tree
from nightrig.values.result import Change

_ON_CPU = "`nightrig repro --device cpu` runs the job's tests on this host's processor instead"
_WHOLE = 100_000
"""A command is never cut short, since its end could hide anything."""


def announce(executor: Executor, recorded: Recorded, lock: Lock, *, on_device: bool = True) -> list[Change]:
    """Returns what differs. Raises if this host cannot run the lock at all."""
    then, now = recorded.result.facts, {"runtime": executor.runtime.name}
    if on_device:
        now["driver"] = _driver(executor, lock)
    changes = [
        *(Change(name, then[name], now[name]) for name in now if then.get(name, now[name]) != now[name]),
        *between(recorded.lock, lock),
    ]
    if not executor.runtime.contained:
        changes = [change for change in changes if not change.name.startswith("base image")]
    lines = [
        *section("Not the same as in the recorded run:", map(change_text, changes)),
        *section(f"{lock.job}, as run {recorded.plan.id} locked it:", _contents(lock, executor)),
    ]
    executor.progress.say(executor.mask.text("\n".join([*lines, *executor.runtime.notes])))
    return changes


def found_inside(recorded: Recorded, events: Iterable[Event], known: list[Change]) -> list[Change]:
    """Differences that only the running job can see, such as its Python or what its set-up installed."""
    then, now = _facts(recorded.events), _facts(events)
    if not (then and now):
        return []
    told = {change.name for change in known if change.name != "python"}
    changes = differences(then.facts | then.packages, now.facts | now.packages)
    return [change for change in changes if change.name not in told]


def change_text(change: Change) -> str:
    return label(f"{change.name}: {change.before or '(none)'} -> {change.after or '(none)'}")


def section(title: str, lines: Iterable[str]) -> list[str]:
    body = [f"  {line}" for line in lines]
    return [title, *body] if body else []


def _facts(events: Iterable[Event]) -> Facts | None:
    return next((event for event in events if isinstance(event, Facts)), None)


def _driver(executor: Executor, lock: Lock) -> str:
    if not executor.runtime.schedules and lock.settings["arch"] != host_arch():
        arch = lock.settings["arch"]
        raise InfrastructureError(f"the job ran on {arch}, and this host is {host_arch()}. {_ON_CPU}")
    try:
        return "" if lock.device.type == "cpu" else executor.require(lock.settings)
    except (ConfigError, InfrastructureError) as error:
        raise InfrastructureError(f"{error}\n{_ON_CPU}") from None


def _contents(lock: Lock, executor: Executor) -> Iterator[str]:
    image = _image(lock, executor.project) if executor.runtime.contained else ()
    for name, text in (*image, *_entries(lock)):
        if text:
            yield f"{name:<9}{label(text, _WHOLE)}"


def _image(lock: Lock, project: Project) -> Iterator[tuple[str, str]]:
    """The Dockerfile is shown unless it is this host's default one."""
    pinned = f" ({lock.base_digest.rpartition(':')[2][:12]})" if lock.base_digest else ""
    yield "image", lock.image or f"built on {lock.base_image}{pinned}"
    yield "system", " ".join((*lock.device.system, *effective_suite(lock).system))
    if lock.template != project.template(Device().template):
        yield from (("template", line) for line in lock.template.splitlines())


def _entries(lock: Lock) -> Iterator[tuple[str, str]]:
    suite, device = effective_suite(lock), lock.device
    hosts = sorted({urlsplit(wheel.url).netloc for wheel in lock.wheels if wheel.url})
    packages = counted(len(lock.packages), "package") + (f" with torch {lock.torch}" if lock.torch else "")
    yield "packages", packages + (f", from {', '.join(hosts)}" if hosts else "")
    yield "source", _tree(lock.source)
    yield "backend", _tree(lock.backend_source)
    yield "build", device.backend.build if device.backend and lock.backend_source else ""
    yield "activate", " ".join(device.activate)
    yield "toolkit", device.toolkit
    yield "env", shlex.join(f"{name}={value}" for name, value in (device.env | suite.env).items() if value)
    yield from (("setup", command) for command in suite.setup)
    for runner, arguments in (("pytest", suite.pytest), ("unittest", suite.unittest)):
        yield "tests", "" if arguments is None else shlex.join([runner, *arguments])
    for name, command in (suite.commands or {}).items():
        yield "command", f"{name}: {command if isinstance(command, str) else command.run}"


def _tree(tree: Tree | None) -> str:
    if tree is None:
        return ""
    patched = ", patched" if tree.patches else ""
    return f"{tree.url or 'an archived folder'} ({(tree.commit or tree.sha256)[:12]}{patched})"
