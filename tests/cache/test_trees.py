import io
import os
import tarfile
import time
import zipfile

import pytest

from nightrig.cache import archives
from nightrig.errors import ConfigError
from nightrig.values.base import encode
from nightrig.values.lock import Tree
from nightrig.values.plan import Plan
from support.gitrepo import Repository
from support.jobs import contents


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.mark.parametrize("in_repository", [True, False])
def test_only_source_is_archived(cache, tmp_path, in_repository):
    kept = {".gitignore": "*.log\nbuild/\n", "a.py": "a", "data/run.json": '{"steps": 1}', "ünï code.py": ""}
    left = [
        "x.log",
        "build/a",
        "__pycache__/a.pyc",
        "env/pyvenv.cfg",
        "env/a",
        "out/jobs/a/log",
    ]
    kept |= {"onnx/plan.json": '{"format": "onnx"}', "batch/run.json": "{}", "batch/jobs/test_a.py": ""}
    plan = encode(Plan(id="run", started="", jobs=())).decode()
    ours = {"plan/plan.json": plan, "out/run.json": plan, "runs/earlier/plan.json": plan}
    folder = write(tmp_path / "source", kept | dict.fromkeys(left, "") | ours)
    if in_repository:
        tracked = {"tracked.log": "t", "fixture/pyvenv.cfg": "", "golden/plan.json": plan, ".tox/a": ""}
        Repository(folder).commit(tracked)
        kept |= tracked
    os.mkfifo(folder / "pipe")
    notes = []
    assert contents(cache.unpacked(cache.add_tree(folder, notes=notes))) == kept
    assert sorted(note.rpartition(": ")[2] for note in notes) == ["build, x.log.", "env, out, plan.", "pipe."]


def test_a_folder_that_its_repository_ignores_is_still_a_source(cache, tmp_path):
    Repository(tmp_path / "project").commit({".gitignore": "scratch/"})
    folder = write(tmp_path / "project/scratch/suite", {"a.py": "a"})
    assert contents(cache.unpacked(cache.add_tree(folder))) == {"a.py": "a"}


def test_equal_files_give_equal_archives_and_any_change_shows(cache, tmp_path, monkeypatch):
    one, two = (write(tmp_path / name, {"only/a.py": "a", "only/b.sh": "b"}) for name in ("one", "two"))
    os.utime(two / "only/a.py", (1, 1))
    (two / "only/a.py").chmod(0o600)
    assert cache.add_tree(one) == cache.add_tree(two)
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    before = cache.add_tree(one)
    with monkeypatch.context() as patch:
        patch.setattr(archives, "pack", None)
        assert cache.add_tree(one) == before
    (one / "only/b.sh").chmod(0o755)
    assert os.access(cache.unpacked(cache.add_tree(one)) / "only/b.sh", os.X_OK)


def test_links_never_lead_out(cache, tmp_path):
    write(tmp_path, {"private/key": "secret"})
    folder = write(tmp_path / "source", {"a.py": "a"})
    for name, target in {"in": "a.py", "up": "../private", "absolute": tmp_path / "private/key"}.items():
        (folder / name).symlink_to(target)
    notes = []
    tree = cache.add_tree(folder, notes=notes)
    assert "lead outside it: absolute, up." in notes[0]
    cache.checkout(tree, tmp_path / "copy")
    assert sorted(os.listdir(tmp_path / "copy")) == ["a.py", "in"]
    with tarfile.open(cache.blob(tree.sha256)) as archive:
        assert archive.getnames() == ["source/a.py", "source/in"]


def test_a_huge_folder_is_refused_before_it_is_read(cache, tmp_path):
    folder = write(tmp_path / "source", {"weights.bin": ""})
    os.truncate(folder / "weights.bin", archives.MAX_PACKED_BYTES + 1)
    with pytest.raises(ConfigError, match=r"the largest is weights\.bin.*256 MiB"):
        cache.add_tree(folder)


@pytest.mark.parametrize(
    "members",
    [
        [("s/../../victim", None)],
        [("{}/victim", None)],
        [("s/link", "{}"), ("s/link/victim", None)],
        [("s/link", "{}"), ("s/link/victim", "x")],
    ],
)
def test_an_archive_stays_inside_its_folder(cache, tmp_path, members):
    with tarfile.open(tmp_path / "bad.tar", "w") as archive:
        for name, target in members:
            member = tarfile.TarInfo(name.format(tmp_path))
            if target:
                member.type, member.linkname = tarfile.SYMTYPE, target.format(tmp_path)
            archive.addfile(member, io.BytesIO())
    with pytest.raises(ConfigError):
        cache.unpacked(Tree("path", sha256=cache.add(tmp_path / "bad.tar")))
    assert not list(tmp_path.rglob("victim"))


def test_a_zip_and_a_file_that_is_no_archive(cache, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("lib-1.0/tests/a.py", "a")
    assert contents(cache.unpacked(Tree("pypi", sha256=cache.add(tmp_path / "a.zip")))) == {"tests/a.py": "a"}
    with pytest.raises(ConfigError, match="damaged"):
        cache.unpacked(Tree("pypi", sha256=cache.add(write(tmp_path, {"b": "<html>"}) / "b")))
