"""Images and containers, on a real engine."""

import contextlib
import io
import json
import os
import secrets
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from nightrig.concurrency import in_background
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.runtime import owner
from nightrig.values.attempt import Order
from nightrig.values.device import Access
from nightrig.values.suite import Suite
from support.runtimes import Rig, derived_image, orchestrator, processes_with, told
from support.services import free_port, wait_for


@pytest.fixture(scope="module")
def job(docker):
    return docker.plain()


@pytest.fixture(scope="module")
def tiny_image(engine, base_image):
    """Python and the few programs that nightrig asks of an image: a tenth of the base to push and pull."""
    name = f"nightrig-test/tiny:{engine.images.get(base_image).short_id[7:]}"
    programs = "bash,sh,env,cat,chmod,cp,grep,id,ln,mkdir,python3.11"
    copy = (
        f"mkdir -p /tiny/{{tmp,usr/bin}} && set -- /usr/bin/{{{programs}}} && ln -s usr/bin /tiny/bin && "
        "cp -RL --parents $@ $(ldd $@ | grep -o '/lib[^ ]*') /etc/{passwd,group} /usr/lib/python3.11 "
        "/lib/*-gnu/lib{gcc_s,dl,pthread,rt,util}.so.? /tiny && "
        "find /tiny -name __pycache__ -prune -exec rm -r {} + && chmod 1777 /tiny/tmp"
    )
    text = f"FROM {base_image}\nRUN {json.dumps(['bash', '-c', copy])}\nFROM scratch\nCOPY --from=0 /tiny /"
    engine.images.build(fileobj=io.BytesIO(text.encode()), tag=name, rm=True, forcerm=True)
    return name


@pytest.fixture
def own(tmp_path, engine, tiny_image):
    """A host with a base image of its own."""
    rig = Rig(tmp_path / "host", "docker", derived_image(engine, tiny_image))
    yield rig
    rig.clear()
    for name in engine.api.images(rig.base, quiet=True):
        engine.images.remove(name)


def test_a_change_rebuilds_its_layer_and_those_above_once(docker):
    def lock(dependency, torch, source):
        wheels = docker.wheel("beta", dependency), docker.wheel("torch", torch, "torch")
        return docker.lock(*wheels, source=docker.tree({"file": source}))

    def built(*locks):
        said = []
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: docker.runtime.prepare(each, said.append, threading.Event()), locks))
        return [line.split()[2] for line in said if line.startswith("building ")]

    docker.prepare(docker.lock())
    side_by_side = lock("1", "1", "a"), lock("1", "1", "b"), lock("1", "1", "a")
    assert built(*side_by_side) == ["dependencies", "torch", "suite", "suite"]
    assert built(lock("1", "2", "b")) == ["torch", "suite"]
    assert built(lock("2", "2", "b")) == ["dependencies", "torch", "suite"]
    assert built(*side_by_side) == []


def test_an_image_holds_no_wheel_and_no_secret(docker, engine, monkeypatch):
    monkeypatch.setenv("MINE", "very-secret")
    monkeypatch.setenv("https_proxy", "http://me:very-secret@127.0.0.1:9")
    rig = docker.with_host(secrets=("MINE",))
    template = 'FROM {{ base }}\nRUN test -n "$https_proxy" && test -z "$MINE"\n'
    prepared = rig.prepare(rig.lock(rig.wheel("alpha", layer="tools"), template=template))
    recorded = [engine.api.inspect_image(prepared.place), engine.api.history(prepared.place)]
    assert "very-secret" not in json.dumps(recorded)
    find = "find / -xdev -name 'alpha*.whl' -o -path '/run/nightrig/*' -o -name 'uv-*.lock' -size +0"
    assert engine.containers.run(prepared.place, ["bash", "-c", find], remove=True) == b""


def test_a_job_runs_as_the_caller_with_what_tests_need(docker, job, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "models").mkdir(0o777)
    (tmp_path / "ca.pem").write_text("certificates")
    rig = docker.with_host(
        mounts=(f"{tmp_path}/data:/data",),
        model_cache=f"{tmp_path}/models",
        ca_bundle=f"{tmp_path}/ca.pem",
        shm_size=200 << 20,
    )
    user = os.getuid() or 1234
    rig.runtime.engine.user = f"{user}:{user}"
    staged = rig.stage(
        job,
        """
        import getpass, pwd, resource, shutil
        os.makedirs(os.environ["HF_HOME"])
        (Path.home() / "file").touch()
        sh("pip uninstall alpha")
        tell(
            name=getpass.getuser() == pwd.getpwuid(os.getuid()).pw_name,
            ran=sh("echo echo ran >data.txt && chmod +x data.txt && ./data.txt"),
            init=os.getppid(),
            core=resource.getrlimit(resource.RLIMIT_CORE)[0],
            shm=shutil.disk_usage("/dev/shm").total,
            data=os.access("/data", os.R_OK) and bool(os.statvfs("/data").f_flag & os.ST_RDONLY),
            trust={Path(os.environ[n]).read_text() for n in ("SSL_CERT_FILE", "PIP_CERT")}.pop(),
            powers=sh("grep CapEff /proc/self/status").split()[1].strip("0"),
        )
        """,
    )
    staged[3].mkdir()
    for folder in (staged[3], tmp_path / "models"):
        folder.chmod(0o777)
    assert rig.runtime.run(*staged, print, threading.Event()).error == ""
    expected = {"name": True, "ran": "ran", "init": 1, "core": -1, "shm": 200 << 20, "data": True}
    assert told(staged) == expected | {"trust": "certificates", "powers": ""}
    assert (staged[3] / "facts.json").stat().st_uid == (tmp_path / "models/huggingface").stat().st_uid == user


def test_stack_tools_work_without_privilege(docker, wheelhouse):
    tools = [docker.locked(next(wheelhouse.glob(f"{name}-*")), "tools") for name in ("pystack", "py_spy")]
    facts = docker.look(
        docker.prepare(docker.lock(*tools)),
        """
        import ctypes, importlib.util
        hang = "import ctypes, time; ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1), 0, 0, 0)\\n"
        hang += "def stuck(): print(flush=True); time.sleep(300)\\nstuck()"
        child = subprocess.Popen([sys.executable, "-c", hang], stdout=subprocess.PIPE)
        child.stdout.readline()
        tools = os.environ["NIGHTRIG_TOOLS"]
        tell(stack=sh(f"{tools}/bin/py-spy dump -p {child.pid}"), tools=os.listdir(tools),
             importable=bool(importlib.util.find_spec("pystack")), devices=os.listdir("/dev"))
        """,
    )
    assert "stuck" in facts["stack"]
    assert "pystack" in facts["tools"]
    assert not facts["importable"]
    assert "kmsg" not in facts["devices"]


def test_out_of_memory_is_named(docker, job):
    ending = docker.with_host(memory=64 << 20).run(job, "b'x' * (1 << 30)")
    assert ending.out_of_memory
    assert "out of memory" in ending.error


@pytest.mark.parametrize("kind", ["nodes", "mounts"])
def test_a_container_that_cannot_start_is_an_error_and_is_removed(docker, job, engine, tmp_path, kind):
    staged = docker.stage(job, "", access=Access(**{kind: (f"{tmp_path}/absent",)}), chips=("0",))
    assert f"{tmp_path}/absent" in docker.runtime.run(*staged, print, threading.Event()).error
    assert engine.api.containers(all=True, filters={"label": f"nightrig.run={staged[0].run}"}) == []
    assert not (tmp_path / "absent").exists()


def test_sweep_leaves_all_but_the_dead(docker, engine):
    machine, boot, namespace, pid, started = owner.me().split(".")
    owners = {
        owner.me(): True,
        f"other.{boot}.{namespace}.{pid}.1": True,
        f"{machine}.{boot}.other.{pid}.1": True,
        "": True,
        f"{machine}.{boot}.{namespace}.{pid}.1": False,
        f"{machine}.before.{namespace}.{pid}.{started}": False,
    }
    made = [
        engine.api.create_container(docker.base, "true", labels={"nightrig.owner": o})["Id"] for o in owners
    ]
    docker.runtime.sweep()

    def left():
        return [bool(engine.api.containers(all=True, filters={"id": each})) for each in made]

    try:
        wait_for(lambda: left() == list(owners.values()), 20)  # Another run's sweep may be at work too.
    finally:
        for each in made:
            docker.runtime.engine.remove(each)


@contextlib.contextmanager
def relay(path, upstream):
    """The engine behind a socket of the test's own. All its connections break at the end of the block."""
    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    sockets = [listener]

    def pump(source, target):
        while data := source.recv(1 << 16):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)

    def serve():
        while True:
            near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
            sockets.extend([near, far])
            far.connect(upstream)
            in_background(lambda near=near, far=far: pump(near, far))
            in_background(lambda near=near, far=far: pump(far, near))

    in_background(serve)
    try:
        yield
    finally:
        for each in sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


def test_an_engine_that_goes_away_is_an_error(docker, job, engine, tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("s") / "s"
    upstream = os.environ["DOCKER_HOST"].removeprefix("unix://")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    staged = docker.stage(job, "tell(up=True); time.sleep(300)")
    with ThreadPoolExecutor() as pool:
        with relay(path, upstream):
            rig = docker.with_host()
            ending = pool.submit(rig.runtime.run, *staged, print, threading.Event())
            wait_for(lambda: told(staged))
        try:
            assert "the container engine does not answer" in ending.result().error
        finally:
            for each in engine.containers.list(all=True, filters={"label": f"nightrig.run={staged[0].run}"}):
                each.remove(force=True)
    with pytest.raises(InfrastructureError, match="does not answer"):
        rig.prepare(job.lock)


def test_the_images_python_must_be_the_locks(docker):
    with pytest.raises(InfrastructureError, match=r"needs Python 3\.99, and found Python 3\.11"):
        docker.prepare(docker.lock(settings={"python": "3.99"}))


def test_a_locked_base_is_never_replaced(own, engine, tiny_image):
    lock = own.runtime.pin(own.lock())
    locked = engine.images.get(own.base).id
    assert lock.base_digest == locked
    derived_image(engine, tiny_image, "ENV BASE=new", name=own.base)
    prepared = own.prepare(lock)
    assert "is another image now" in prepared.notes[0]
    assert "BASE" not in own.look(prepared, "tell(**os.environ)")

    own.runtime.prune(3600, own.said.append)
    assert engine.images.get(prepared.place)
    own.runtime.prune(0, own.said.append)
    assert f"removed image {prepared.place}" in own.said
    assert engine.api.images(prepared.place) == []
    with pytest.raises(InfrastructureError, match=f"locked on base image {locked}.*is another image now"):
        own.prepare(lock)


def test_a_base_that_cannot_be_pulled(docker, registry, monkeypatch):
    with pytest.raises(InfrastructureError, match=r"(?s)is not in its registry.*base_images"):
        docker.prepare(docker.lock(base_image=f"{registry}/absent:1"))
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "0.6")
    with pytest.raises(InfrastructureError, match=r"could not pull.*refused"):
        docker.prepare(docker.lock(base_image=f"127.0.0.1:{free_port()}/absent:1"))


def test_a_package_manager_with_no_network_is_an_error(docker):
    """The nightlies' end-to-end test installs real ones."""
    with pytest.raises(InfrastructureError, match=r"(?s)system packages.*Failed to fetch"):
        docker.with_host(network="none").prepare(docker.lock(suite=Suite(system=("libgl",))))


def test_a_broken_credentials_helper_is_named(docker, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"credsStore": "absent"}')
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    rig = docker.with_host()
    with pytest.raises(InfrastructureError, match=r"credentials helper.*docker-credential-absent"):
        rig.prepare(rig.lock(template="FROM {{ base }}\nLABEL never=built"))
    with pytest.raises(InfrastructureError, match=r"could not pull.*credentials helper"):
        rig.prepare(rig.lock(base_image="127.0.0.1:9/absent:1"))


def test_the_api_of_docker_18_09_is_enough_without_gpus(docker, job):
    rig = docker.with_host()
    rig.runtime.engine._api._version = "1.39"
    assert rig.look(job, "tell(ran=True)")
    assert "too old" in rig.run(job, "", access=Access(gpus=True), chips=("0",)).error


def test_gdb_is_a_layer_above_the_jobs_image(docker, job, engine):
    """apt-get is a stand-in here, since gdb takes 150 MB."""
    script = '#!/bin/sh\\necho "$@" >>/installed\\n'
    prepared = replace(
        job, place=derived_image(engine, job.place, f"RUN printf '{script}' >/usr/bin/apt-get")
    )
    staged = docker.stage(
        prepared, "tell(apt=sh('cat /installed'))", order=Order(attempt="1", interactive="core")
    )
    assert orchestrator(docker, "run", *staged, stdin=subprocess.DEVNULL).wait() == 0
    engine.images.remove(prepared.place)
    assert told(staged)["apt"].endswith(" gdb")


def test_cancel_ends_an_image_build(docker):
    mark = f"300.{secrets.randbelow(10**9)}"
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        preparing = pool.submit(
            docker.prepare, docker.lock(template=f"FROM {{{{ base }}}}\nRUN sleep {mark}"), cancel
        )
        wait_for(lambda: processes_with(f"sleep\0{mark}") or preparing.done())
        cancel.set()
        with pytest.raises(Cancelled):
            preparing.result()
    wait_for(lambda: not processes_with(mark))


@pytest.mark.slow
def test_a_fleet_builds_each_layer_once(own, engine, registry, tmp_path, monkeypatch):
    def host(name):
        """Another host, which starts with none of the fleet's images."""
        for rig in fleet:
            rig.runtime.prune(0, print)
        fleet.append(Rig(tmp_path / name, "docker", own.base, registry=f"{registry}/fleet"))
        return fleet[-1]

    def lock(rig, torch):
        return rig.lock(rig.wheel("torch", torch, "torch"))

    fleet = []
    first = host("first")
    shared = first.prepare(lock(first, "1"))
    assert shared.lock.image.startswith(f"{registry}/fleet@sha256:")
    assert first.prepare(lock(first, "1")) == shared
    assert first.said == []

    second = host("second")
    assert second.prepare(lock(second, "1")) == shared
    assert second.built() == []
    second.prepare(lock(second, "2"))
    assert second.built() == ["the torch layer"]

    third = host("third").with_host()
    facts = third.look(third.prepare(shared.lock), "import torch; tell(torch=torch.__version__)")
    assert (facts, third.built()) == ({"torch": "1"}, [])

    gone = third.prepare(replace(lock(third, "1"), image=f"{registry}/fleet@sha256:{'0' * 64}"))
    assert "built again from the lock" in gone.notes[0]
    assert gone.lock.image == ""

    # The registry's image as a base: it is pinned without a pull, and then pulled by that digest.
    name = shared.place.replace("nightrig", f"{registry}/fleet")
    third.runtime.prune(0, print)
    pinned = third.runtime.pin(third.lock(base_image=name))
    assert (pinned.base_digest, engine.api.images(name)) == (shared.lock.image, [])
    third.runtime.images.bases.image(pinned, print, threading.Event())
    assert third.with_host().runtime.pin(third.lock(base_image=name)) == pinned
    engine.images.remove(name)

    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "0.1")
    alone = third.with_host(registry=f"127.0.0.1:{free_port()}/fleet").prepare(lock(third, "3"))
    assert (alone.lock.image, len(alone.notes)) == ("", 1)
    assert "was not shared" in alone.notes[0]
    third.clear()
    assert engine.api.images(f"{registry}/fleet") == []
