"""A gate's locks: only the swapped code changes, and what that code newly requires."""

import pytest

from nightrig.config.jobs import job_of_lock
from nightrig.config.project import Project
from nightrig.errors import ConfigError
from nightrig.resolve.swaps import CodeSwap, swap_code
from nightrig.values.device import Backend, Device
from nightrig.values.plan import Choice
from nightrig.values.suite import Source
from support.index import wheel


def swapped(bench, lock, **choice):
    job = job_of_lock(Project(bench.root, bench.root / "matrix.yaml"), lock, Choice(**choice))
    swap = CodeSwap(lock, job, source="sources" in choice, backend="backend" in choice)
    return swap_code([swap], bench.cache(), print, True)[lock.job]


def test_a_new_commit_keeps_the_night_s_packages_and_adds_what_it_requires(bench, index, git):
    index.add_nightly("20261201")
    index.add(wheel("kept", "1.0"), wheel("raised", "1.0"))
    repository = git.repository("suite")
    repository.commit({"requirements.txt": "kept\nraised\n"})
    night = bench.lock(
        "nightly", source=Source(git=repository.url, ref="main"), install=("-r requirements.txt",)
    )
    index.add_nightly("20261202")
    index.add(wheel("kept", "2.0"), wheel("raised", "2.0"), wheel("new", "1.0", requires=["kept"]))

    commit = repository.commit({"requirements.txt": "kept\nraised>=2\nnew\n"})
    lock = swapped(bench, night, sources=("@main",))
    assert (lock.source.commit, lock.torch) == (commit, night.torch)
    assert lock.packages == night.packages | {"raised": "2.0", "new": "1.0"}

    repository.commit({"requirements.txt": "torch>=9\n"})
    assert "A gate keeps that run's torch" in str(swapped(bench, night, sources=("@main",)))

    bench.write({"bad.patch": "--- a/none\n+++ b/none\n@@ -1 +1 @@\n-a\n+b\n"})
    error = swapped(bench, night, patches=(str(bench.root / "bad.patch"),))
    assert isinstance(error, ConfigError)
    assert "bad.patch does not apply" in str(error)


@pytest.fixture
def vendor(bench, index, git):
    """A backend with two releases, whose repository also holds its tests."""
    index.add_release("2.13.0")
    index.add(wheel("vendor", "1.0"), wheel("vendor", "2.0", requires=["torch==9", "extra"]))
    index.add(wheel("extra", "1.0"), wheel("setuptools", "80.0"), wheel("wheel", "1.0"))
    repository = git.repository("vendor")
    repository.commit({"setup.py": "", "test_a.py": ""})
    repository.git("tag", "v1.0")
    backend = {"package": "vendor", "module": "vendor", "git": repository.url, "ref": "main"}
    bench.write({"images/cpu.yaml": f"type: acme\nbackend: {backend}\n"})
    device = Device(type="acme", default_index=("*",), base_image="base", backend=Backend(**backend))
    return repository, lambda **suite: bench.lock("2.13.0", device=device, backend_version="1.0", **suite)


def test_a_backend_is_swapped_for_a_release_a_wheel_or_a_commit(bench, vendor):
    repository, lock_night = vendor
    night = lock_night()
    assert swapped(bench, night, backend="2.0").packages == night.packages | {"vendor": "2.0", "extra": "1.0"}

    file = wheel("vendor", "3.0")
    file.save(bench.root)
    given = swapped(bench, night, backend=str(next(bench.root.glob("*.whl"))))
    assert (given.packages["vendor"], len(given.blobs)) == ("3.0", 1)

    commit = repository.commit({"test_b.py": ""})
    built = swapped(bench, night, backend="@main")
    assert (built.backend_source.commit, "vendor" in built.packages) == (commit, False)
    assert "setuptools" in {each.name for each in built.wheels if each.layer == "build"}


def test_a_suite_at_the_backend_s_commit_follows_the_backend(bench, vendor):
    repository, lock_night = vendor
    night = lock_night(source=Source(git=repository.url, ref="backend"))
    commit = repository.commit({"test_b.py": ""})
    assert swapped(bench, night, backend="@main").source.commit == commit != night.source.commit
