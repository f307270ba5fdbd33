"""The container engine. No other module imports docker, and only InfrastructureError leaves this one."""

import collections
import contextlib
import functools
import io
import os
import re
import resource
import sys
import tarfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, NamedTuple

from nightrig.concurrency import cancellable, in_background, wait_for
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.prepare import owner, terminal
from nightrig.prepare.container import OWNER_LABEL, Container
from nightrig.prepare.steps import LOG_LIMIT, StepResult
from nightrig.retry import with_backoff

_GRACE = 2.3
_CANCEL_LIMIT = 3.8
_ABSENT = re.compile(r"manifest unknown|not found|does not exist|no such manifest", re.IGNORECASE)
_PERMANENT = re.compile(
    r"denied|unauthorized|credentials|invalid|certificate|no matching|HTTP response", re.I
)


class Image(NamedTuple):
    id: str
    arch: str
    labels: dict[str, str]
    tags: list[str]
    digests: list[str]
    """Each is `repository@digest`."""


class Refused(InfrastructureError):
    """The engine answered, with an error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def _asking(what: str) -> Iterator[None]:
    import docker.credentials.errors
    import docker.errors
    import docker.utils.socket
    import urllib3

    try:
        yield
    except docker.errors.APIError as error:
        raise Refused(f"could not {what}: {error.explanation or error}", error.status_code) from None
    except (docker.errors.InvalidRepository, docker.errors.NullResource) as error:
        raise Refused(f"could not {what}: invalid name: {error}") from None
    except docker.errors.InvalidVersion as error:
        raise Refused(f"could not {what}: the engine is too old: {error}") from None
    except (
        OSError,
        docker.credentials.errors.StoreError,
        docker.errors.DockerException,
        docker.errors.StreamParseError,
        docker.utils.socket.SocketError,
        urllib3.exceptions.HTTPError,
    ) as error:
        if isinstance(helper := error.__cause__ or error, docker.credentials.errors.StoreError):
            raise Refused(
                f"could not {what}: Docker's credentials helper failed ({helper}). "
                "Install it, or take it out of ~/.docker/config.json"
            ) from None
        address = os.environ.get("DOCKER_HOST") or "its default address"
        raise InfrastructureError(
            f"could not {what}: the container engine does not answer at {address}. Start it, join its group, "
            f"or use --runtime local ({error})"
        ) from None


class Engine:
    def __init__(self) -> None:
        import docker

        with _asking("connect"):
            self._client = docker.from_env(timeout=20, max_pool_size=64)
        self._removals: list[Future[None]] = []
        self._api: Any = self._client.api
        self._api.timeout = 180  # Builds, pulls and waits for a container have no limit.

    @functools.cached_property
    def user(self) -> str:
        """Whose files are the caller's on the host. Under a rootless engine that is root."""
        with _asking("read the engine's settings"):
            rootless = os.getuid() and "name=rootless" in (self._api.info().get("SecurityOptions") or ())
        return "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"

    @functools.cached_property
    def _limits(self) -> dict[str, int]:
        """Podman asks for more files and processes than some hosts allow, and then starts nothing."""
        if not any("Podman" in part["Name"] for part in self._api.version().get("Components") or ()):
            return {}
        processes = [
            int(Path("/proc/sys/kernel/pid_max").read_text()),
            resource.getrlimit(resource.RLIMIT_NPROC)[1],
        ]
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        return {"nofile": files, "nproc": min(most for most in processes if most != resource.RLIM_INFINITY)}

    def image(self, name: str) -> Image | None:
        try:
            with _asking(f"look up {name}"):
                found = self._api.inspect_image(name)
        except Refused as error:
            if error.status == 404:
                return None
            raise
        arch = {"amd64": "x86_64", "arm64": "aarch64"}.get(found["Architecture"], found["Architecture"])
        labels = (found.get("Config") or {}).get("Labels") or {}
        return Image(found["Id"], arch, labels, found.get("RepoTags") or [], found.get("RepoDigests") or [])

    def tag(self, image: str, name: str) -> None:
        with _asking(f"tag {name}"):
            self._api.tag(image, repository(name), tag_of(name))

    def untag(self, name: str) -> None:
        with _asking(f"remove {name}"):
            self._api.remove_image(name)

    def remote_digest(self, name: str) -> str:
        """Empty if the registry lacks the image, or does not answer."""
        with contextlib.suppress(Refused), _asking(f"look up {name}"):
            return str(self._api.inspect_distribution(name)["Descriptor"]["digest"])
        return ""

    def pull(self, name: str, cancel: threading.Event) -> bool:
        """False if the registry has no such image."""
        try:
            self._transfer(f"pull {name}", lambda: self._api.pull(name, stream=True, decode=True), cancel)
        except Refused as error:
            if _ABSENT.search(str(error)):
                return False
            raise
        return True

    def push(self, name: str, cancel: threading.Event) -> str:
        """Returns `repository@digest`."""
        with self._patient() as api:
            said = self._transfer(f"push {name}", lambda: api.push(name, stream=True, decode=True), cancel)
        found = re.search(r"digest: (sha256:[0-9a-f]{64})", said)
        return f"{repository(name)}@{found[1] if found else self.remote_digest(name)}"

    def _patient(self) -> contextlib.closing[Any]:
        """For calls that go through gigabytes in silence, and take no time limit of their own."""
        import docker

        return contextlib.closing(docker.from_env(version=self._api.api_version, timeout=3600).api)

    def _transfer(self, what: str, start: Callable[[], Iterator[Any]], cancel: threading.Event) -> str:
        def once() -> str:
            last = ""
            with _asking(what):
                for message in start():
                    if cancel.is_set():
                        raise Cancelled
                    if problem := _problem(message):
                        raise Refused(f"could not {what}: {problem}")
                    last = message.get("status", last)
            return last

        def transient(error: BaseException) -> bool:
            lasting = _ABSENT.search(str(error)) or _PERMANENT.search(str(error))
            return isinstance(error, Refused) and not lasting and not cancel.is_set()

        return cancellable(lambda: with_backoff(once, transient), cancel)

    def build(
        self,
        name: str,
        files: Mapping[str, bytes],
        network: str,
        proxies: dict[str, str],
        cancel: threading.Event,
    ) -> StepResult:
        """The engine keeps proxy arguments out of the image's history."""
        log: collections.deque[str] = collections.deque(maxlen=2000)
        running = [""]

        def follow() -> StepResult:
            options = {"network_mode": network or None, "buildargs": proxies, "rm": True, "forcerm": True}
            with _asking(f"build {name}"):
                for message in self._api.build(
                    fileobj=_archive(files), custom_context=True, tag=name, decode=True, **options
                ):
                    if cancel.is_set():
                        raise Cancelled
                    if problem := _problem(message):
                        return StepResult(1, "".join(log) + problem[-200:])
                    log.append(re.sub(r"\x1b\[\d*m", "", message.get("stream", "")))
                    running.extend(re.findall(r"^ ---> Running in (\w+)$", log[-1]))
            return StepResult(0, "".join(log))

        try:
            return cancellable(follow, cancel)
        except Cancelled:
            if running[-1]:
                wait([in_background(lambda: self.remove(running[-1]))], _CANCEL_LIMIT)
            raise

    def run(
        self, container: Container, cancel: threading.Event, then: Callable[[str], object] | None = None
    ) -> StepResult:
        """Runs it to its end and removes it. `then` is given its name in between, if it succeeded."""
        running = in_background(lambda: self._run(container, cancel, then))
        try:
            return wait_for(running, cancel)
        except Cancelled:
            wait([in_background(lambda: self._stop(container.name, running))], _CANCEL_LIMIT)
            raise

    def commit(self, container: str, name: str, labels: Mapping[str, str]) -> None:
        settings = {"Cmd": ["bash"], "Labels": {**labels, OWNER_LABEL: ""}}
        with self._patient() as api, _asking(f"save {name}"):
            api.commit(container, repository(name), tag_of(name), conf=settings)
        if labels and (saved := self.image(name)) and not labels.items() <= saved.labels.items():
            self.untag(name)
            raise Refused(f"could not save {name}: the engine dropped its labels, as Podman 4.3 does")

    def owners(self) -> dict[str, str]:
        """nightrig's containers, running or not: id to owner."""
        with _asking("list containers"):
            found = self._api.containers(all=True, filters={"label": OWNER_LABEL})
        return {each["Id"]: each["Labels"][OWNER_LABEL] for each in found}

    def remove(self, container: str) -> None:
        """It may be gone already, or going."""
        with contextlib.suppress(Refused), _asking("remove a container"):
            self._api.remove_container(container, v=True, force=True)

    def settle(self, cancel: threading.Event) -> None:
        """Waits until the containers that made layers are gone."""
        with contextlib.suppress(Cancelled):
            cancellable(lambda: wait(self._removals.copy()), cancel)

    def _stop(self, name: str, running: Future[StepResult]) -> None:
        with contextlib.suppress(Refused), _asking("stop a container"):
            self._api.kill(name, "SIGTERM")
        if not wait([running], _GRACE).done:
            self.remove(name)
            wait([running])

    def _run(
        self, container: Container, cancel: threading.Event, then: Callable[[str], object] | None
    ) -> StepResult:
        name = container.name
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        try:
            with _asking("start the container"):
                self._client.containers.create(**_arguments(container, self._limits))
                attached = self._api.attach_socket(name, streams)
            with contextlib.closing(attached), contextlib.closing(attached._response):
                with _asking("start the container"):
                    if not cancel.is_set():
                        self._api.start(name)
                if cancel.is_set():
                    raise Cancelled
                with _asking("follow the container to its end"):
                    log = self._converse(name, attached) if container.terminal else _listen(attached)
                    status = self._api.wait(name)["StatusCode"]
                    state = self._api.inspect_container(name)["State"]
            if then and not status and not cancel.is_set():
                then(name)
            return StepResult(status, log, bool(state.get("OOMKilled")))
        finally:
            removal = in_background(lambda: self.remove(name))
            if then and not cancel.is_set():
                self._removals.append(removal)  # Deleting a second copy of torch takes seconds.
            else:
                wait([removal])

    def _converse(self, name: str, attached: Any) -> str:
        from docker.utils.socket import STDERR

        def resize(lines: int, columns: int) -> None:
            with contextlib.suppress(InfrastructureError), _asking("resize the terminal"):
                self._api.resize(name, lines, columns)

        with terminal.typing_into(attached.fileno(), resize):
            for stream, data in _frames(attached, terminal.present()):
                output = (sys.stderr if stream == STDERR else sys.stdout).buffer
                output.write(data)
                output.flush()
        return ""


def repository(name: str) -> str:
    """A name without its tag and digest."""
    return re.sub(r":[^:/]*$", "", name.partition("@")[0])


def tag_of(name: str) -> str:
    return name[len(repository(name)) + 1 :] or "latest"


def _problem(message: Mapping[str, Any]) -> str:
    """In a stream of progress. `error` is deprecated since API 1.48."""
    return str((message.get("errorDetail") or {}).get("message") or message.get("error") or "")


def _frames(attached: Any, tty: bool) -> Iterator[tuple[int, bytes]]:
    from docker.utils.socket import frames_iter

    yield from frames_iter(attached, tty)  # type: ignore[no-untyped-call]


def _listen(attached: Any) -> str:
    log = bytearray()
    for _, data in _frames(attached, tty=False):
        log += data
        del log[:-LOG_LIMIT]
    return log.decode(errors="replace")


def _archive(files: Mapping[str, bytes]) -> io.BytesIO:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    buffer.seek(0)
    return buffer


def _arguments(container: Container, limits: dict[str, int]) -> dict[str, Any]:
    from docker import types

    limits = limits | ({"core": -1} if container.cores else {})
    mounts = [types.Mount(m.target, m.source, "bind", read_only=not m.writable) for m in container.mounts]
    gpus = [types.DeviceRequest(device_ids=container.gpus, capabilities=[["gpu"]])] if container.gpus else []
    return {
        "image": container.image,
        "name": container.name,
        "entrypoint": ["env"],
        "command": container.command,
        "user": container.user,
        "environment": container.variables,
        "use_config_proxy": False,
        "labels": {**container.labels, OWNER_LABEL: owner.me()},
        "init": True,
        "stdin_open": True,
        "tty": container.terminal and terminal.present(),
        "log_config": types.LogConfig(type="none"),
        "healthcheck": {"test": ["NONE"]},
        "network_mode": container.network or None,
        # Mount points below it then leave nothing in a layer.
        "tmpfs": {"/run/nightrig": "mode=755"},
        "mounts": mounts,
        "devices": [f"{node}:{node}:rw" for node in container.nodes],
        "device_requests": gpus or None,  # Even an empty list needs Docker 19.03.
        "group_add": container.groups,
        "cap_add": container.capabilities,
        "security_opt": ["no-new-privileges", *container.security],
        "shm_size": container.shm_size or None,
        "mem_limit": container.memory or None,
        "memswap_limit": container.memory or None,
        "ulimits": [types.Ulimit(name=name, soft=most, hard=most) for name, most in limits.items()],
    }
