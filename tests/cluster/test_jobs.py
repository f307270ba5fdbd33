"""Single attempts on the test cluster, with a snippet in the agent's place."""

import hashlib
import json
import os
import threading
from pathlib import Path

import pytest
import yaml
from msgspec.structs import replace

from nightrig.concurrency import in_background
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.runtime.kubernetes import RIGHTS
from nightrig.runtime.kubernetes.api import ApiError
from nightrig.values.attempt import AttemptExit
from nightrig.values.device import Access, Reading
from nightrig.values.host import Kubernetes
from support.cluster import RBAC
from support.cluster_node import CHIP
from support.runtimes import Rig
from support.services import wait_for

pytestmark = pytest.mark.xdist_group("cluster")

WAITS = """
import signal
signal.signal(signal.SIGTERM, lambda *_: sys.exit(130))
(OUT / "output.log").write_text("waiting")
while not os.path.exists("/notes/go"):
    time.sleep(0.05)
"""


class Running:
    def __init__(self, rig, lock, code, files=(), cancel=None, **fields):
        self.cancel = cancel or threading.Event()
        self.attempt, prepared, inbox, self.out = rig.stage(rig.prepare(lock), code, **fields)
        self.attempt = replace(self.attempt, run="one-run")
        for name, data in dict(files).items():
            (inbox / name).write_bytes(data)
        self.future = in_background(
            lambda: rig.runtime.run(self.attempt, prepared, inbox, self.out, rig.said.append, self.cancel)
        )

    def until_waiting(self):
        log = self.out / "output.log"
        wait_for(lambda: (log.exists() and log.read_bytes().startswith(b"waiting")) or self.future.done())
        assert not self.future.done(), self.ending
        return self

    @property
    def ending(self):
        return self.future.result(120)


@pytest.fixture
def rig(space, registry, tmp_path):
    def make(cluster=None, mounts=(), **settings):
        mounts = (f"{tmp_path}:/notes", *mounts)
        kubernetes = Kubernetes(**(cluster or {}))
        return Rig(
            tmp_path, "kubernetes", registry=f"{registry}/x", mounts=mounts, kubernetes=kubernetes, **settings
        )

    return make


def npu(lock, tmp_path, constraint):
    version = tmp_path / "version.info"
    version.write_text("Version=25.2.0\n")
    access = Access(
        resource=CHIP,
        status=("cat", str(version)),
        mounts=(str(version),),
        driver=Reading(str(version), pattern=r"^Version=(\S+)"),
    )
    return replace(lock, settings=lock.settings | {"device": "npu", "driver": constraint}), access


def test_large_files_travel_whole_over_connections_that_break(rig, lock, node, tmp_path):
    code = f"""{WAITS}
import hashlib
(OUT / "artifacts/deep").mkdir(parents=True)
(OUT / "artifacts/link").symlink_to("/etc/passwd")
(OUT / "artifacts/empty").touch()
(OUT / "artifacts/deep/big").write_bytes(Path(sys.argv[1], "big").read_bytes() * 20)
"""
    big = os.urandom(3 << 20)
    job = Running(rig(), lock, code, {"big": big}).until_waiting()
    node.cut_streams()
    (tmp_path / "go").touch()
    copy = job.out / "artifacts/deep/big"
    wait_for(lambda: copy.exists() or job.future.done())
    node.cut_streams()
    assert job.ending == AttemptExit()
    assert hashlib.sha256(copy.read_bytes()).digest() == hashlib.sha256(big * 20).digest()
    assert sorted(path.name for path in (job.out / "artifacts").iterdir()) == ["deep", "empty"]


def test_what_a_pod_is_given(rig, lock, space, tmp_path, monkeypatch):
    secret = "pa$$word $(HOME)"
    for name, value in {"DB_PASSWORD": secret, "AWS_SECRET_ACCESS_KEY": "store-key"}.items():
        monkeypatch.setenv(name, value)
    code = f"""
(OUT / "artifacts").mkdir(exist_ok=True)
seen = dict(env=dict(os.environ), shm=sh("stat -f -c '%T %b %S' /dev/shm").split())
(OUT / "artifacts/seen").write_text(json.dumps(seen)){WAITS}"""
    taint = {"key": "team", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": "30"}
    cluster = {"tolerations": (taint,), "image_pull_secrets": ("login",), "cpu": "500m"}
    lock, access = npu(lock, tmp_path, ">=25.2")
    host = rig(cluster, secrets=("DB_PASSWORD", "AWS_*"), shm_size=128 << 20)
    job = Running(host, lock, code, access=access, devices=2).until_waiting()
    (made,), (pod,), (kept,) = (space.all(kind) for kind in ("jobs", "pods", "secrets"))
    (tmp_path / "go").touch()
    assert job.ending == AttemptExit()

    seen, spec = json.loads((job.out / "artifacts/seen").read_text()), pod["spec"]
    assert seen["env"]["DB_PASSWORD"] == secret and "AWS_SECRET_ACCESS_KEY" not in seen["env"]
    assert (seen["shm"][0], int(seen["shm"][1]) * int(seen["shm"][2])) == ("tmpfs", 128 << 20)
    assert "word $" not in json.dumps([made, pod])
    assert kept["metadata"]["ownerReferences"][0]["uid"] == made["metadata"]["uid"]
    assert not any("projected" in volume for volume in spec["volumes"])
    assert spec["containers"][0]["resources"]["requests"] == {"cpu": "500m", CHIP: "2"}
    assert taint | {"tolerationSeconds": 30} in spec["tolerations"]
    assert spec["imagePullSecrets"] == [{"name": "login"}]
    facts = json.loads((job.out / "events.jsonl").read_text())["facts"]
    assert facts == {"node": "test-node", "driver": "25.2.0"}
    assert (job.out / "artifacts/device-status-1.txt").read_text() == "Version=25.2.0\n"
    wait_for(lambda: not space.all("secrets"))


def test_a_node_with_the_wrong_driver_runs_nothing(rig, lock, tmp_path):
    lock, access = npu(lock, tmp_path, ">=26")
    job = Running(rig(), lock, WAITS, access=access, devices=1)
    assert "needs npu driver >=26, and node test-node has 25.2.0" in job.ending.error
    assert not (job.out / "output.log").exists()


def test_waiting_behind_the_runs_own_pods_is_not_a_timeout(rig, lock, tmp_path):
    host, fields = rig({"schedule_timeout": 3}), {"access": Access(resource=CHIP), "devices": 2}
    first = Running(host, lock, WAITS, **fields).until_waiting()
    second = Running(host, lock, "", **fields)
    wait_for(lambda: any(f"Insufficient {CHIP}" in line for line in host.said))
    other_arch = Running(host, replace(lock, settings=lock.settings | {"arch": "s390x"}), "")
    assert "unschedulable for 3 s" in other_arch.ending.error and "selector" in other_arch.ending.error
    assert not second.future.done()
    (tmp_path / "go").touch()
    assert (first.ending, second.ending) == (AttemptExit(), AttemptExit())


def test_an_unschedulable_pod_is_named(rig, lock, space):
    ending = Running(rig({"schedule_timeout": 1}), lock, "", access=Access(resource=CHIP), devices=3).ending
    assert "was unschedulable" in ending.error and f"Insufficient {CHIP}" in ending.error
    assert space.all("jobs") == []


def test_a_failed_pull_is_named(rig, lock):
    missing = f"{lock.image.partition('@')[0]}@sha256:{'0' * 64}"
    ending = Running(rig(), replace(lock, image=missing), "").ending
    assert "could not pull the job's image" in ending.error and missing in ending.error
    assert not ending.resumable


def test_a_pod_that_is_not_admitted_is_named(rig, lock, space):
    policy = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "baseline"}}}
    space.cluster.call("PATCH", space.core, policy)
    error = Running(rig(), lock, "").ending.error
    assert "got no pod" in error and "hostPath" in error


def test_a_job_killed_for_its_memory_is_named_and_its_output_kept(rig, lock):
    code = '(OUT / "output.log").write_text("last words")\nhoard = b"x" * (1 << 30)'
    job = Running(rig(memory=100 << 20), lock, code)
    assert job.ending.out_of_memory and "ran out of memory" in job.ending.error
    assert (job.out / "output.log").read_text() == "last words"


def test_an_eviction_by_the_node_is_named(rig, lock, node, space):
    job = Running(rig(), lock, WAITS).until_waiting()
    node.pods[space.all("pods")[0]["metadata"]["name"]].evict("The node was low on resource: memory.")
    assert job.ending.resumable and "evicted (Evicted: The node was low on" in job.ending.error


def test_a_job_that_someone_deletes_is_not_started_again(rig, lock, space):
    job = Running(rig(), lock, WAITS).until_waiting()
    space.clear()
    assert "was deleted from the cluster" in job.ending.error and not job.ending.resumable


def test_a_server_that_denies_access_for_a_moment_ends_no_job(rig, lock, node, tmp_path, monkeypatch):
    host = rig()
    job = Running(host, lock, WAITS).until_waiting()
    execute, refusals = host.runtime._api.execute, [ApiError("restarting", 403)]

    def refuse_once(*arguments):
        if refusals:
            raise refusals.pop()
        return execute(*arguments)

    monkeypatch.setattr(host.runtime._api, "execute", refuse_once)
    node.cut_streams()
    wait_for(lambda: "reconnecting: restarting" in host.said or job.future.done())
    (tmp_path / "go").touch()
    assert job.ending == AttemptExit()


def test_a_watch_that_stays_refused_is_reported_and_then_ends_the_job(rig, lock, space, monkeypatch):
    def refuse(*_):
        monkeypatch.setattr(host.runtime._api, "pods", refuse)
        raise ApiError("could not list pods: forbidden", 403)

    host = rig({"node_selector": {"rack": "none"}})
    monkeypatch.setattr(host.runtime._api, "watch_pods", refuse)
    monkeypatch.setattr("nightrig.runtime.kubernetes.following._DENIED_SECONDS", 1)
    assert "after 1 s: could not list pods: forbidden" in Running(host, lock, "").ending.error
    assert host.said.count("retrying for up to 1 s: could not list pods: forbidden") == 1
    assert space.all("jobs") == []


def test_the_supervisors_own_failure_is_shown(rig, lock):
    assert "status 1\nno luck" in Running(rig(), lock, "sys.exit('no luck')").ending.error


def test_a_cancel_deletes_its_waiting_jobs_at_once_and_no_other_part_of_the_run(
    rig, lock, space, monkeypatch
):
    ours, theirs = (rig({"node_selector": {"rack": "none"}}) for _ in range(2))
    cancel, one_by_one = threading.Event(), []
    monkeypatch.setattr(ours.runtime._api, "delete_job", one_by_one.append)
    jobs = [Running(ours, lock, "", cancel=cancel) for _ in range(3)]
    other = Running(theirs, lock, "")
    wait_for(lambda: len(space.all("pods")) == 4)
    cancel.set()
    assert ([job.ending for job in jobs], one_by_one) == ([AttemptExit()] * 3, [])
    assert len(space.all("jobs")) == 1
    other.cancel.set()
    assert (other.ending, space.all("jobs")) == (AttemptExit(), [])
    wait_for(lambda: not space.all("pods"))


def test_missing_rights_and_settings_are_named_before_any_work(rig, space, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="set `registry`"):
        Rig(tmp_path, "kubernetes")
    with pytest.raises(ConfigError, match=r"correct kubernetes\.context"):
        rig({"context": "other"})
    monkeypatch.setenv("KUBECONFIG", space.kubeconfig_of("default"))
    with pytest.raises(InfrastructureError, match=f"may not create jobs, .* in namespace {space.name}"):
        rig()
    monkeypatch.setenv("KUBECONFIG", space.cluster.kubeconfig("expired", "no-such-token"))
    with pytest.raises(InfrastructureError, match=r"could not log in .* Unauthorized"):
        rig()


def test_inside_a_pod_its_account_is_used(rig, lock, space, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(
        yaml.safe_load(Path(space.kubeconfig).read_text())["users"][0]["user"]["token"]
    )
    (tmp_path / "namespace").write_text(space.name)
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr("kubernetes.config.incluster_config.SERVICE_CERT_FILENAME", space.cluster.certificate)
    monkeypatch.setattr("nightrig.runtime.kubernetes.api._OWN_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", space.cluster.url.rpartition(":")[2])
    assert Running(rig(), lock, "").ending == AttemptExit()


def test_the_shipped_role_has_just_the_rights_that_are_checked():
    (role,) = (item for item in yaml.safe_load_all(RBAC.read_text()) if item["kind"] == "Role")
    granted = {
        (verb, *rule["apiGroups"], *rule["resources"]) for rule in role["rules"] for verb in rule["verbs"]
    }
    assert granted == set(RIGHTS)
