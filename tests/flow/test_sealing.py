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
