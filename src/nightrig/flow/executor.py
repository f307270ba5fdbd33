"""Runs one attempt at a lock: leases chips, starts the runtime, shows its events, and seals its output."""

import contextlib
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.concurrency import stop_reason
from nightrig.config.project import Project
from nightrig.devices import discovery
from nightrig.devices.leases import Leases
from nightrig.devices.ports import reserve_ports
from nightrig.errors import Cancelled, ConfigError, NightrigError
from nightrig.flow.job_folder import JobFolder, untrusted
from nightrig.masking import Mask
from nightrig.prepare.variables import secret_values
from nightrig.report.progress import Progress
from nightrig.runtime.base import Detached, Runtime, fill_inbox
from nightrig.templates import device_for, suite_for
from nightrig.values.attempt import Attempt, AttemptExit, Order, Prepared, Selection
from nightrig.values.device import Access, Contract, Device
from nightrig.values.events import Begin, Exit, Table, parse_events
from nightrig.values.job import Axes
from nightrig.values.lock import Lock
from nightrig.values.suite import Command, Suite


def effective_suite(lock: Lock, on_cpu: bool = False) -> Suite:
    """Returns the lock's suite with the settings for its device, or for the CPU, filled in."""
    if on_cpu:
        return suite_for(lock.suite, "cpu", lock.settings | {"device": "cpu"})
    return suite_for(lock.suite, lock.device.type, lock.settings)


class Executor:
    """Runs attempts on this host with one runtime. All jobs of a command share it."""

    def __init__(
        self,
        project: Project,
        cache: Cache,
        runtime: Runtime,
        progress: Progress,
        cancel: threading.Event,
        device_ids: tuple[str, ...] = (),
    ) -> None:
        self.project = project
        self.host = project.host()
        self.cache = cache
        self.runtime = runtime
        self.progress = progress
        self.cancel = cancel
        self.mask = Mask(secret_values(self.host))
        self._device_ids = device_ids or None

    def require(self, settings: Axes) -> str:
        """Returns the driver's version. Raises InfrastructureError if this host cannot run such a job."""
        if not self._leases_chips(settings):
            return ""
        name, driver, profile = settings["device"], settings.get("driver", ""), self._profile(settings)
        return discovery.require(
            name, profile, driver, self._device_ids, containers=self.runtime.contained
        ).driver

    def chips(self, settings: Axes) -> int:
        """Returns how many chips this run may lease. It is 0 if listing them fails: `require` says why."""
        try:
            return len(self._leases(settings).usable()) if self._leases_chips(settings) else 0
        except NightrigError:
            return 0

    def prepare(self, lock: Lock) -> Prepared:
        return self.runtime.prepare(lock, partial(self.step, lock.job), self.cancel)

    def step(self, job: str, text: str) -> None:
        """Shows what the job is doing now, with secrets masked."""
        self.progress.step(job, self.mask.text(text))

    def order(self, lock: Lock, name: str, selection: Selection, on_cpu: bool = False) -> Order:
        """Returns all that the agent is told for one attempt.

        `on_cpu` keeps the lock's packages, hides the accelerator, and takes the suite's CPU settings.
        """
        suite, device, cores = effective_suite(lock, on_cpu), lock.device, self.host.cores
        if self.mask and not cores.with_secrets:
            cores = replace(cores, keep="none")
        commands = {
            key: Command(command) if isinstance(command, str) else command
            for key, command in (suite.commands or {}).items()
        }
        torch_wheels = (wheel for wheel in lock.wheels if wheel.layer == "torch" and not wheel.built)
        uses_collectives = suite.devices > 1 if suite.uses_collectives is None else suite.uses_collectives
        return Order(
            attempt=name,
            pytest=suite.pytest,
            unittest=suite.unittest,
            commands=None if suite.commands is None else commands,
            setup=suite.setup,
            cwd=suite.cwd,
            env=device.env | suite.env | (device.cpu_env if on_cpu else {}),
            expect=suite.expect,
            timeout=suite.timeout,
            retries=suite.retries,
            max_crashes=suite.max_crashes,
            selection=selection,
            seed=lock.seed,
            torch=lock.torch,
            constraints=tuple(f"{wheel.name}=={wheel.version}" for wheel in torch_wheels),
            device="cpu" if on_cpu else device.type,
            backend=device.backend.module if device.backend and not on_cpu else "",
            contract=Contract() if on_cpu else device.contract,
            toolkit=device.toolkit,
            log_variable=device.log_variable,
            fatal=() if on_cpu else device.fatal,
            uses_collectives=uses_collectives and not on_cpu and device.type != "cpu",
            cores=cores,
        )

    def run(
        self,
        prepared: Prepared,
        order: Order,
        folder: JobFolder,
        run: str,
        *,
        control: bool = False,
        previous: Sequence[Table] = (),
        inputs: Sequence[Path] = (),
        stop: threading.Event | None = None,
        claims: str = "",
    ) -> AttemptExit:
        """Leases chips, runs the attempt and seals it. A failure is in the sealed events, and is not raised.

        The agent receives the `previous` night's tables and the files `inputs`, which are moved.
        `stop` ends this attempt. It must also be set by the executor's own `cancel`.
        `claims` is the folder through which the job's shards share their tests.
        """
        lock, stop = prepared.lock, stop or self.cancel
        begin = Begin(
            attempt=order.attempt,
            purpose="control" if control else "tests",
            shards=order.selection.shards,
            fingerprint=lock.fingerprint(),
            notes=(*self.runtime.notes, *prepared.notes),
        )
        with contextlib.ExitStack() as held:
            try:
                attempt, facts = self._lease(Attempt(run, lock, order, claims=claims), held, stop)
                ports = held.enter_context(self._ports(attempt))
            except NightrigError as error:
                folder.begin(replace(begin, time=time.time()))
                ending = AttemptExit(error="" if isinstance(error, Cancelled) else str(error))
            else:
                order = replace(order, env=ports | order.env)
                attempt = replace(attempt, order=order)
                notes = (*begin.notes, *self._host_warnings(attempt))
                begin = replace(begin, time=time.time(), facts=facts, notes=notes)
                self.progress.event(lock.job, begin)
                outbox = folder.begin(begin)
                unmasked = replace(order, selection=self.mask.unmask_ids(order.selection))
                inbox = held.enter_context(_inbox(unmasked, previous, inputs))
                held.enter_context(self._showing_events(lock.job, outbox))
                say = partial(self.step, lock.job)
                try:
                    ending = self.runtime.run(attempt, prepared, inbox, outbox, say, stop)
                except ConfigError as error:
                    ending = AttemptExit(error=str(error))
        self._seal(folder, order.attempt, ending, stop)
        return ending

    def rejoin(self, lock: Lock, name: str, outbox: Path, folder: JobFolder, run: str) -> bool:
        """Follows an attempt that outlived its orchestrator, and seals it. Returns False if it is gone."""
        if not isinstance(self.runtime, Detached):
            return False
        attempt = Attempt(run, lock, Order(attempt=name))
        with self._showing_events(lock.job, outbox):
            ending = self.runtime.rejoin(attempt, outbox, partial(self.step, lock.job), self.cancel)
        if ending:
            self._seal(folder, name, ending, self.cancel)
        return ending is not None

    def _seal(self, folder: JobFolder, name: str, ending: AttemptExit, stop: threading.Event) -> None:
        is_set, reason = stop.is_set(), stop_reason(stop)
        folder.seal(
            name, Exit(time.time(), ending.error, ending.out_of_memory, is_set and not reason, reason)
        )

    def _profile(self, settings: Axes) -> Device:
        """Returns this host's own profile of a job's device. Nodes and mounts never come from a lock."""
        profile = self.project.device(settings["device"])
        return device_for(profile, profile.axes | settings)

    def _ports(self, attempt: Attempt) -> contextlib.AbstractContextManager[dict[str, str]]:
        """Reserves the attempt's ports on this host. A pod has its own network, so the defaults are free."""
        if self.runtime.schedules:
            return contextlib.nullcontext({"MASTER_PORT": "29500"})
        return reserve_ports(attempt.access.port_variable)

    def _host_warnings(self, attempt: Attempt) -> list[str]:
        if not (attempt.chips and self.runtime.contained):
            return []
        found = discovery.container_warnings(attempt.lock.settings["device"], attempt.access)
        return [f"{detail}. {fix}" for detail, fix in found]

    def _leases_chips(self, settings: Axes) -> bool:
        return not self.runtime.schedules and self._profile(settings).type != "cpu"

    def _leases(self, settings: Axes) -> Leases:
        return Leases(settings["device"], self._profile(settings).host, self._device_ids)

    def _lease(
        self, attempt: Attempt, held: contextlib.ExitStack, stop: threading.Event
    ) -> tuple[Attempt, dict[str, str]]:
        """Returns the attempt with its chips, which `held` releases, and the facts of this host."""
        lock, settings = attempt.lock, attempt.lock.settings
        facts = {"runtime": self.runtime.name, "arch": settings["arch"]}
        if stop.is_set():
            raise Cancelled
        if lock.device.type == "cpu":
            return attempt, facts
        access = self._profile(settings).host
        if attempt.order.device == "cpu":
            # It gets no chip, but the backend's libraries may still need the driver's libraries to load.
            mounts = tuple(filter(os.path.exists, access.mounts))
            libraries = Access(mounts=mounts, optional_mounts=access.optional_mounts)
            return replace(attempt, access=libraries), facts
        attempt = replace(attempt, access=access, devices=lock.suite.devices)
        if self.runtime.schedules:
            return attempt, facts
        facts["driver"] = self.require(settings)
        lease = self._leases(settings).hold(attempt.devices, stop, partial(self.step, lock.job))
        chips = held.enter_context(lease)
        facts["chips"] = ",".join(chips)
        return replace(attempt, chips=chips), {name: fact for name, fact in facts.items() if fact}

    @contextlib.contextmanager
    def _showing_events(self, job: str, outbox: Path) -> Iterator[None]:
        """Shows each event as the agent appends it."""
        ended = threading.Event()

        def show_from(offset: int) -> int:
            with untrusted(outbox / "events.jsonl") as file:
                if file:
                    file.seek(offset)
                for line in file or ():
                    if line.endswith(b"\n"):
                        offset += len(line)
                        for event in parse_events([line]):
                            self.progress.event(job, self.mask.event(event))
            return offset

        def watch() -> None:
            offset = 0
            while not ended.wait(0.2):
                offset = show_from(offset)
            show_from(offset)

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


@contextlib.contextmanager
def _inbox(order: Order, previous: Sequence[Table], inputs: Sequence[Path]) -> Iterator[Path]:
    """Yields a temporary folder with the input of one attempt."""
    with tempfile.TemporaryDirectory(prefix="nightrig-in-") as name:
        inbox = Path(name)
        fill_inbox(inbox, order)
        for file in inputs:
            shutil.move(file, inbox)
        (inbox / "previous").mkdir()
        for number, table in enumerate(previous):
            (inbox / "previous" / f"{number}.table.json").write_bytes(msgspec.json.encode(table))
        yield inbox
