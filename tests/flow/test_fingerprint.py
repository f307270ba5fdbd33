"""A lock's fingerprint changes with every field, except those that are the host's own."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from nightrig.flow.run_folder import RunFolder
from nightrig.values.device import Device
from nightrig.values.job import Indexes
from nightrig.values.lock import Lock, Tree, Wheel
from nightrig.values.suite import Suite

TORCH = Wheel("torch", "2.13.0", "torch.whl", "a" * 64, "torch", url="https://one.example/torch.whl")
NUMPY = Wheel("numpy", "2.3.0", "numpy.whl", "b" * 64, "dependencies")
LOCK = Lock(job="job", axes={}, settings={}, suite=Suite(), device=Device(), wheels=(TORCH, NUMPY))
TESTED = {
    "job": "other",
    "axes": {"torch": "nightly"},
    "settings": {"cann": "9.0"},
    "suite": Suite(retries=7),
    "device": Device(env={"A": "1"}),
    "template": "FROM other",
    "torch": "2.14.0",
    "torch_commit": "abc",
    "wheels": (replace(TORCH, sha256="c" * 64), NUMPY),
    "source": Tree("git", commit="abc"),
    "installs_source": True,
    "backend_source": Tree("git", commit="abc"),
    "base_image": "cann:9.0",
    "baseline": "d" * 64,
    "seed": 1,
}
HOSTS_OWN = {
    "format": 0,
    "indexes": Indexes(default="https://mirror.example"),
    "base_digest": "sha256:1",
    "image": "registry.example/job@sha256:2",
    "notes": ("a note",),
}


@pytest.mark.parametrize("field", Lock.__struct_fields__)
def test_each_field_counts_unless_it_is_the_hosts_own(field):
    changed = replace(LOCK, **{field: (TESTED | HOSTS_OWN)[field]})
    assert (changed.fingerprint() == LOCK.fingerprint()) == (field in HOSTS_OWN)


def test_mirrors_builds_and_tools_do_not_count():
    mirrored = replace(TORCH, url="https://two.example/torch.whl")
    built = Wheel("backend", "1", "backend.whl", "e" * 64, "torch", built=True)
    tool = Wheel("pystack", "1", "pystack.whl", "f" * 64, "tools")
    assert replace(LOCK, wheels=(NUMPY, mirrored, built, tool)).fingerprint() == LOCK.fingerprint()


def test_a_stored_locks_fingerprint_never_changes():
    """Attempts record it. If it changed, stored runs could not be judged or resumed after an upgrade."""
    (folder,) = Path(__file__).parents[1].glob("formats/1/store/2*")
    assert RunFolder(folder).lock("cpu-none-sample").fingerprint().startswith("ab0f1210abbfb9cf")
