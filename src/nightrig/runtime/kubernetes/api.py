"""Talks to the API server. No other module imports kubernetes, or sees its exceptions."""

# The client's hand-written parts have no annotations.
# mypy: allow-untyped-calls

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from nightrig.errors import Cancelled, ConfigError, InfrastructureError
from nightrig.retry import with_backoff
from nightrig.values.host import Kubernetes

Object = dict[str, Any]
"""A Kubernetes object, as its JSON."""

_CONNECTIONS = 16
_TIMEOUT = 30
_WATCH_SECONDS = 300
_READ_SECONDS = 0.1
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_STDIN, _STDOUT = b"\0", b"\1"


class ApiError(InfrastructureError):
    """A request failed. `status` is 0 if the server did not answer."""

    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status

    @property
    def denied(self) -> bool:
        """Says whether access was denied, which also happens for a moment after a server restarts."""
        return self.status in (401, 403)


@contextlib.contextmanager
def _request(what: str) -> Iterator[None]:
    """Turns the client's exceptions into ApiError, with a message that says we could not do `what`."""
    import urllib3
    import websocket
    from kubernetes.client.exceptions import ApiException

    try:
        yield
    except ApiException as error:
        raise _api_error(what, error.status or 0, error.body or error.reason) from None
    except websocket.WebSocketBadStatusException as error:
        raise _api_error(what, error.status_code, error.resp_body or str(error)) from None
    except (OSError, urllib3.exceptions.HTTPError, websocket.WebSocketException) as error:
        raise ApiError(f"could not {what}: no answer from the cluster ({error})") from None


def _api_error(what: str, status: int, body: str | bytes) -> ApiError:
    text = body if isinstance(body, str) else body.decode(errors="replace")
    with contextlib.suppress(ValueError, KeyError, TypeError):
        text = json.loads(text)["message"]
    return ApiError(f"could not {what}: {text}", status)


def _configuration(settings: Kubernetes) -> tuple[Any, str]:
    """Returns the client's settings and namespace, from a kubeconfig or from the pod that we run in."""
    try:
        from kubernetes import client, config
    except ImportError:
        raise ConfigError(
            "--runtime kubernetes needs its client: in nightrig's clone, pip install '.[kubernetes]'"
        ) from None
    import yaml

    found = client.Configuration()
    files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not any(map(os.path.exists, files.split(os.pathsep))):
            config.load_incluster_config(found)
            return found, _OWN_NAMESPACE.read_text().strip()
        config.load_kube_config(files, settings.context or None, found, persist_config=False)
        contexts, current = config.list_kube_config_contexts(files)
    except (config.ConfigException, OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(
            f"could not read the cluster's settings from {files}: {error}\n"
            "Set KUBECONFIG, or correct kubernetes.context in nightrig.yaml"
        ) from None
    chosen = next((each for each in contexts if each["name"] == settings.context), current)
    return found, chosen["context"].get("namespace") or "default"


class ClusterApi:
    """Makes requests in one namespace. It returns plain JSON, because the client's models are slow."""

    def __init__(self, settings: Kubernetes) -> None:
        self._configuration, namespace = _configuration(settings)
        import websocket
        from kubernetes import client

        websocket.setdefaulttimeout(_TIMEOUT)  # The client has no setting of its own for the handshake.
        self.namespace = settings.namespace or namespace
        self.server: str = self._configuration.host
        self._configuration.connection_pool_maxsize = 2 * _CONNECTIONS
        self._configuration.retries = False
        shared = client.ApiClient(self._configuration)
        self._core: Any = client.CoreV1Api(shared)
        self._batch: Any = client.BatchV1Api(shared)
        self._authorization = client.AuthorizationV1Api(shared)
        self._connections = threading.Semaphore(_CONNECTIONS)

    def allows(self, verb: str, group: str, resource: str) -> bool:
        kind, _, part = resource.partition("/")
        right = {"namespace": self.namespace, "verb": verb, "group": group, "resource": kind}
        review = {"spec": {"resourceAttributes": {**right, "subresource": part}}}
        ask = self._authorization.create_self_subject_access_review
        return bool(
            self._call(f"log in to {self.server}", ask, review, retry_denied=False)["status"]["allowed"]
        )

    def create_job(self, job: Object, cancel: threading.Event) -> Object:
        """Creates the Job. Its name is random, so a conflict means that an earlier try succeeded."""
        try:
            return self._call(
                "create the Job", self._batch.create_namespaced_job, self.namespace, job, cancel=cancel
            )
        except ApiError as error:
            if error.status == 409 and (made := self.job(job["metadata"]["name"])):
                return made
            raise

    def create_secret(self, secret: Object) -> None:
        with _ignoring(409):
            self._call("create the Job's Secret", self._core.create_namespaced_secret, self.namespace, secret)

    def job(self, name: str) -> Object | None:
        with _ignoring(404):
            return self._call("read the Job", self._batch.read_namespaced_job, name, self.namespace)
        return None

    def delete_job(self, name: str) -> None:
        """Deletes the Job, and with it its pod and its Secret."""
        delete = self._batch.delete_namespaced_job
        with _ignoring(404):
            self._call("delete the Job", delete, name, self.namespace, propagation_policy="Background")

    def delete_jobs(self, labels: str) -> None:
        delete = self._batch.delete_collection_namespaced_job
        self._call(
            "delete the Jobs", delete, self.namespace, label_selector=labels, propagation_policy="Background"
        )

    def events(self, fields: str) -> list[Object]:
        found = self._call(
            "list events", self._core.list_namespaced_event, self.namespace, field_selector=fields
        )
        return list(found["items"] or ())

    def pods(self, labels: str) -> tuple[list[Object], str]:
        """Returns the pods, and the resource version from which to watch them."""
        found = self._call("list pods", self._core.list_namespaced_pod, self.namespace, label_selector=labels)
        return found["items"] or [], found["metadata"]["resourceVersion"]

    def watch_pods(self, labels: str, version: str) -> Iterator[tuple[str, Object]]:
        """Yields each change's type and pod, for some minutes. The type ERROR means `version` is too old."""
        from kubernetes.watch.watch import iter_resp_lines

        with _request("watch pods"):
            response = self._core.list_namespaced_pod(
                self.namespace,
                label_selector=labels,
                resource_version=version,
                watch=True,
                timeout_seconds=_WATCH_SECONDS,
                _preload_content=False,
                _request_timeout=(_TIMEOUT, _WATCH_SECONDS + _TIMEOUT),
            )
            with contextlib.closing(response):
                for line in filter(None, iter_resp_lines(response)):
                    change = json.loads(line)
                    yield change["type"], change["object"]

    def execute(self, pod: str, container: str, command: Sequence[str]) -> "ExecStream":
        """Starts a command in a container, as `kubectl exec` does."""
        from kubernetes.stream import ws_client

        query = {"container": container, "command": command, "stdin": 1, "stdout": 1, "stderr": 1}
        address = f"{self.server}/api/v1/namespaces/{self.namespace}/pods/{pod}/exec"
        # The client's own stream class cannot bound what one read keeps in memory, and a core is gigabytes.
        headers = {"sec-websocket-protocol": "v4.stream.k8s.io"}
        with _request(f"reach pod {pod}"):
            headers |= {each["key"]: each["value"] for each in self._configuration.auth_settings().values()}
            url = f"ws{address.removeprefix('http')}?{urlencode(query, doseq=True)}"
            return ExecStream(ws_client.create_websocket(self._configuration, url, headers), pod)

    def _call(
        self,
        what: str,
        method: Callable[..., Any],
        *arguments: object,
        cancel: threading.Event | None = None,
        retry_denied: bool = True,
        **options: object,
    ) -> Object:
        def once() -> Object:
            with self._connections, _request(what):
                if cancel and cancel.is_set():
                    raise Cancelled
                response = method(*arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT)
                return dict(json.loads(response.data))

        def transient(error: BaseException) -> bool:
            if not isinstance(error, ApiError):
                return False
            return error.status in (0, 429) or error.status >= 500 or (error.denied and retry_denied)

        return with_backoff(once, transient)


@contextlib.contextmanager
def _ignoring(status: int) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status != status:
            raise


class ExecStream:
    """The standard streams of a command in a container."""

    def __init__(self, socket: Any, pod: str) -> None:
        self._socket = socket
        self._what = f"follow pod {pod}"
        self.errors = ""
        """The end of the command's standard error, and its exit status."""

    def send(self, data: bytes) -> None:
        with _request(self._what):
            self._socket.settimeout(_TIMEOUT)
            for start in range(0, len(data), 1 << 15):
                self._socket.send_binary(_STDIN + data[start : start + (1 << 15)])

    def receive(self) -> bytes | None:
        """Returns some output, or b"" if none came within a moment, or None at the end of the output."""
        import websocket

        with _request(self._what):
            self._socket.settimeout(_READ_SECONDS)
            try:
                kind, data = self._socket.recv_data(control_frame=True)
            except websocket.WebSocketTimeoutException:
                return b""
            except websocket.WebSocketConnectionClosedException:
                return None
        if kind != websocket.ABNF.OPCODE_BINARY:
            return None if kind == websocket.ABNF.OPCODE_CLOSE else b""
        if data[:1] == _STDOUT:
            return bytes(data[1:])
        self.errors = (self.errors + data[1:].decode(errors="replace"))[-2000:]
        return b""

    def close(self) -> None:
        self._socket.shutdown()
