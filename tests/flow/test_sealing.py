"""What a job wrote joins the run once, masked, and as plain files."""

import os

import pytest
import zstandard

from nightrig.flow.job_folder import JobFolder
from nightrig.masking import Mask
from nightrig.values.events import Begin, End, Exit, Result, event_line

PASSED = Result("t.py::a", "passed")


@pytest.fixture
def folder(tmp_path):
    return JobFolder(tmp_path / "job", Mask({"TOKEN": "hunter2-token"}))


def test_a_torn_line_is_dropped_and_later_attempts_stay_whole(folder):
    (folder.begin(Begin(attempt="1", time=1)) / "events.jsonl").write_bytes(event_line(PASSED) + b'{"eve')
    folder.recover()
    folder.record(Begin(attempt="2"), End())
    assert [type(event) for event in folder.events()] == [Begin, Result, Exit, Begin, End, Exit]
    assert sorted(os.listdir(folder.path)) == ["events.jsonl", "output.log"]


def test_sealing_that_fails_halfway_is_done_again_without_repeats(folder):
    out = folder.begin(Begin(attempt="1"))
    (out / "events.jsonl").write_bytes(event_line(PASSED))
    (out / "output.log").write_text("once")
    (out / "crashes" / "c").mkdir(parents=True)
    (out / "crashes" / "c" / "stack.txt").write_text("frames")
    (folder.path / "crashes").touch()
    with pytest.raises(OSError, match="crashes"):
        folder.seal("1", Exit(5))
    (folder.path / "crashes").unlink()
    folder.recover()
    assert list(folder.events()) == [Begin(attempt="1"), PASSED, Exit(5)]
    assert folder.log_file.read_text() == "once"
    assert (folder.path / "crashes" / "c" / "stack.txt").read_text() == "frames"


def test_links_and_pipes_are_left_behind(folder, tmp_path):
    private = tmp_path / "private"
    private.mkdir()
    (private / "key").write_text("the host's")
    out = folder.begin(Begin(attempt="1"))
    (out / "output.log").symlink_to(private / "key")
    (out / "artifacts").symlink_to(private)
    (out / "crashes").mkdir()
    (out / "crashes" / "core.zst").symlink_to(private / "key")
    (out / "crashes" / "folder").symlink_to(private)
    os.mkfifo(out / "events.jsonl")
    folder.seal("1", Exit())
    assert sorted(os.listdir(folder.path)) == ["events.jsonl", "output.log"]
    assert folder.log_file.read_text() == ""
    assert (private / "key").read_text() == "the host's"


def test_artifacts_are_masked_by_name_and_inside_compressed_files(folder):
    out = folder.begin(Begin(attempt="1"))
    (out / "artifacts").mkdir()
    (out / "artifacts" / "hunter2-token.zst").write_bytes(zstandard.compress(b"hunter2-token " * 9))
    folder.seal("1", Exit())
    (kept,) = folder.path.rglob("*.zst")
    assert kept.name.endswith("-***.zst")
    assert zstandard.open(kept).read() == b"*** " * 9


def seal_with_artifacts(folder, attempt, files):
    artifacts = folder.begin(Begin(attempt=attempt)) / "artifacts"
    for name, text in files.items():
        (artifacts / name).parent.mkdir(parents=True, exist_ok=True)
        (artifacts / name).write_text(text)
    artifacts.chmod(0o500)
    folder.seal(attempt, Exit())
    kept = folder.path / "artifacts"
    return {str(file.relative_to(kept)): file.read_text() for file in kept.rglob("*") if file.is_file()}


def test_no_attempt_replaces_the_artifacts_of_another(folder):
    first = {"rows.csv": "1", "file": "1", "folder/x": "1"}
    seal_with_artifacts(folder, "1", first)
    second = {"rows.csv": "2", "file/x": "2", "folder": "2"}
    moved = {f"attempt-2/{name}": "2" for name in second}
    assert seal_with_artifacts(folder, "2", second | {"own": "2"}) == first | moved | {"own": "2"}
    assert not (folder.path / "attempts").exists()


def test_a_path_that_is_too_long_for_a_store_is_shortened(folder):
    deep = "/".join(["d" * 200] * 6)
    kept = seal_with_artifacts(folder, "1", {f"{deep}/1/rows.csv": "1", f"{deep}/2/rows.csv": "2"})
    assert sorted(kept.values()) == ["1", "2"]
    assert all(len(name) < 200 and name.endswith("rows.csv") for name in kept)


def test_an_attempts_name_from_someone_else_leads_nowhere(folder, tmp_path):
    begin = folder.begin(Begin(attempt="1")).with_name("begin.json")
    begin.write_bytes(event_line(Begin(attempt="../../outside")))
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "begin.json").touch()
    folder.recover()
    assert os.listdir(tmp_path / "outside") == ["begin.json"]
