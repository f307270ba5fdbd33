"""Talks to the container engine. No other module imports docker, or sees its exceptions."""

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
from nightrig.prepare.steps import LOG_LIMIT, StepResult
from nightrig.retry import with_backoff
from nightrig.runtime import owner
from nightrig.runtime.docker import user_input
from nightrig.runtime.docker.containers import Container
from nightrig.values.job import ARCH_OF_ALIAS

OWNER_LABEL = "nightrig.owner"

_STOP_SECONDS = 2.3
_CANCEL_SECONDS = 3.8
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
    """Its references of the form `repository@digest`."""


class EngineError(InfrastructureError):
    """The engine answered a request with an error."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def _request(what: str) -> Iterator[None]:
    """Turns docker's exceptions into ours, with a message that says we could not do `what`."""
    import docker.credentials.errors
    import docker.errors
    import docker.utils.socket
    import urllib3

    try:
        yield
    except docker.errors.APIError as error:
        raise EngineError(f"could not {what}: {error.explanation or error}", error.status_code) from None
    except (docker.errors.InvalidRepository, docker.errors.NullResource) as error:
        raise EngineError(f"could not {what}: invalid name: {error}") from None
    except docker.errors.InvalidVersion as error:
        raise EngineError(f"could not {what}: the engine is too old: {error}") from None
    except (
        OSError,
        docker.credentials.errors.StoreError,
        docker.errors.DockerException,
        docker.errors.StreamParseError,
        docker.utils.socket.SocketError,
        urllib3.exceptions.HTTPError,
    ) as error:
        if isinstance(helper := error.__cause__ or error, docker.credentials.errors.StoreError):
            raise EngineError(
                f"could not {what}: Docker's credentials helper failed ({helper}). "
                "Install it, or take it out of ~/.docker/config.json"
            ) from None
        address = os.environ.get("DOCKER_HOST") or "its default address"
        raise InfrastructureError(
            f"could not {what}: the container engine does not answer at {address}. Start it, join its group, "
            f"or use --runtime local ({error})"
        ) from None


class Engine:
    """A connection to Docker or Podman. Opening it raises InfrastructureError if no engine answers."""

    def __init__(self) -> None:
        import docker

        with _request("connect"):
            self._client = docker.from_env(timeout=20, max_pool_size=64)
        self._removals: list[Future[None]] = []
        self._api: Any = self._client.api
        self._api.timeout = 180  # Builds, pulls and waits for a container have no limit.

    @functools.cached_property
    def user(self) -> str:
        """Returns the container user whose files belong to us on the host: root, under a rootless engine."""
        with _request("read the engine's settings"):
            rootless = os.getuid() and "name=rootless" in (self._api.info().get("SecurityOptions") or ())
        return "0:0" if rootless else f"{os.getuid()}:{os.getgid()}"

    @functools.cached_property
    def version(self) -> tuple[str, str]:
        """Returns the engine's name, Docker or Podman, and its version."""
        with _request("read the engine's version"):
            answer = self._api.version()
        is_podman = any("Podman" in part["Name"] for part in answer.get("Components") or ())
        return "Podman" if is_podman else "Docker", str(answer.get("Version", ""))

    @functools.cached_property
    def _podman_limits(self) -> dict[str, int]:
        """Returns the ulimits to set. Podman's defaults exceed what some hosts allow, so nothing starts."""
        if self.version[0] != "Podman":
            return {}
        processes = [
            int(Path("/proc/sys/kernel/pid_max").read_text()),
            resource.getrlimit(resource.RLIMIT_NPROC)[1],
        ]
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        return {"nofile": files, "nproc": min(most for most in processes if most != resource.RLIM_INFINITY)}

    def image(self, name: str) -> Image | None:
        try:
            with _request(f"look up {name}"):
                found = self._api.inspect_image(name)
        except EngineError as error:
            if error.status == 404:
                return None
            raise
        arch = ARCH_OF_ALIAS.get(found["Architecture"], found["Architecture"])
        labels = (found.get("Config") or {}).get("Labels") or {}
        return Image(found["Id"], arch, labels, found.get("RepoTags") or [], found.get("RepoDigests") or [])

    def tag(self, image: str, name: str) -> None:
        with _request(f"tag {name}"):
            self._api.tag(image, repository(name), tag_of(name))

    def untag(self, name: str) -> None:
        with _request(f"remove {name}"):
            self._api.remove_image(name)

    def remote_digest(self, name: str) -> str:
        """Returns the image's digest in its registry, or "" if that lacks it or does not answer."""
        with contextlib.suppress(EngineError), _request(f"look up {name}"):
            return str(self._api.inspect_distribution(name)["Descriptor"]["digest"])
        return ""

    def pull(self, name: str, cancel: threading.Event) -> bool:
        """Pulls the image. Returns False if the registry does not have it."""
        try:
            self._transfer(f"pull {name}", lambda: self._api.pull(name, stream=True, decode=True), cancel)
        except EngineError as error:
            if _ABSENT.search(str(error)):
                return False
            raise
        return True

    def push(self, name: str, cancel: threading.Event) -> str:
        """Pushes the image, and returns its `repository@digest`."""
        with self._slow_api() as api:
            status = self._transfer(f"push {name}", lambda: api.push(name, stream=True, decode=True), cancel)
        found = re.search(r"digest: (sha256:[0-9a-f]{64})", status)
        return f"{repository(name)}@{found[1] if found else self.remote_digest(name)}"

    def _slow_api(self) -> contextlib.closing[Any]:
        """Returns a client with a long time limit, for calls that handle gigabytes without any output."""
        import docker

        return contextlib.closing(docker.from_env(version=self._api.api_version, timeout=3600).api)

    def _transfer(self, what: str, start: Callable[[], Iterator[Any]], cancel: threading.Event) -> str:
        """Runs a pull or a push with retries, and returns its last status line."""

        def once() -> str:
            last = ""
            with _request(what):
                for message in start():
                    if cancel.is_set():
                        raise Cancelled
                    if problem := _error_in(message):
                        raise EngineError(f"could not {what}: {problem}")
                    last = message.get("status", last)
            return last

        def transient(error: BaseException) -> bool:
            permanent = _ABSENT.search(str(error)) or _PERMANENT.search(str(error))
            return isinstance(error, EngineError) and not permanent and not cancel.is_set()

        return cancellable(lambda: with_backoff(once, transient), cancel)

    def build(
        self,
        name: str,
        files: Mapping[str, bytes],
        network: str,
        proxies: dict[str, str],
        cancel: threading.Event,
    ) -> StepResult:
        """Builds `files` as a context. The engine keeps `proxies` out of the image's history."""
        log: collections.deque[str] = collections.deque(maxlen=2000)
        running = [""]

        def follow() -> StepResult:
            options = {"network_mode": network or None, "buildargs": proxies, "rm": True, "forcerm": True}
            with _request(f"build {name}"):
                for message in self._api.build(
                    fileobj=_archive(files), custom_context=True, tag=name, decode=True, **options
                ):
                    if cancel.is_set():
                        raise Cancelled
                    if problem := _error_in(message):
                        return StepResult(1, "".join(log) + problem[-200:])
                    log.append(re.sub(r"\x1b\[\d*m", "", message.get("stream", "")))
                    running.extend(re.findall(r"^ ---> Running in (\w+)$", log[-1]))
            return StepResult(0, "".join(log))

        try:
            return cancellable(follow, cancel)
        except Cancelled:
            if running[-1]:
                wait([in_background(lambda: self.remove(running[-1]))], _CANCEL_SECONDS)
            raise

    def run(
        self, container: Container, cancel: threading.Event, on_success: Callable[[], object] | None = None
    ) -> StepResult:
        """Runs a container to its end, calls `on_success` if it exited with 0, and then removes it."""
        running = in_background(lambda: self._run(container, cancel, on_success))
        try:
            return wait_for(running, cancel)
        except Cancelled:
            wait([in_background(lambda: self._stop(container.name, running))], _CANCEL_SECONDS)
            raise

    def commit(self, container: str, name: str, labels: Mapping[str, str]) -> None:
        settings = {"Cmd": ["bash"], "Labels": {**labels, OWNER_LABEL: ""}}
        with self._slow_api() as api, _request(f"save {name}"):
            api.commit(container, repository(name), tag_of(name), conf=settings)
        if labels and (saved := self.image(name)) and not labels.items() <= saved.labels.items():
            self.untag(name)
            raise EngineError(f"could not save {name}: the engine dropped its labels, as Podman 4.3 does")

    def owners(self) -> dict[str, str]:
        """Returns the owner of each of nightrig's containers, running or not, by the container's id."""
        with _request("list containers"):
            found = self._api.containers(all=True, filters={"label": OWNER_LABEL})
        return {each["Id"]: each["Labels"][OWNER_LABEL] for each in found}

    def remove(self, container: str) -> None:
        """Removes a container. It is no error if the container is already gone."""
        with contextlib.suppress(EngineError), _request("remove a container"):
            self._api.remove_container(container, v=True, force=True)

    def wait_for_removals(self, cancel: threading.Event) -> None:
        """Waits until the containers that built layers are gone."""
        with contextlib.suppress(Cancelled):
            cancellable(lambda: wait(self._removals.copy()), cancel)

    def _stop(self, name: str, running: Future[StepResult]) -> None:
        with contextlib.suppress(EngineError), _request("stop a container"):
            self._api.kill(name, "SIGTERM")
        if not wait([running], _STOP_SECONDS).done:
            self.remove(name)
            wait([running])

    def _run(
        self, container: Container, cancel: threading.Event, on_success: Callable[[], object] | None
    ) -> StepResult:
        name = container.name
        streams = {"stdin": 1, "stdout": 1, "stderr": 1, "stream": 1}
        try:
            with _request("start the container"):
                self._client.containers.create(**_arguments(container, self._podman_limits))
                attached = self._api.attach_socket(name, streams)
            with contextlib.closing(attached), contextlib.closing(attached._response):
                with _request("start the container"):
                    if not cancel.is_set():
                        self._api.start(name)
                if cancel.is_set():
                    raise Cancelled
                with _request("follow the container to its end"):
                    log = self._attach_terminal(name, attached) if container.terminal else _read_log(attached)
                    status = self._api.wait(name)["StatusCode"]
                    state = self._api.inspect_container(name)["State"]
            if on_success and not status and not cancel.is_set():
                on_success()
            return StepResult(status, log, bool(state.get("OOMKilled")))
        finally:
            removal = in_background(lambda: self.remove(name))
            if on_success and not cancel.is_set():
                self._removals.append(removal)  # Removing its copy of torch takes seconds.
            else:
                wait([removal])

    def _attach_terminal(self, name: str, attached: Any) -> str:
        from docker.utils.socket import STDERR

        def resize(lines: int, columns: int) -> None:
            with contextlib.suppress(InfrastructureError), _request("resize the terminal"):
                self._api.resize(name, lines, columns)

        with user_input.forwarding(attached.fileno(), resize):
            for stream, data in _frames(attached, user_input.is_terminal()):
                output = (sys.stderr if stream == STDERR else sys.stdout).buffer
                output.write(data)
                output.flush()
        return ""


def repository(name: str) -> str:
    """Returns an image's name without its tag and digest."""
    return re.sub(r":[^:/]*$", "", name.partition("@")[0])


def tag_of(name: str) -> str:
    return name[len(repository(name)) + 1 :] or "latest"


def _error_in(message: Mapping[str, Any]) -> str:
    """Returns the error in a progress message, if any. The key `error` is deprecated since API 1.48."""
    return str((message.get("errorDetail") or {}).get("message") or message.get("error") or "")


def _frames(attached: Any, tty: bool) -> Iterator[tuple[int, bytes]]:
    from docker.utils.socket import frames_iter

    yield from frames_iter(attached, tty)  # type: ignore[no-untyped-call]


def _read_log(attached: Any) -> str:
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
    gpus = types.DeviceRequest(device_ids=list(container.gpus), capabilities=[["gpu"]])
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
        "tty": container.terminal and user_input.is_terminal(),
        "log_config": types.LogConfig(type="none"),
        "healthcheck": {"test": ["NONE"]},
        "network_mode": container.network or None,
        # With this, the mount points below it leave no trace in a saved layer.
        "tmpfs": {"/run/nightrig": "mode=755"},
        "mounts": mounts,
        "devices": [f"{node}:{node}:rw" for node in container.nodes],
        "device_requests": [gpus] if container.gpus else None,  # Even an empty list needs Docker 19.03.
        "group_add": list(container.groups),
        "cap_add": list(container.capabilities),
        "security_opt": ["no-new-privileges", *container.security],
        "shm_size": container.shm_size or None,
        "mem_limit": container.memory or None,
        "memswap_limit": container.memory or None,
        "ulimits": [types.Ulimit(name=name, soft=most, hard=most) for name, most in limits.items()],
    }
