import hashlib
from urllib.parse import quote

import pytest
from msgspec.structs import replace

from nightrig.errors import ConfigError, InfrastructureError, NightrigError
from nightrig.resolve import nightlies, with_torch
from nightrig.values.base import digest, write_atomically
from nightrig.values.host import Host
from nightrig.values.lock import Wheel
from nightrig.values.suite import Source
from support.index import commit_of, torch, wheel
from support.jobs import closed_port, layer

NIGHTLY = "whl/nightly/cpu"


def night(day):
    return f"2.15.0.dev202612{day:02}+cpu"


def publish(index, *days, **options):
    for day in days:
        index.add_nightly(20261200 + day, **options)


def vision(index, day, torch_day, name="torchvision"):
    return index.add_sibling(name, 20261200 + day, 20261200 + torch_day)


def downloads(index):
    return [path.rpartition("/")[2] for path in index.requests if path.endswith(".whl")]


def test_the_newest_is_chosen_by_version_and_hashed(bench, index):
    index.add_nightly(20261130, series="2.9.0")
    publish(index, 1, 3)
    index.add(torch("9.0.0"))
    lock = bench.lock("nightly")
    assert (lock.torch, lock.torch_commit, lock.notes) == (night(3), commit_of(night(3)), ())
    (locked,) = (w for w in lock.wheels if w.name == "torch")
    assert locked.sha256 == hashlib.sha256(torch(night(3)).data).hexdigest()
    assert locked.url.startswith(f"{index.url}/{NIGHTLY}/")


@pytest.mark.parametrize("metadata", [True, False])
def test_a_sibling_needed_only_by_a_dependency_is_paired_by_metadata(bench, index, metadata):
    index.metadata = metadata
    publish(index, 1, 2, 4, 5)
    vision(index, 2, 1)
    paired = vision(index, 3, 2)
    vision(index, 4, 3)
    index.add(wheel("timm", "1.0", ["torch", "torchvision"]), wheel("torchvision", "0.29.0"))
    lock = bench.lock("nightly", install=("timm",))
    assert layer(lock, "torch") == {"torch": night(2), "torchvision": paired}
    assert "has no torchvision for torch 2.15.0.dev20261205" in lock.notes[0]
    if metadata:
        assert sorted(downloads(index)) == [w.filename for w in lock.wheels if w.layer == "torch"]


def test_all_jobs_share_the_newest_night_that_suits_them_all(bench, index):
    publish(index, 1, 2, 3, 4)
    for day in (1, 3):
        vision(index, day, day)
    for day in (1, 2):
        vision(index, day + 1, day, "torchaudio")
    needs = {"plain": (), "vision": ("torchvision>=0.1",), "audio": ("torchaudio",)}
    locks = bench.resolve(*(bench.job("nightly", name, install=install) for name, install in needs.items()))
    assert {lock.torch for lock in locks.values()} == {night(1)}
    assert "alone, this one would get 2.15.0.dev20261204" in locks["plain"].notes[0]
    assert index.requests.count(f"/{NIGHTLY}/torch/") == 1


def test_with_no_common_night_each_job_has_its_own_and_says_so(bench, index):
    publish(index, 1, tag="cp310-cp310-manylinux_2_28_aarch64")
    publish(index, 2, tag="cp313-cp313-linux_x86_64")
    cells = {"arm": ("3.10", "aarch64"), "intel": ("3.13", "x86_64"), "old": ("3.9", "x86_64")}
    jobs = [bench.job("nightly", n, settings={"python": p, "arch": a}) for n, (p, a) in cells.items()]
    locks = bench.resolve(*jobs)
    assert (locks["arm"].torch, locks["intel"].torch) == (night(1), night(2))
    assert any("No one nightly suits every job" in note for note in locks["arm"].notes)
    assert "no torch nightly for Python 3.9 on x86_64" in str(locks["old"])


def test_a_job_that_cannot_be_solved_holds_no_other_back(bench, index):
    publish(index, 1, 2)
    vision(index, 1, 1)
    locks = bench.resolve(
        bench.job("nightly", "good"), bench.job("nightly", "bad", install=("torchvision", "gone"))
    )
    assert locks["good"].torch == night(2)
    assert isinstance(locks["bad"], ConfigError)


def test_wheels_and_markers_are_those_of_the_job_s_platform(bench, index):
    publish(index, 1, requires=["arm-only; platform_machine == 'aarch64'", "never; python_version > '3.10'"])
    tags = ["cp310-cp310-manylinux_2_17_aarch64", "cp310-cp310-manylinux_2_17_x86_64", "py3-none-any"]
    index.add(*(wheel("arm-only", "1.0", tag=tag) for tag in tags))
    lock = bench.lock("nightly", settings={"python": "3.10", "arch": "aarch64"})
    assert f"arm_only-1.0-{tags[0]}.whl" in [w.filename for w in lock.wheels]


def test_triton_comes_from_the_same_index_and_a_night_without_it_is_passed_over(bench, index):
    publish(index, 1, requires=["triton==3.9.0+gitaaa", "sympy"])
    publish(index, 2, requires=["triton==3.9.0+gitbbb", "sympy"])
    index.add(wheel("triton", "3.9.0+gitaaa"), to=NIGHTLY)
    index.add(wheel("triton", "4.0"), wheel("sympy", "1.0"))
    lock = bench.lock("nightly")
    assert layer(lock, "torch") == {"torch": night(1), "triton": "3.9.0+gitaaa"}
    assert "sympy" in layer(lock, "dependencies")


def test_a_dependency_that_only_pytorch_s_index_has(bench, index):
    publish(index, 1, requires=["rocm-sdk==7.14"])
    index.add(wheel("rocm-sdk", "7.14"), to=NIGHTLY)
    assert bench.lock("nightly").packages["rocm-sdk"] == "7.14"


@pytest.mark.parametrize("wanted", ["nightly-20261201", "2.15.0.dev20261201", night(1)])
def test_a_named_night_is_looked_up_once(bench, index, wanted):
    publish(index, 1, 2)
    assert bench.lock(wanted).torch == night(1)
    index.requests.clear()
    assert bench.lock(wanted).torch == night(1)
    assert index.requests == []


def test_a_missing_night_says_what_exists(bench, index):
    publish(index, 1, 3)
    with pytest.raises(InfrastructureError, match=r"2\.15\.0\.dev20261201 to 2\.15\.0\.dev20261203"):
        bench.lock("nightly-20261202")


def test_nightly_is_looked_up_on_every_run_and_nothing_else_is(bench, index):
    publish(index, 1)
    bench.lock("nightly")
    index.requests.clear()
    bench.lock("nightly")
    assert index.requests == [f"/{NIGHTLY}/torch/"]
    publish(index, 2)
    assert bench.lock("nightly").torch == night(2)


def test_nightly_without_its_index_is_never_a_release_or_an_earlier_answer(bench, index):
    publish(index, 1)
    index.add(torch("2.14.0"))
    bench.stock(torch("2.14.0+cpu"), torch(night(1)))
    bench.lock("nightly")
    index.fail(100, matching="/nightly/")
    with pytest.raises(InfrastructureError, match=r"no nightly is available.*503"):
        bench.lock("nightly")
    bench.indexes["nightly"] = closed_port()
    with pytest.raises(InfrastructureError, match="out of reach"):
        bench.lock("nightly")


def test_transient_errors_are_retried(bench, index, monkeypatch):
    monkeypatch.setenv("NIGHTRIG_RETRY_SECONDS", "20")
    publish(index, 1)
    for part in ("/cpu/torch/", "/simple/pytest/", "+cpu-py3-none-any.whl"):
        index.fail(1, matching=part)
    assert bench.lock("nightly").torch == night(1)


def test_with_torch_changes_only_what_it_must(bench, index):
    publish(index, 1, 2, requires=["sympy", "fsspec"])
    publish(index, 4, requires=["sympy>=2", "fsspec", "extra"])
    publish(index, 5)
    paired = {day: vision(index, day + 1, day) for day in (1, 2, 4)}
    index.add(wheel("sympy", "1.0"), wheel("fsspec", "1.0"), wheel("einops", "1.0"))
    lock = bench.lock("nightly-20261201", install=("torchvision", "einops"))
    built = Wheel("backend", "1", "backend-1-py3-none-any.whl", "0" * 64, "torch", built=True)
    index.add(*(wheel(name, "2.0") for name in ("sympy", "fsspec", "einops", "extra", "pytest")))
    assert nightlies(lock, bench.cache()) == [night(day) for day in (1, 2, 4, 5)]

    second = with_torch(replace(lock, image="old", wheels=(*lock.wheels, built)), night(2), bench.cache())
    assert second.packages == lock.packages | {"torch": night(2), "torchvision": paired[2]}
    assert (second.torch, second.torch_commit, second.image) == (night(2), commit_of(night(2)), "")
    fourth = with_torch(lock, night(4), bench.cache())
    moved = {"torch": night(4), "torchvision": paired[4], "sympy": "2.0", "extra": "2.0"}
    assert fourth.packages == lock.packages | moved
    for unusable in (3, 5):
        with pytest.raises(NightrigError):
            with_torch(lock, night(unusable), bench.cache())


def test_with_torch_takes_pytorch_s_own_tests_along(bench, index, git):
    repository = git.repository("pytorch")
    commits = [repository.commit({"test/a.py": str(day)}) for day in (1, 2)]
    for day, commit in enumerate(commits, 1):
        publish(index, day, git_version=commit)
    lock = bench.lock("nightly", source=Source(git=repository.url, ref="torch"))
    assert lock.source.commit == commits[1]
    assert with_torch(lock, night(1), bench.cache()).source.commit == commits[0]


@pytest.mark.parametrize(("day", "age"), [(20261201, None), (20261130, 4), (20261120, 14)])
def test_a_nightly_over_three_days_old_gets_a_note(bench, index, day, age):
    index.add_nightly(day)
    expected = (f"The nightly 2.15.0.dev{day} is {age} days old.",) if age else ()
    assert bench.lock("nightly").notes == expected


def test_a_stale_nightly_is_an_error_unless_it_is_asked_for(bench, index):
    version = index.add_nightly(20261119)
    with pytest.raises(InfrastructureError, match=r"15 days old.*nightly-20261119.*max_nightly_days"):
        bench.lock("nightly")
    dated = bench.lock("nightly-20261119")
    assert (dated.torch, dated.notes) == (version, ())
    assert with_torch(dated, version, bench.cache()).torch == version
    bench.host = Host(max_nightly_days=15)
    assert "15 days old" in bench.lock("nightly").notes[0]


def test_no_job_pulls_the_others_back_to_a_stale_nightly(bench, index):
    index.add_nightly(20261101)
    publish(index, 2, 3)
    for name in ("torchvision", "torchaudio"):
        index.add_sibling(name, 20261101, 20261101)
    vision(index, 2, 2)
    needs = {"plain": (), "vision": ("torchvision",), "audio": ("torchaudio",)}
    locks = bench.resolve(*(bench.job("nightly", name, install=install) for name, install in needs.items()))
    assert locks["plain"].torch == locks["vision"].torch == night(2)
    assert "33 days old. Newer ones are incomplete" in str(locks["audio"])
    vision(index, 3, 3, "torchaudio")
    locks = bench.resolve(*(bench.job("nightly", name, install=install) for name, install in needs.items()))
    assert (locks["vision"].torch, locks["audio"].torch) == (night(2), night(3))


@pytest.mark.parametrize("metadata", [True, False])
@pytest.mark.parametrize("wanted", ["nightly", "nightly-20261201"])
def test_refresh_takes_a_republished_wheel_and_its_requirements(bench, index, wanted, metadata):
    index.metadata = metadata
    index.add(wheel("sympy", "1.0"))
    publish(index, 1)
    bench.lock(wanted)
    for change in ({"code": "SECOND = True"}, {"requires": ["sympy"]}):
        publish(index, 1, **change)
        index.requests.clear()
        lock = bench.resolve(bench.job(wanted), bench.job(wanted, "other"), refresh=True)["job"]
        assert downloads(index).count(torch(night(1)).filename) == 1
        assert bench.cache().wheel(torch_wheel(lock)).read_bytes() == torch(night(1), **change).data
        assert bench.lock(wanted) == lock
    assert "sympy" in lock.packages


def torch_wheel(lock):
    return next(wheel for wheel in lock.wheels if wheel.name == "torch")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"<html>Please log in</html>",
        lambda data: data[:-30],
        lambda data: data.replace(b"import version", b"import vers1on"),
    ],
    ids=["page", "cut", "flipped"],
)
def test_a_damaged_download_is_not_cached(bench, index, spoil):
    good = torch(night(1))
    index.add(good._replace(data=spoil(good.data)), to=NIGHTLY)
    with pytest.raises(InfrastructureError, match=r"download of http.*\.whl is damaged"):
        bench.lock("nightly")
    assert not list(bench.cache_folder.glob("wheels/*/torch*"))
    index.add(good, to=NIGHTLY)
    assert bench.cache().wheel(torch_wheel(bench.lock("nightly"))).read_bytes() == good.data


def test_wrong_metadata_gives_way_to_the_wheel_s_own(bench, index):
    good = torch(night(1), requires=["sympy"])
    index.add(wheel("sympy", "1.0"))
    index.add(good._replace(metadata=b"Metadata-Version: 2.1\nName: tor"), to=NIGHTLY)
    assert "sympy" in bench.lock("nightly").packages
    (cached,) = bench.cache_folder.glob("metadata/*")
    cached.write_text("<html>")
    assert "sympy" in bench.lock("nightly").packages


def test_a_cache_that_an_older_release_poisoned_heals(bench, index):
    good, page = torch(night(1)), b"<html>Please log in</html>"
    index.add(good, to=NIGHTLY)
    url, sha256 = f"{index.url}/{NIGHTLY}/{quote(good.filename)}", hashlib.sha256(page).hexdigest()
    write_atomically(bench.cache_folder / "hashes" / digest(url), sha256.encode())
    write_atomically(bench.cache_folder / "wheels" / sha256 / good.filename, page)
    locked = torch_wheel(bench.lock("nightly"))
    assert (locked.url, bench.cache().wheel(locked).read_bytes()) == (url, good.data)
    with pytest.raises(InfrastructureError, match=rf"damaged when it was locked.*wheels/{sha256}/torch"):
        bench.cache().wheel(replace(locked, sha256=sha256))
