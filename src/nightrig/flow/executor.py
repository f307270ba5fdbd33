"""Runs one attempt at a lock. Shards, resume, the CPU control, repro and bisect all come here."""

import contextlib
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.config.project import Project
from nightrig.devices import discovery
from nightrig.devices.leases import Leases
from nightrig.errors import Cancelled, ConfigError, NightrigError
from nightrig.flow.job_folder import JobFolder, untrusted
from nightrig.masking import Mask
from nightrig.prepare.variables import secret_values
from nightrig.report.progress import Progress
from nightrig.runtime.base import Detached, Runtime, fill_inbox
from nightrig.templates import device_for, suite_for
from nightrig.values.attempt import Attempt, AttemptExit, Order, Prepared, Selection
from nightrig.values.device import Access, Device
from nightrig.values.events import Begin, Exit, Table, parse_events
from nightrig.values.host import Cores
from nightrig.values.job import Axes
from nightrig.values.lock import Lock
from nightrig.values.suite import Command, Suite


def effective_suite(lock: Lock, on_cpu: bool = False) -> Suite:
    if on_cpu:
        return suite_for(lock.suite, "cpu", lock.settings | {"device": "cpu"})
    return suite_for(lock.suite, lock.device.type, lock.settings)


def order_for(lock: Lock, name: str, selection: Selection, cores: Cores, on_cpu: bool = False) -> Order:
    """`on_cpu` keeps the lock's packages, hides the accelerator, and takes the suite's CPU settings."""
    suite, device = effective_suite(lock, on_cpu), lock.device
    commands = {key: Command(c) if isinstance(c, str) else c for key, c in (suite.commands or {}).items()}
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
        constraints=tuple(
            f"{w.name}=={w.version}" for w in lock.wheels if w.layer == "torch" and not w.built
        ),
        device="cpu" if on_cpu else device.type,
        backend=device.backend.module if device.backend and not on_cpu else "",
        toolkit=device.toolkit,
        log_variable=device.log_variable,
        fatal=() if on_cpu else device.fatal,
        cores=cores,
    )


class Executor:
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

    def profile(self, settings: Axes) -> Device:
        """This host's own profile of a job's device: nodes and mounts never come from a lock."""
        profile = self.project.device(settings["device"])
        return device_for(profile, profile.axes | settings)

    def leases_chips(self, settings: Axes) -> bool:
        return not self.runtime.schedules and self.profile(settings).type != "cpu"

    def require(self, settings: Axes) -> str:
        """The driver's version. Raises InfrastructureError if this host cannot run such a job."""
        if not self.leases_chips(settings):
            return ""
        profile = self.profile(settings)
        name, driver, contained = settings["device"], settings.get("driver", ""), self.runtime.contained
        return discovery.require(name, profile, driver, self._device_ids, containers=contained).driver

    def chips(self, settings: Axes) -> int:
        """Returns how many chips this run may lease. It is 0 if they cannot be listed: `require` says why."""
        try:
            return len(self._leases(settings).usable()) if self.leases_chips(settings) else 0
        except NightrigError:
            return 0

    def prepare(self, lock: Lock) -> Prepared:
        return self.runtime.prepare(lock, lambda text: self.step(lock.job, text), self.cancel)

    def step(self, job: str, text: str) -> None:
        self.progress.step(job, self.mask.text(text))

    def order(self, lock: Lock, name: str, selection: Selection, on_cpu: bool = False) -> Order:
        cores = self.host.cores
        if self.mask and not cores.with_secrets:
            cores = replace(cores, keep="none")
        return order_for(lock, name, selection, cores, on_cpu)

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
    ) -> AttemptExit:
        """Lease, run and seal. What goes wrong is in the sealed events, and is not raised.

        `inputs` are files that move into the attempt's input folder.
        """
        lock = prepared.lock
        notes = (*self.runtime.notes, *prepared.notes)
        begin = Begin(attempt=order.attempt, shards=order.selection.shards, notes=notes)
        begin = replace(begin, purpose="control" if control else "tests", fingerprint=lock.fingerprint())
        with contextlib.ExitStack() as held:
            try:
                attempt, facts = held.enter_context(self._leased(Attempt(run, lock, order)))
            except NightrigError as error:
                folder.begin(replace(begin, time=time.time()))
                ending = AttemptExit(error="" if isinstance(error, Cancelled) else str(error))
            else:
                begin = replace(begin, time=time.time(), facts=facts)
                self.progress.event(lock.job, begin)
                ending = self._run(attempt, prepared, folder.begin(begin), previous, inputs)
        self._seal(folder, order.attempt, ending)
        return ending

    def rejoin(self, lock: Lock, name: str, outbox: Path, folder: JobFolder, run: str) -> bool:
        """Follow to its end, and seal, an attempt that outlived its orchestrator. False if it did not."""
        if not isinstance(self.runtime, Detached):
            return False
        attempt = Attempt(run, lock, Order(attempt=name))
        with self._watching(lock.job, outbox):
            ending = self.runtime.rejoin(attempt, outbox, lambda text: self.step(lock.job, text), self.cancel)
        if ending:
            self._seal(folder, name, ending)
        return ending is not None

    def _seal(self, folder: JobFolder, name: str, ending: AttemptExit) -> None:
        folder.seal(name, Exit(time.time(), ending.error, ending.out_of_memory, self.cancel.is_set()))

    def _leases(self, settings: Axes) -> Leases:
        return Leases(settings["device"], self.profile(settings).host, self._device_ids)

    @contextlib.contextmanager
    def _leased(self, attempt: Attempt) -> Iterator[tuple[Attempt, dict[str, str]]]:
        """The attempt with its chips, and the facts of this host for its record."""
        lock, settings = attempt.lock, attempt.lock.settings
        facts = {"runtime": self.runtime.name, "arch": settings["arch"]}
        if self.cancel.is_set():
            raise Cancelled
        if lock.device.type == "cpu":
            yield attempt, facts
            return
        access = self.profile(settings).host
        if attempt.order.device == "cpu":
            # No chip, but a backend's libraries may still need the driver's to load.
            yield replace(attempt, access=Access(mounts=tuple(filter(_exists, access.mounts)))), facts
            return
        attempt = replace(attempt, access=access, devices=lock.suite.devices)
        if self.runtime.schedules:
            yield attempt, facts
            return
        facts["driver"] = self.require(settings)
        with self._leases(settings).hold(
            attempt.devices, self.cancel, lambda t: self.step(lock.job, t)
        ) as chips:
            facts["chips"] = ",".join(chips)
            yield replace(attempt, chips=chips), {name: fact for name, fact in facts.items() if fact}

    def _run(
        self,
        attempt: Attempt,
        prepared: Prepared,
        outbox: Path,
        previous: Sequence[Table],
        inputs: Sequence[Path],
    ) -> AttemptExit:
        with (
            tempfile.TemporaryDirectory(prefix="nightrig-in-") as name,
            self._watching(attempt.lock.job, outbox),
        ):
            inbox = Path(name)
            selection = self.mask.unmask_ids(attempt.order.selection)
            fill_inbox(inbox, replace(attempt.order, selection=selection))
            for file in inputs:
                shutil.move(file, inbox)
            (inbox / "previous").mkdir()
            for number, table in enumerate(previous):
                (inbox / "previous" / f"{number}.table.json").write_bytes(msgspec.json.encode(table))
            try:
                return self.runtime.run(
                    attempt,
                    prepared,
                    inbox,
                    outbox,
                    lambda text: self.step(attempt.lock.job, text),
                    self.cancel,
                )
            except ConfigError as error:
                return AttemptExit(error=str(error))

    @contextlib.contextmanager
    def _watching(self, job: str, outbox: Path) -> Iterator[None]:
        """Show each event as the agent appends it."""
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


def _exists(path: str) -> bool:
    return Path(path).exists()
