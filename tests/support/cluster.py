"""A real Kubernetes control plane on loopback. It has no kubelet, which would change kernel settings.

To keep one up between test runs: `cd tests && python -m support.cluster FOLDER`, and set
NIGHTRIG_TEST_CLUSTER to that folder.
"""

import contextlib
import json
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import requests
import yaml

from support.services import free_port, need, wait_for

RBAC = Path(__file__).parents[2] / "deploy" / "rbac.yaml"
CONTROLLERS = "job,garbagecollector,ttl-after-finished,serviceaccount,resourcequota"
AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["ResponseStarted", "ResponseComplete"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


class Cluster:
    """The administrator's view. One self-signed certificate serves every party."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.certificate, self.key = str(self.folder / "tls.crt"), str(self.folder / "tls.key")
        self.url, token = json.loads((self.folder / "admin.json").read_text())
        self.http = requests.Session()
        self.http.trust_env = False
        self.http.verify = self.certificate
        self.http.headers["Authorization"] = f"Bearer {token}"

    def call(self, method, path, body=None, **query):
        """None for what does not exist."""
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        answer = self.http.request(
            method, self.url + path, json=body, params=query, headers={"Content-Type": kind}, timeout=60
        )
        assert answer.ok or answer.status_code == 404, answer.text
        return answer.json() if answer.ok else None

    def ready(self):
        with contextlib.suppress(requests.ConnectionError):
            return self.http.get(f"{self.url}/readyz", timeout=60).ok
        return False

    def kubeconfig(self, name, token, namespace="default"):
        server = {"server": self.url, "certificate-authority": self.certificate}
        settings = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}
            ],
            "current-context": "test",
        }
        path = self.folder / f"{name}.kubeconfig"
        path.write_text(yaml.safe_dump(settings))
        return str(path)


class Namespace:
    """A new one. Its `kubeconfig` has the rights of deploy/rbac.yaml and no others."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test-{secrets.token_hex(4)}"
        self.core = f"/api/v1/namespaces/{self.name}"
        self.batch = f"/apis/batch/v1/namespaces/{self.name}"
        self.rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.name}"
        cluster.call("POST", "/api/v1/namespaces", {"metadata": {"name": self.name}})
        for item in yaml.safe_load_all(RBAC.read_text()):
            group = self.core if item["apiVersion"] == "v1" else self.rbac
            cluster.call("POST", f"{group}/{item['kind'].lower()}s", item)
        wait_for(lambda: cluster.call("GET", f"{self.core}/serviceaccounts/default"))
        self.kubeconfig = self.kubeconfig_of("nightrig")

    def kubeconfig_of(self, account):
        token = self.cluster.call("POST", f"{self.core}/serviceaccounts/{account}/token", {"spec": {}})
        return self.cluster.kubeconfig(f"{self.name}-{account}", token["status"]["token"], self.name)

    def all(self, kind):
        return self.cluster.call("GET", f"{self.batch if kind == 'jobs' else self.core}/{kind}")["items"]

    def requests(self):
        """Each request that its accounts made, as (verb, resource), from the server's audit log."""
        lines = (self.cluster.folder / "audit.log").read_text().splitlines()
        entries = [json.loads(line) for line in lines if f"serviceaccount:{self.name}:" in line]
        return [(entry["verb"], _resource(entry["objectRef"])) for entry in entries]

    def clear(self):
        self.cluster.call("DELETE", f"{self.batch}/jobs", {"propagationPolicy": "Background"})


def _resource(reference):
    return "/".join(filter(None, [reference["resource"], reference.get("subresource")]))


def add_node(cluster, name, port, resources, labels):
    cluster.call("DELETE", f"/api/v1/nodes/{name}")
    cluster.call("POST", "/api/v1/nodes", {"metadata": {"name": name, "labels": labels}})
    capacity = {"cpu": "64", "memory": "256Gi", "pods": "1000", **resources}
    status = {
        "capacity": capacity,
        "allocatable": capacity,
        "conditions": [{"type": "Ready", "status": "True"}],
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }
    cluster.call("PATCH", f"/api/v1/nodes/{name}/status", {"status": status})
    cluster.call("PATCH", f"/api/v1/nodes/{name}", {"spec": {"taints": None}})


@contextlib.contextmanager
def control_plane(folder):
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    port, token = free_port(), secrets.token_hex(16)
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    (folder / "admin.json").write_text(json.dumps([f"https://127.0.0.1:{port}", token]))
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    (folder / "audit.yaml").write_text(yaml.safe_dump(AUDIT))
    request = """req -x509 -newkey rsa:2048 -nodes -keyout tls.key -out tls.crt -subj /CN=test
        -addext subjectAltName=IP:127.0.0.1"""
    subprocess.run([need("openssl"), *request.split()], cwd=folder, check=True, capture_output=True)
    cluster = Cluster(folder)
    cluster.kubeconfig("admin", token)
    with contextlib.ExitStack() as running:

        def start(program, options):
            with (folder / f"{program}.log").open("w") as log:
                process = subprocess.Popen(
                    [need(program), *options.split()], cwd=folder, env={}, stdout=log, stderr=log
                )
            running.callback(process.wait)
            running.callback(process.kill)

        start(
            "etcd",
            f"""--data-dir etcd --unsafe-no-fsync --listen-client-urls {store} --advertise-client-urls {store}
            --listen-peer-urls {peers} --initial-advertise-peer-urls {peers}
            --initial-cluster default={peers}""",
        )
        start(
            "kube-apiserver",
            f"""--etcd-servers {store} --bind-address 127.0.0.1 --advertise-address 127.0.0.1
            --secure-port {port} --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24
            --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv
            --authorization-mode RBAC --service-account-issuer https://127.0.0.1
            --service-account-key-file tls.key --service-account-signing-key-file tls.key
            --kubelet-client-certificate tls.crt --kubelet-client-key tls.key
            --kubelet-preferred-address-types InternalIP
            --audit-policy-file audit.yaml --audit-log-path audit.log""",
        )
        wait_for(cluster.ready, 300)
        common = "--kubeconfig admin.kubeconfig --secure-port 0 --leader-elect=false --kube-api-qps 200"
        start("kube-controller-manager", f"{common} --controllers {CONTROLLERS}")
        start("kube-scheduler", common)
        yield cluster


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with control_plane(Path(sys.argv[1]).absolute()):
        print("ready", flush=True)
        signal.pause()
