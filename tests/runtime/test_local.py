"""The cached environments of the local runtime."""

import os
import signal
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.prepare import system
from nightrig.runtime import open_runtime, runtime_for_repro
from nightrig.values.device import Access
from nightrig.values.suite import Suite
from support.runtimes import PYTHON, Rig, orchestrator, told
from support.services import wait_for

VERSION = "import alpha; tell(version=alpha.__version__)"


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, "local")


@pytest.fixture
def job(rig):
    return rig.prepare(rig.lock(rig.wheel("alpha")))


def test_auto_says_that_it_fell_back(rig, monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")
    runtime = open_runtime("auto", rig.host, rig.cache)
    assert runtime.name == "local"
    assert "no container engine" in runtime.notes[0]
    assert "not the machine" in runtime.notes[1]
    with pytest.raises(InfrastructureError, match=r"does not answer at unix://.*--runtime local"):
        open_runtime("docker", rig.host, rig.cache)


def test_a_running_job_does_not_see_another_remove_its_packages(rig, job):
    staged = rig.stage(job, f"tell(up=True)\nwhile not (OUT / 'go').exists(): time.sleep(0.02)\n{VERSION}")
    with ThreadPoolExecutor() as pool:
        first = pool.submit(rig.runtime.run, *staged, print, threading.Event())
        wait_for(lambda: told(staged))
        rig.runtime.prune(0, rig.said.append)
        assert rig.look(job, "sh('pip uninstall -y alpha'); tell(done=True)")
        (staged[3] / "go").touch()
        assert first.result().error == ""
    assert told(staged) == {"version": "1.0"}


@pytest.mark.parametrize(
    "damage", ["open(alpha.__file__, 'a').write('__version__ = 2')", "os.remove(alpha.__file__)"]
)
def test_a_file_that_a_suite_edits_is_restored_everywhere(rig, job, damage):
    rig.look(job, f"import alpha; {damage}")
    other = rig.prepare(rig.lock(*job.lock.wheels, rig.wheel("beta")))
    assert rig.look(other, VERSION) == rig.look(job, VERSION) == {"version": "1.0"}


def test_a_new_environment_takes_the_bytecode_of_the_same_wheel_only(rig, job):
    look = (
        "import importlib.util\n"
        "was_compiled = os.path.exists(importlib.util.find_spec('alpha').cached)\n"
        "import alpha; tell(was_compiled=was_compiled, version=alpha.__version__)"
    )
    assert rig.look(job, look) == {"was_compiled": False, "version": "1.0"}
    same = rig.prepare(rig.lock(*job.lock.wheels, rig.wheel("beta")))
    assert rig.look(same, look) == {"was_compiled": True, "version": "1.0"}
    newer = rig.prepare(rig.lock(rig.wheel("alpha", "2.0")))
    assert rig.look(newer, look) == {"was_compiled": False, "version": "2.0"}


def test_processes_that_prepare_at_once_install_once(rig):
    lock = rig.lock(rig.wheel("alpha"))
    processes = [orchestrator(rig, "prepare", lock, stdout=subprocess.PIPE) for _ in range(3)]
    said = b"".join(process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert said.count(b"installing") == 1


@pytest.mark.parametrize("moment", ["bin/uv", "env/pyvenv.cfg"])
def test_a_preparation_that_was_killed_is_done_again(rig, moment):
    lock = rig.lock(rig.wheel("alpha"))
    process = orchestrator(rig, "prepare", lock)
    while process.poll() is None and not list(rig.cache.folder.glob(f"environments/*/0/{moment}")):
        pass
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert rig.look(rig.prepare(lock), VERSION) == {"version": "1.0"}


def test_a_python_or_an_architecture_that_the_host_lacks(rig):
    with pytest.raises(InfrastructureError, match=r"needs Python 3\.99.*uv python install 3\.99"):
        rig.prepare(rig.lock(settings={"python": "3.99"}))
    with pytest.raises(InfrastructureError, match="is for s390x"):
        rig.prepare(rig.lock(settings={"arch": "s390x"}))


def test_pip_is_never_the_hosts(rig, job):
    facts = rig.look(job, f"tell(pips=sh('for name in pip pip3 pip{PYTHON} uv; do command -v $name; done'))")
    assert {Path(path).parent for path in facts["pips"].split()} == {Path(job.place, "0/bin")}


def test_the_source_is_not_below_a_pytest_configuration(rig, job, tmp_path, monkeypatch):
    (tmp_path / "pytest.ini").touch()
    monkeypatch.setattr(tempfile, "tempdir", str(rig.new_folder()))
    folder = Path(rig.look(job, "tell(folder=os.getcwd())")["folder"])
    assert not folder.is_relative_to(tmp_path)
    assert not folder.exists()


@pytest.mark.parametrize("same_disk", [True, False])
def test_a_long_tmpdir_leaves_room_for_sockets_and_keeps_its_disk(rig, job, monkeypatch, same_disk):
    code = """
        import multiprocessing, tempfile
        multiprocessing.Manager().shutdown()
        tell(folder=tempfile.gettempdir(), disk=os.stat(tempfile.gettempdir()).st_dev)
    """
    with tempfile.TemporaryDirectory("t" * 80, dir="/tmp" if same_disk else "/dev/shm") as long:
        monkeypatch.setattr(tempfile, "tempdir", long)
        facts = rig.look(job, code)
        assert len(facts["folder"]) <= 32 and facts["disk"] == os.stat(long).st_dev
        assert not Path(facts["folder"]).parent.exists() and not os.listdir(long)


def test_read_only_folders_are_removed_without_roots_rights(rig, job):
    code = """
        import alpha
        for top in (os.getcwd(), os.environ["HOME"], os.environ["TMPDIR"], alpha.__path__[0]):
            os.makedirs(f"{top}/locked/deep")
            os.chmod(f"{top}/locked", 0)
        tell(folder=os.getcwd())
    """
    plain_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]
    for _ in range(2):  # The second time fails unless the environment was made again.
        staged = rig.stage(job, code)
        assert orchestrator(rig, "run", *staged, prefix=[] if os.getuid() else plain_user).wait() == 0
        assert not Path(told(staged)["folder"]).parent.exists()


def test_missing_system_packages_are_named_with_their_command(rig, monkeypatch):
    notes = rig.prepare(rig.lock(suite=Suite(system=("bash", "no-such-package")))).notes
    assert len(notes) == 1
    assert notes[0].endswith("install --no-install-recommends no-such-package")
    monkeypatch.setitem(system.LIBRARIES, "libgl", system.LIBRARIES["libgl"]._replace(linked_as=("nothing",)))
    with pytest.raises(InfrastructureError, match=r"lacks libGL\..*apt-get install .* libgl1 libglib2\.0-0$"):
        rig.prepare(rig.lock(suite=Suite(system=("libGL",))))


def test_prune_removes_only_what_was_not_used_lately(rig, job):
    recent = rig.prepare(rig.lock(rig.wheel("beta")))
    os.utime(Path(job.place, "used"), (0, 0))
    rig.runtime.prune(3600, rig.said.append)
    assert (os.path.exists(job.place), os.path.exists(recent.place)) == (False, True)
    assert rig.look(job, VERSION) == {"version": "1.0"}


def test_no_usable_temporary_folder_is_an_error_that_names_the_cause(rig, job, tmp_path, monkeypatch):
    (tmp_path / "conftest.py").touch()
    monkeypatch.setattr("nightrig.runtime.local._temporary_folders", lambda: [tmp_path])
    assert f"({tmp_path}/conftest.py): set TMPDIR" in rig.run(job, "").error


def test_a_status_command_that_cannot_run_does_not_stop_the_job(rig, job):
    staged = rig.stage(job, "tell(ran=True)", access=Access(status=("no-such-smi",)), chips=("0",))
    assert rig.runtime.run(*staged, print, threading.Event()).error == ""
    assert "cannot run no-such-smi" in (staged[3] / "artifacts/device-status-1.txt").read_text()
    assert told(staged) == {"ran": True}


def test_runtimes_by_name(rig):
    assert [runtime_for_repro(name) for name in ("auto", "local", "kubernetes")] == [
        "auto",
        "local",
        "docker",
    ]
    with pytest.raises(ConfigError, match="no runtime 'slurm'; choose one of auto, docker"):
        open_runtime("slurm", rig.host, rig.cache)
