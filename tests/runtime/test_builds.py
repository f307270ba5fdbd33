"""Wheels that are built inside the job's own environment."""

import secrets
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from nightrig.errors import Cancelled, InfrastructureError, SetupError
from nightrig.values.device import Backend, Device
from nightrig.values.lock import Wheel
from nightrig.values.suite import Suite
from support.runtimes import SETUPTOOLS, processes_with
from support.services import wait_for

# As torch_npu's does, this wheel requires a torch that no nightly satisfies.
BACKEND = """
import time, torch, setuptools
open("vendor.py", "w").write(f"against = {torch.__version__!r}\\nmade = {time.time()}")
setuptools.setup(name="the-vendor", version="1.0", py_modules=["vendor"], install_requires=["torch==9"])
"""


# For what no runtime has a part in.
once = pytest.mark.parametrize("rig", ["local"], indirect=True)


def project(name):
    return {
        "pyproject.toml": f'{SETUPTOOLS}[project]\nname = "{name}"\nversion = "2.0"',
        f"src/{name}.py": "",
    }


def nightly(rig, day, *wheels, **fields):
    version = f"3.0.dev{day}"
    return rig.lock(rig.wheel("torch", version, "torch"), *wheels, torch=version, **fields)


def vendor(rig, build="", setup=BACKEND):
    backend = Backend(package="the_vendor", module="vendor", build=build)
    return {"device": Device(type="x", backend=backend), "backend_source": rig.tree({"setup.py": setup})}


def test_source_and_sdists_are_built_once_and_build_tools_stay_out(rig, setuptools):
    folder = rig.new_folder()
    rig.cache.checkout(rig.tree(project("old")), folder / "old-2.0")
    archive = shutil.make_archive(folder / "old-2.0", "gztar", folder, "old-2.0")
    sdist = Wheel("old", "2.0", "old-2.0.tar.gz", rig.cache.add(archive), "dependencies")
    fields = {"source": rig.tree(project("own")), "installs_source": True}
    rig.prepare(nightly(rig, 1, setuptools, sdist, **fields))
    assert {"old 2.0", "the suite's source"} <= set(rig.built())

    prepared = rig.prepare(nightly(rig, 2, setuptools, sdist, **fields))
    assert set(rig.built()) <= {"the torch layer", "the suite layer"}
    facts = rig.look(prepared, "import own, old; tell(listed=sh('pip list --format freeze').split())")
    assert facts["listed"] == ["old==2.0", "own==2.0", "torch==3.0.dev2"]


@once
def test_a_source_that_does_not_install(rig, setuptools):
    source = rig.tree({"setup.py": "raise SystemExit('no compiler for you')"})
    with pytest.raises(SetupError) as caught:
        rig.prepare(nightly(rig, 1, setuptools, source=source, installs_source=True))
    assert caught.value.check == "install"
    assert "no compiler for you" in caught.value.log


def test_the_backend_is_built_for_each_torch_and_its_lock_repeats_it(rig, setuptools):
    look = "import vendor, torch; tell(against=vendor.against, torch=torch.__version__, made=vendor.made)"
    fields = vendor(rig)
    first = rig.prepare(nightly(rig, 1, setuptools, **fields))
    (wheel,) = [wheel for wheel in first.lock.wheels if wheel.built]
    assert (wheel.name, wheel.layer) == ("the-vendor", "torch")
    assert rig.cache.wheel(wheel).name == wheel.filename
    for lock in (first.lock, nightly(rig, 1, setuptools, **fields)):
        assert rig.prepare(lock) == first
        assert rig.said == []

    second = rig.prepare(nightly(rig, 2, setuptools, **fields))
    facts = rig.look(second, look)
    assert facts["against"] == facts["torch"] == "3.0.dev2"

    lost = replace(first.lock, wheels=(*first.lock.wheels[:-1], replace(wheel, sha256="0" * 64)))
    again = rig.prepare(lost)
    assert again.lock == first.lock
    assert "built again" in again.notes[0]

    elsewhere = replace(first.lock, wheels=(*first.lock.wheels[:-1], second.lock.wheels[-1]))
    exact = rig.prepare(elsewhere)
    assert (exact.lock, exact.notes) == (elsewhere, ())
    assert rig.look(exact, look)["made"] == facts["made"]


@once
@pytest.mark.parametrize(
    ("build", "message"), [("echo no such op; false; true", "no such op"), ("mkdir dist", "left 0 wheels")]
)
def test_a_backend_that_does_not_build_is_tried_once(rig, build, message):
    lock = nightly(rig, 1, **vendor(rig, build))
    for tries in (1, 0):
        with pytest.raises(SetupError, match=message) as caught:
            rig.prepare(lock)
        assert caught.value.check == "backend-build"
        assert sum("the_vendor" in line for line in rig.built()) == tries


@pytest.mark.parametrize(
    ("rig", "build"),
    [("local", "kill -KILL $$"), ("docker", "kill -KILL $$"), ("local", "echo hello >/dev/full")],
    indirect=["rig"],
)
def test_a_build_that_the_host_ended_is_no_test_failure(rig, build):
    with pytest.raises(InfrastructureError, match="building the_vendor"):
        rig.prepare(nightly(rig, 1, **vendor(rig, build)))


@once
@pytest.mark.parametrize(
    ("build", "advice"),
    [
        ("CC=/absent/x86_64-linux-gnu-gcc python setup.py build_ext", r"compiler\. Install g\+\+"),
        ("PATH=/absent git describe", "needs git"),
    ],
)
def test_a_build_that_lacks_a_tool_names_it(rig, setuptools, build, advice):
    setup = "from setuptools import *; setup(ext_modules=[Extension('c', ['c.c'])])"
    with pytest.raises(InfrastructureError, match=advice):
        rig.prepare(nightly(rig, 1, setuptools, **vendor(rig, build, setup)))


def test_a_build_gets_no_secret(rig, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setenv("MINE", "not-for-builds")
    monkeypatch.setenv("ftp_proxy", "http://me:pass-word@127.0.0.1:9")
    with pytest.raises(SetupError) as caught:
        rig.with_host(secrets=("MINE",)).prepare(nightly(rig, 1, **vendor(rig, "env; false")))
    assert "ftp_proxy=http://me:***@127.0.0.1:9" in caught.value.log
    assert "HF_TOKEN" not in caught.value.log
    assert "MINE" not in caught.value.log


def test_cancel_ends_a_build(rig):
    mark = f"300.{secrets.randbelow(10**9)}"
    lock = nightly(rig, 1, **vendor(rig, f"sleep {mark}; true"))
    cancel = threading.Event()
    with ThreadPoolExecutor() as pool:
        preparing = pool.submit(rig.prepare, lock, cancel)
        wait_for(lambda: processes_with(f"sleep\0{mark}") or preparing.done())
        cancel.set()
        with pytest.raises(Cancelled):
            preparing.result()
    wait_for(lambda: not processes_with(mark))


RECORDING = """
import os, setuptools
seen = {name: os.environ.get(name) for name in ("SOC", "OWN", "GONE", "NIGHTRIG_SIM_FAULTS")}
open("NAME.py", "w").write(f"seen = {seen!r}")
setuptools.setup(name="NAME", version="1.0", py_modules=["NAME"])
"""


def test_builds_get_variables_and_only_those_that_they_get_cause_a_new_one(rig, setuptools):
    trees = {
        "backend_source": rig.tree({"setup.py": RECORDING.replace("NAME", "vendor")}),
        "source": rig.tree({"setup.py": RECORDING.replace("NAME", "plugin")}),
    }

    def prepare(soc, own, faults):
        env = {"SOC": soc, "GONE": "profile", "NIGHTRIG_SIM_FAULTS": faults}
        device = Device(type="x", backend=Backend("vendor", "vendor"), env=env)
        suite = Suite(env={"OWN": own, "GONE": None})
        prepared = rig.prepare(
            rig.lock(setuptools, device=device, suite=suite, installs_source=True, **trees)
        )
        return prepared, [title.split()[0] for title in rig.built() if not title.endswith("layer")]

    assert prepare("a", "1", "")[1] == ["vendor", "the"]
    assert prepare("a", "1", "crash:add")[1] == []
    assert prepare("a", "2", "")[1] == ["the"]
    prepared, built = prepare("it's $HOME", "{{ profile }}", "")
    assert built == ["vendor", "the"]
    facts = rig.look(prepared, "import vendor, plugin; tell(vendor=vendor.seen, plugin=plugin.seen)")
    assert {name: value for name, value in facts["vendor"].items() if value} == {
        "SOC": "it's $HOME",
        "GONE": "profile",
    }
    assert {name: value for name, value in facts["plugin"].items() if value} == {
        "SOC": "it's $HOME",
        "OWN": "cpu",
    }


@once
def test_a_pure_wheel_whose_build_imported_torch_is_built_for_each_torch(rig, setuptools):
    fields = {"source": rig.tree({"setup.py": BACKEND}), "installs_source": True}
    for day in (1, 2):
        prepared = rig.prepare(nightly(rig, day, setuptools, **fields))
    assert rig.look(prepared, "import vendor; tell(against=vendor.against)") == {"against": "3.0.dev2"}


def test_builds_have_a_stable_path_and_a_cache_that_outlasts_them(rig):
    build = """
        echo "$PWD $VIRTUAL_ENV $(ls)" >>"$NIGHTRIG_BUILD_CACHE/log"
        touch left-behind
        cat "${CCACHE_DIR%/*}/log"
        false
    """
    device = Device(type="x", backend=Backend("stable", "stable", build=build))
    for text in ("first", "second"):
        with pytest.raises(SetupError) as caught:
            rig.prepare(rig.lock(device=device, backend_source=rig.tree({"kernel.c": text})))
    first, second = caught.value.log.splitlines()
    assert first == second
    assert first.endswith(" kernel.c")
