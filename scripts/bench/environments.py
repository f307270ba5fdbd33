"""Making a job ready, against doing it by hand.

    python scripts/bench/environments.py [local] [docker]

Both sides read the same wheels from a folder, so no download is timed. Both clocks stop at the first result
of a test that imports torch, so both sides compile only the modules that it imports. The Docker half needs
the engine and base image of scripts/services.
"""

import functools
import hashlib
import os
import platform
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import zipfile
from pathlib import Path

from measure import medians, row
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from nightrig.cache import Cache
from nightrig.runtime import open_runtime
from nightrig.runtime.base import fill_inbox
from nightrig.values.attempt import Attempt, Order
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.lock import Lock, Wheel
from nightrig.values.suite import Suite

REQUIREMENTS = ["torch==2.13.0", "numpy", "pytest"]
TOOLS = ["pystack", "py-spy", "zstandard"]
TEST = "import torch\n\n\ndef test_sum():\n    assert torch.ones(4).sum() == 4\n"
ONE_STAGE = """\
FROM {base}
COPY wheels /wheels
RUN python3 -m venv /env && /env/bin/pip install -q --no-compile --no-index -f /wheels {requirements}
COPY source /source
"""

run = functools.partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)


def download(folder: Path, requirements: list[str]) -> None:
    run([sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "-d", folder, *requirements])


def wheels_in(folder: Path, layer: str) -> list[Wheel]:
    wheels = []
    for path in folder.glob("*.whl"):
        name, version, *_ = parse_wheel_filename(path.name)
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        wheels.append(Wheel(name, str(version), path.name, sha256, "torch" if name == "torch" else layer))
    return wheels


class Job:
    """The job as `resolve` leaves it: locked, with its wheels in the cache."""

    def __init__(self, work: Path, cache: Path, runtime: str, base: str = "") -> None:
        host = Host(wheelhouses=(str(work / "wheels"), str(work / "tools")))
        self.work, self.cache = work, Cache(cache, host)
        self.runtime = open_runtime(runtime, host, self.cache)
        wheels = wheels_in(work / "wheels", "dependencies") + wheels_in(work / "tools", "tools")
        for wheel in wheels:
            self.cache.wheel(wheel)
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        self.lock = Lock(
            job="bench",
            axes={},
            settings={"device": "cpu", "python": python, "arch": platform.machine()},
            suite=Suite(pytest=()),
            device=Device(type="cpu"),
            torch=next(wheel.version for wheel in wheels if wheel.name == "torch"),
            wheels=tuple(wheels),
            source=self.cache.add_tree(work / "source"),
            base_image=base,
        )

    def prepare(self):
        return self.runtime.prepare(self.lock, lambda _: None, threading.Event())

    def test(self) -> None:
        prepared = self.prepare()
        folder = Path(tempfile.mkdtemp(dir=self.work))
        order = Order(attempt="1", pytest=(), torch=self.lock.torch)
        fill_inbox(folder / "in", order)
        attempt = Attempt("bench", prepared.lock, order)
        ending = self.runtime.run(attempt, prepared, folder / "in", folder / "out", print, threading.Event())
        assert b'"passed"' in (folder / "out/events.jsonl").read_bytes(), ending


def local(work: Path, rounds: int = 3) -> None:
    def by_hand() -> None:
        folder = Path(tempfile.mkdtemp(dir=work))
        env = {"PATH": os.defpath, "UV_CACHE_DIR": str(folder / "uv"), "VIRTUAL_ENV": str(folder / "env")}
        run([find_uv_bin(), "venv", "-q", "--python", sys.executable, folder / "env"], env=env)
        run(
            [find_uv_bin(), "pip", "install", "-q", "--no-index", "-f", work / "wheels", *REQUIREMENTS],
            env=env,
        )
        run(
            [folder / "env/bin/python", "-m", "pytest", "-p", "no:cacheprovider"],
            env=env,
            cwd=work / "source",
        )

    jobs = [Job(work, work / f"cache-{number}", "local") for number in range(rounds)]
    ours, peer = medians(lambda: jobs.pop().test(), by_hand, rounds=rounds)
    row("a new local environment with torch, to the first result, against uv by hand", ours, peer, 1.25)


def docker(work: Path) -> None:
    import docker

    engine = docker.from_env(timeout=900)
    base, name = os.environ["NIGHTRIG_TEST_BASE_IMAGE"], f"nightrig-bench:{secrets.token_hex(4)}"
    context = work / "context"

    def next_night() -> Job:
        """The same torch under another hash, which is all that either cache looks at."""
        (path,) = (work / "wheels").glob("torch-*")
        os.replace(shutil.copy(path, work / "next"), path)
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = secrets.token_hex().encode()
        return Job(work, work / "cache", "docker", base)

    def one_stage() -> None:
        engine.images.build(path=str(context), tag=name, rm=True, forcerm=True)
        engine.containers.run(name, ["/env/bin/pytest", "/source"], remove=True, network_mode="none")

    job = next_night()
    try:
        job.prepare()
        job.runtime.engine.wait_for_removals(threading.Event())
        job = next_night()
        for folder in ("wheels", "source"):
            shutil.copytree(work / folder, context / folder)
        (context / "Dockerfile").write_text(ONE_STAGE.format(base=base, requirements=" ".join(REQUIREMENTS)))
        peer, ours = map(float, medians(one_stage, job.test, rounds=1))  # A container's CPU time is unknown.
        row("a new nightly's image, to the first result, against a Dockerfile with pip", ours, peer, 0.3)
    finally:
        job.runtime.prune(0, lambda _: None)
        if engine.api.images(name):
            engine.images.remove(name)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        work = Path(folder)
        download(work / "wheels", REQUIREMENTS)
        download(work / "tools", TOOLS)
        (work / "source").mkdir()
        (work / "source/test_sum.py").write_text(TEST)
        for name in sys.argv[1:] or ("local", "docker"):
            {"local": local, "docker": docker}[name](work)


if __name__ == "__main__":
    main()
