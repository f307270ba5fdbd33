"""The shipped npu profile in a real container, with stand-ins for CANN's image, the chips and the driver."""

import grp
import os
import textwrap
from pathlib import Path

import pytest
from msgspec.structs import replace

from nightrig.config.project import Project
from nightrig.templates import device_for
from nightrig.values.device import Access
from support.runtimes import Rig, derived_image

TOOLKIT = "/usr/local/Ascend/cann-9.1.0"

CANN = f"""\
mkdir -p {TOOLKIT}/python/site-packages/tbe {TOOLKIT}/bin {TOOLKIT}/x86_64-linux /image/python \
    /usr/local/Ascend/ascend-toolkit /usr/local/Ascend/nnal/atb {TOOLKIT}/share/info/ascendnpu-ir/bin
echo export COMPILER=found >{TOOLKIT}/share/info/ascendnpu-ir/bin/set_env.sh
touch {TOOLKIT}/python/site-packages/tbe/__init__.py /image/python/from_image.py
echo version=9.1.0 >{TOOLKIT}/x86_64-linux/ascend_toolkit_install.info
ln -s /bin/false {TOOLKIT}/bin/python
printf '%s\\n' 'export ASCEND_TOOLKIT_HOME={TOOLKIT} PATH={TOOLKIT}/bin:$PATH' \
    'export PYTHONPATH={TOOLKIT}/python/site-packages:$PYTHONPATH' \
    'export LD_LIBRARY_PATH={TOOLKIT}/lib64:$LD_LIBRARY_PATH' >/usr/local/Ascend/ascend-toolkit/set_env.sh
printf '%s\\n' '[ $# = 0 ] || exit 1' 'false' 'export ATB_HOME_PATH=/atb$UNSET' \
    >/usr/local/Ascend/nnal/atb/set_env.sh
"""

# The vendor's build script. It fails without the toolkit's variables, or without the night's torch.
BUILD = """
test "$1" = --python=3.11 && test -n "$ATB_HOME_PATH"
python -c 'import tbe, torch; open("torch_npu.py", "w").write(f"against = {torch.__version__!r}")'
python -c 'import setuptools; setuptools.setup(name="torch_npu", version="3.0", py_modules=["torch_npu"])' \
    bdist_wheel
"""

LOOK = """
import glob, stat, from_image, tbe, torch_npu
host = os.environ["STAND_IN"]
driver = Path(host, "driver/version.info")
tell(
    nodes=sorted(os.path.basename(p) for p in glob.glob(host + "/dev/*") if stat.S_ISCHR(os.stat(p).st_mode)),
    opened=[len(open(p, "rb").read(1)) for p in glob.glob(host + "/dev/davinci[0-9]")],
    visible=os.environ.get("ASCEND_RT_VISIBLE_DEVICES"),
    driver=driver.read_text(),
    read_only=bool(os.statvfs(driver).f_flag & os.ST_RDONLY),
    groups=os.getgroups(),
    libraries=sh("echo $LD_LIBRARY_PATH"),
    atb=os.environ["ATB_HOME_PATH"],
    compiler=os.environ["COMPILER"],
    source_is_importable=os.getcwd() in sys.path,
    toolkit=sh(os.environ["TOOLKIT_COMMAND"]),
    against=torch_npu.against,
    system=sh("cat /system-step"),
)
"""


@pytest.fixture
def rig(tmp_path, engine, base_image):
    base = derived_image(
        engine,
        base_image,
        "RUN " + " && ".join(CANN.splitlines()),
        "ENV PYTHONPATH=/image/python:$PYTHONPATH LD_LIBRARY_PATH=/driver/lib64:$LD_LIBRARY_PATH",
        'ENTRYPOINT ["/bin/false"]',
    )
    rig = Rig(tmp_path / "host", "docker", base, forward=("STAND_IN", "TOOLKIT_COMMAND"))
    yield rig
    rig.clear()
    engine.images.remove(base)


def stand_in_profile(root: Path, group):
    for folder in ("images", "dev", "driver/lib64"):
        (root / folder).mkdir(parents=True)
    for name in [*(f"davinci{chip}" for chip in range(8)), "davinci_manager", "hisi_hdc", "devmm_svm"]:
        (root / "dev" / name).symlink_to("/dev/zero")
    (root / "driver/version.info").write_text("Version=25.5.1\n")
    (root / "images/lab.yaml").write_text(
        textwrap.dedent(f"""\
        extends: npu
        host:
          node: {root}/dev/davinci{{chip}}
          nodes: [{root}/dev/davinci_manager, {root}/dev/hisi_hdc]
          optional_nodes: [{root}/dev/devmm_svm, {root}/dev/uburma/*]
          mounts: [{root}/driver/lib64, {root}/driver/version.info]
          groups: [{group.gr_name}, HwHiAiUser]
        """)
    )
    return Project(root).device("lab")


@pytest.mark.parametrize("cann", ["8.3.RC1", "8.5.0.alpha002", "8.5.0", "9.0.0-beta.1"])
def test_the_compilers_script_is_asked_of_the_images_that_have_it(tmp_path, cann):
    profile = Project(tmp_path).device("npu")
    script = device_for(profile, {**profile.axes, "device": "npu", "cann": cann}).activate[1]
    newer = f"/usr/local/Ascend/cann-{cann}/share/info/ascendnpu-ir/bin/set_env.sh"
    assert script == (newer if cann in ("8.5.0", "9.0.0-beta.1") else "/dev/null")


def test_what_an_npu_job_sees(rig, tmp_path, wheelhouse, monkeypatch):
    group = next(group for group in grp.getgrall() if group.gr_gid not in (0, os.getgid()))
    profile = stand_in_profile(tmp_path, group)
    settings = rig.lock(settings={**profile.axes, "device": "lab"}).settings
    device = device_for(profile, settings)
    lock = rig.lock(
        rig.wheel("torch", "3.0.dev1", "torch"),
        rig.locked(next(wheelhouse.glob("setuptools-*")), "build"),
        settings=settings,
        device=replace(device, host=Access()),
        backend_source=rig.tree({"ci/build.sh": "set -e" + BUILD}),
        template="FROM {{ base }}\nSHELL {{ shell }}\nRUN echo {{ cann }} $ATB_HOME_PATH >/system-step\n",
    )
    monkeypatch.setenv("STAND_IN", str(tmp_path))
    monkeypatch.setenv("TOOLKIT_COMMAND", device.toolkit)
    prepared = rig.prepare(lock)

    facts = rig.look(prepared, LOOK, access=device.host, chips=("5", "3"))
    assert group.gr_gid in facts.pop("groups")
    assert facts == {
        "nodes": ["davinci3", "davinci5", "davinci_manager", "devmm_svm", "hisi_hdc"],
        "opened": [1, 1],
        "visible": "0,1",
        "driver": "Version=25.5.1\n",
        "read_only": True,
        "libraries": f"{TOOLKIT}/lib64:/driver/lib64",
        "atb": "/atb",
        "compiler": "found",
        "source_is_importable": False,
        "toolkit": "9.1.0",
        "against": "3.0.dev1",
        "system": "9.1.0 /atb",
    }
    on_the_cpu = rig.look(prepared, LOOK, access=device.host)
    assert (on_the_cpu["nodes"], on_the_cpu["visible"]) == ([], None)
