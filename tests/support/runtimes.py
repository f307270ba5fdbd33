"""Hand-made locks, and attempts that run a snippet in the agent's place, to see a job from the inside."""

import contextlib
import io
import json
import pickle
import platform
import secrets
import shutil
import subprocess
import sys
import textwrap
import threading
import zipfile
from pathlib import Path

from packaging.utils import parse_wheel_filename

from nightrig.cache import Cache
from nightrig.runtime import open_runtime
from nightrig.values.attempt import Attempt, Order
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.lock import Lock, Wheel
from nightrig.values.suite import Suite

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

PROLOGUE = """
import json, os, subprocess, sys, time
from pathlib import Path
OUT = Path(sys.argv[2])
def tell(**facts):
    (OUT / "partial").write_text(json.dumps(facts))
    (OUT / "partial").rename(OUT / "facts.json")
def sh(command):
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
"""

ORCHESTRATOR = """
import pickle, sys, threading
from nightrig.cache import Cache
from nightrig.runtime import open_runtime
name, host, cache, method, arguments = pickle.load(open(sys.argv[1], "rb"))
runtime = open_runtime(name, host, Cache(cache, host))
if method == "prepare":
    runtime.prepare(*arguments, print, threading.Event())
else:
    sys.exit(runtime.run(*arguments, print, threading.Event()).error or 0)
"""

SETUPTOOLS = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'


def write_wheel(folder, name, version="1.0"):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}/__init__.py": f"__version__ = {version!r}\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path, "w") as archive:
        for each, text in files.items():
            archive.writestr(zipfile.ZipInfo(each), text)
    return path


def derived_image(engine, base, *instructions, name=""):
    """An image that no other test has, so that no other test has the layers built on it."""
    name = name or f"nightrig-test/own:{secrets.token_hex(6)}"
    text = "\n".join([f"FROM {base}", *instructions, f"LABEL test={secrets.token_hex(6)}"])
    engine.images.build(fileobj=io.BytesIO(text.encode()), tag=name, rm=True, forcerm=True)
    return name


class Rig:
    """One host: a cache, a runtime, and what it said."""

    def __init__(self, folder, runtime, base="", **settings):
        self.folder, self.base = Path(folder), base
        self.folder.mkdir(exist_ok=True)
        self.host = Host(**settings)
        self.cache = Cache(self.folder / "cache", self.host)
        self.runtime = open_runtime(runtime, self.host, self.cache)
        self.said = []

    def with_host(self, **settings):
        return Rig(self.folder, self.runtime.name, self.base, **settings)

    def new_folder(self):
        folder = self.folder / secrets.token_hex(4)
        folder.mkdir()
        return folder

    def locked(self, path, layer):
        name, version, *_ = parse_wheel_filename(path.name)
        return Wheel(str(name), str(version), path.name, self.cache.add(path), layer)

    def wheel(self, name, version="1.0", layer="dependencies"):
        return self.locked(write_wheel(self.new_folder(), name, version), layer)

    def tree(self, files):
        folder = self.new_folder()
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(textwrap.dedent(text))
        return self.cache.add_tree(folder)

    def lock(self, *wheels, settings=None, **fields):
        python = "3.11" if self.base else PYTHON
        settings = {"device": "cpu", "python": python, "arch": platform.machine(), **(settings or {})}
        defaults = {"suite": Suite(), "device": Device(type="cpu"), "base_image": self.base}
        return Lock(job="a-job", axes={}, settings=settings, wheels=wheels, **(defaults | fields))

    def prepare(self, lock, cancel=None):
        self.said.clear()
        try:
            return self.runtime.prepare(lock, self.said.append, cancel or threading.Event())
        finally:
            if self.runtime.name == "docker":
                self.runtime.engine.wait_for_removals(threading.Event())  # Another rig may prune next.

    def plain(self):
        """A prepared job with one package and a source."""
        return self.prepare(self.lock(self.wheel("alpha"), source=self.tree({"data.txt": "first"})))

    def stage(self, prepared, code, order=None, **fields):
        """The arguments of `Runtime.run`, without `say` and `cancel`."""
        folder = self.new_folder()
        main = folder / "in/lib/nightrig/agent/__main__.py"
        main.parent.mkdir(parents=True)
        main.write_text(PROLOGUE + textwrap.dedent(code))
        attempt = Attempt(folder.name, prepared.lock, order or Order(attempt="1"), **fields)
        return attempt, prepared, folder / "in", folder / "out"

    def run(self, prepared, code, **fields):
        return self.runtime.run(*self.stage(prepared, code, **fields), self.said.append, threading.Event())

    def look(self, prepared, code, **fields):
        """What the snippet passed to `tell`."""
        staged = self.stage(prepared, code, **fields)
        ending = self.runtime.run(*staged, self.said.append, threading.Event())
        assert ending.error == ""
        return told(staged)

    def built(self):
        return [line.removeprefix("building ") for line in self.said if line.startswith("building ")]

    def clear(self):
        self.runtime.images.prune(0, print)
        shutil.rmtree(self.folder)


def orchestrator(rig, method, *arguments, prefix=(), **options):
    """Another process, which calls `prepare` or `run` on the same host."""
    path = rig.new_folder() / "arguments"
    path.write_bytes(pickle.dumps((rig.runtime.name, rig.host, rig.cache.folder, method, arguments)))
    return subprocess.Popen([*prefix, sys.executable, "-c", ORCHESTRATOR, path], **options)


def told(staged):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((staged[3] / "facts.json").read_text())
    return None


def processes_with(mark):
    """Live processes, in containers too, whose command line holds `mark`."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if mark.encode() in path.read_bytes():
                found.append(path.parent.name)
    return found
