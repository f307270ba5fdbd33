"""A project folder, a cache and a loopback index, with none of the developer's own pip settings."""

import os
import platform
import sys

from nightrig.cache import Cache
from nightrig.resolve import resolve
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.job import Indexes, Job
from nightrig.values.lock import Lock
from nightrig.values.suite import Suite
from support.index import wheel
from support.services import free_port

PYTHON = f"3.{sys.version_info.minor}"
TOOLS = ("pystack", "py-spy", "zstandard")


def isolate(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", closed_port())
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "0.01")


def closed_port():
    return f"http://127.0.0.1:{free_port()}"


class Bench:
    def __init__(self, folder, index):
        self.index = index
        self.root = folder / "project"
        self.wheelhouse = folder / "wheelhouse"
        self.cache_folder = folder / "cache"
        self.root.mkdir()
        self.wheelhouse.mkdir()
        self.host = Host()
        self.indexes = {name: url.replace("{{ variant }}", "cpu") for name, url in index.indexes.items()}
        index.add(*(wheel(name, "1.0") for name in ("pytest", *TOOLS)))

    def stock(self, *files):
        self.host = Host(wheelhouses=(str(self.wheelhouse),))
        for file in files:
            file.save(self.wheelhouse)

    def write(self, files):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def job(self, torch="none", name="job", device=None, settings=None, backend_version="", **suite):
        axes = {"device": "cpu", "torch": torch, "suite": name}
        return Job(
            id=name,
            axes=axes,
            settings={**axes, "python": PYTHON, "arch": platform.machine(), **(settings or {})},
            suite=Suite(pytest=(), **suite),
            device=device or Device(type="cpu", default_index=("*",), base_image="base"),
            backend_version=backend_version,
            indexes=Indexes(**self.indexes),
            root=self.root,
            template="FROM base",
        )

    def cache(self):
        """As a new process would see it."""
        return Cache(self.cache_folder, self.host)

    def resolve(self, *jobs, **options):
        return resolve(jobs, self.cache(), lambda text: None, **options)

    def lock(self, *args, **options):
        (outcome,) = self.resolve(self.job(*args, **options)).values()
        if not isinstance(outcome, Lock):
            raise outcome
        return outcome


def layer(lock, name):
    return {wheel.name: wheel.version for wheel in lock.wheels if wheel.layer == name}


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
