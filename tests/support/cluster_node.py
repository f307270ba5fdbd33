"""A node for tests: runs the pods that are bound to it on the Docker engine, and serves the kubelet's exec.

It does what nightrig's pods ask of a kubelet and no more. Its device resource is only a number.
"""

import base64
import contextlib
import hashlib
import json
import platform
import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import docker.errors
from docker.types import Mount, Ulimit
from websocket import ABNF, frame_buffer

from support.cluster import add_node
from support.services import need

CHIP = "huawei.com/Ascend910"
ARCH = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]


def expanded(text, variables):
    return re.sub(r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", text)


def in_bytes(quantity):
    number, unit = re.fullmatch(r"(\d+)(\w*)", quantity).groups()
    return int(number) * {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Mi": 1 << 20, "Gi": 1 << 30}[unit]


class Node:
    name = "test-node"

    def __init__(self, cluster, engine, folder, chips):
        self.cluster, self.engine, self.folder = cluster, engine, folder
        self.pods, self.pulled, self.streams = {}, set(), []
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Exec)
        self.server.node = self
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=cluster.certificate)
        tls.load_cert_chain(cluster.certificate, cluster.key)
        tls.verify_mode = ssl.CERT_REQUIRED
        self.server.socket = tls.wrap_socket(self.server.socket, server_side=True)
        add_node(
            cluster, self.name, self.server.server_port, {CHIP: str(chips)}, {"kubernetes.io/arch": ARCH}
        )
        for work in (self.server.serve_forever, self.watch):
            threading.Thread(target=work, daemon=True).start()

    def watch(self):
        query = {"watch": "true", "resourceVersion": "0", "fieldSelector": f"spec.nodeName={self.name}"}
        with contextlib.suppress(OSError):  # The control plane has stopped.
            changes = self.cluster.http.get(f"{self.cluster.url}/api/v1/pods", params=query, stream=True)
            for line in changes.iter_lines(chunk_size=None):
                change = json.loads(line or b"{}")
                if metadata := change.get("object", {}).get("metadata"):
                    if metadata["name"] not in self.pods:
                        self.pods[metadata["name"]] = Pod(self, change["object"])
                    if "deletionTimestamp" in metadata or change["type"] == "DELETED":
                        self.pods[metadata["name"]].deleted.set()

    def cut_streams(self):
        """As a proxy's time limit or a restart of the API server would."""
        for connection in self.streams:
            with contextlib.suppress(OSError):
                connection.shutdown(2)

    def close(self):
        self.server.shutdown()
        self.server.server_close()
        for pod in list(self.pods.values()):
            pod.deleted.set()
            pod.thread.join()
        self.cluster.call("DELETE", f"/api/v1/nodes/{self.name}")


class Pod:
    def __init__(self, node, pod):
        self.node, self.api, self.spec = node, node.engine.api, pod["spec"]
        self.core = f"/api/v1/namespaces/{pod['metadata']['namespace']}"
        self.path = f"{self.core}/pods/{pod['metadata']['name']}"
        self.folder = node.folder / pod["metadata"]["uid"]
        self.containers, self.states, self.failure = {}, {}, {}
        self.deleted, self.reporting = threading.Event(), threading.Lock()
        self.thread = threading.Thread(target=self.live, daemon=True)
        self.thread.start()

    def live(self):
        try:
            if self.pull() and not self.deleted.is_set():
                for each in self.spec["containers"]:
                    self.start(each)
                self.report()
            waiters = [threading.Thread(target=self.wait, args=[name]) for name in self.containers]
            for waiter in waiters:
                waiter.start()
            self.deleted.wait()
            self.stop()
            for waiter in waiters:
                waiter.join()
        finally:
            for container in self.containers.values():
                self.api.remove_container(container, force=True)
        self.node.cluster.call("DELETE", self.path, {"gracePeriodSeconds": 0})

    def evict(self, message):
        """As under node pressure: the containers stop first, and the reason follows."""
        self.stop()
        self.failure = {"phase": "Failed", "reason": "Evicted", "message": message}
        self.report()

    def stop(self):
        for container in self.containers.values():
            with contextlib.suppress(docker.errors.APIError):
                self.api.kill(container, "SIGTERM")
        for container in self.containers.values():
            self.api.stop(container, self.spec["terminationGracePeriodSeconds"])

    def pull(self):
        for image in {each["image"] for each in self.spec["containers"]} - self.node.pulled:
            assert image.startswith("127.0.0.1:")
            try:
                self.api.pull(image)
            except docker.errors.APIError as error:
                waiting = {"waiting": {"reason": "ErrImagePull", "message": error.explanation}}
                self.states = {each["name"]: waiting for each in self.spec["containers"]}
                self.report()
                return False
            self.node.pulled.add(image)
        return True

    def start(self, container):
        variables = {}
        for each in container.get("env", ()):
            source = each.get("valueFrom")
            value = self.secret(**source["secretKeyRef"]) if source else each.get("value", "")
            variables[each["name"]] = value if source else expanded(value, variables)
        volumes = {each["name"]: each for each in self.spec["volumes"]}
        mounts, in_memory = [], {}
        for mount in container["volumeMounts"]:
            volume, target = volumes[mount["name"]], mount["mountPath"]
            if volume.get("emptyDir", {}).get("medium") == "Memory":
                in_memory[target] = f"size={in_bytes(volume['emptyDir']['sizeLimit'])}"
            else:
                mounts.append(Mount(target, self.source(volume), "bind", mount.get("readOnly", False)))
        memory = in_bytes(container["resources"].get("limits", {}).get("memory", "0")) or None
        made = self.node.engine.containers.create(
            container["image"],
            entrypoint=[expanded(word, variables) for word in container["command"]],
            environment=variables,
            use_config_proxy=False,
            mounts=mounts,
            tmpfs=in_memory,
            mem_limit=memory,
            memswap_limit=memory,
            network_mode="none",
            ulimits=[Ulimit(name="core", soft=-1, hard=-1)],
            security_opt=["no-new-privileges"],
        )
        self.containers[container["name"]] = made.id
        made.start()
        self.states[container["name"]] = {"running": {}}

    def source(self, volume):
        if "hostPath" in volume:
            return volume["hostPath"]["path"]
        assert "emptyDir" in volume, volume
        (self.folder / volume["name"]).mkdir(parents=True, exist_ok=True)
        return str(self.folder / volume["name"])

    def secret(self, name, key):
        while not (found := self.node.cluster.call("GET", f"{self.core}/secrets/{name}")):
            if self.deleted.wait(0.05):
                return ""
        return base64.b64decode(found["data"][key]).decode()

    def wait(self, name):
        code = self.api.wait(self.containers[name])["StatusCode"]
        killed = self.api.inspect_container(self.containers[name])["State"]["OOMKilled"]
        reason = "OOMKilled" if killed else "Error" if code else "Completed"
        self.states[name] = {"terminated": {"exitCode": code, "reason": reason}}
        self.report()

    def report(self):
        with self.reporting:
            states = dict(self.states)
            kinds = {kind for state in states.values() for kind in state}
            phase = "Pending" if "waiting" in kinds else "Running" if "running" in kinds else "Failed"
            each = [{"name": name, "state": state} for name, state in states.items()]
            status = {"phase": phase, "containerStatuses": each, **self.failure}
            self.node.cluster.call("PATCH", f"{self.path}/status", {"status": status})


class Exec(BaseHTTPRequestHandler):
    """The API server passes a WebSocket of the protocol v4.channel.k8s.io through to here."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        url, node = urlsplit(self.path), self.server.node
        _, _, _, pod, container = url.path.split("/")
        command = [need("docker"), "exec", "-i", node.pods[pod].containers[container]]
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header(
            "Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.send_header("Sec-WebSocket-Protocol", "v4.channel.k8s.io")
        self.end_headers()
        self.close_connection, self.sending = True, threading.Lock()
        node.streams.append(self.connection)
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        with subprocess.Popen([*command, *parse_qs(url.query)["command"]], **pipes) as process:
            threading.Thread(target=self.take, args=[process.stdin], daemon=True).start()
            threading.Thread(target=self.give, args=[process.stderr, b"\2"], daemon=True).start()
            self.give(process.stdout, b"\1")
        with contextlib.suppress(OSError):
            self.send(ABNF.OPCODE_CLOSE, b"")
            self.connection.shutdown(2)

    def take(self, stdin):
        def read(size):
            if not (data := self.rfile.read1(size)):
                raise EOFError
            return data

        frames = frame_buffer(read, skip_utf8_validation=True)
        with contextlib.suppress(OSError, EOFError, ValueError), stdin:
            while (frame := frames.recv_frame()).opcode != ABNF.OPCODE_CLOSE:
                stdin.write(frame.data[1:])
                stdin.flush()

    def give(self, stream, channel):
        with contextlib.suppress(ValueError):
            while data := stream.read1(1 << 15):
                with contextlib.suppress(OSError):
                    self.send(ABNF.OPCODE_BINARY, channel + data)

    def send(self, opcode, data):
        with self.sending:
            self.connection.sendall(ABNF(fin=1, opcode=opcode, mask_value=0, data=data).format())

    def log_message(self, *_):
        pass
