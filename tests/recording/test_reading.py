import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.parity.exits import UsageError
from nightrig.parity.recording import recorded_calls
from nightrig.parity.recording.formats import read_recording
from support.recordings import call, dumped, forward, tensor, write_dump, write_recording

SIN = call("aten.sin.default", tensor(100))


def test_a_torn_last_line_is_dropped_and_a_damaged_one_is_named(tmp_path):
    lines = write_recording(tmp_path, SIN) / "calls-1-1.jsonl"
    lines.write_text(lines.read_text() + '{"op": "aten.co')
    assert [each.name for each in read_recording(tmp_path).calls] == ["aten.sin.default.0"]
    lines.write_text(lines.read_text() + "\n")
    with pytest.raises(UsageError, match=r"calls-1-1\.jsonl:2: "):
        read_recording(tmp_path)


def test_files_saved_on_windows_read_the_same(tmp_path):
    clean = read_recording(write_recording(tmp_path, SIN, call("aten.cos.default", tensor(3)))).calls
    for path in tmp_path.iterdir():
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert read_recording(tmp_path).calls == clean


def test_a_later_format_is_refused(tmp_path):
    (write_recording(tmp_path, SIN) / "recording.json").write_text('{"format": 2}')
    with pytest.raises(UsageError, match="format 2 is not 1"):
        read_recording(tmp_path)


@pytest.mark.parametrize("name", ["../recording.json", "ABSOLUTE", "link", "absent", "a\0b", "", "\ud800"])
def test_tensor_files_stay_inside_their_folder(tmp_path, name):
    outside = tmp_path / "recording.json"
    name = str(outside) if name == "ABSOLUTE" else name
    write_recording(tmp_path, call("aten.sin.default", tensor(100, file=name)))
    dump = write_dump(tmp_path, {"Torch.sin.0.forward": forward(dumped(100, data_name=name))})
    for folder in ("tensors", "dump_tensor_data"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "link").symlink_to(outside)
    for path in (tmp_path, dump):
        with pytest.raises(UsageError, match=r"outside|missing|not a file name"):
            read_recording(path)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        (json.loads("[" * 20 + "]" * 20), "nested more than 8"),
        (tensor(-1), "none negative"),
        (tensor(3, strides=[1, 1]), "differ in length"),
        (tensor(3, quantiles=["x"]), "an item of quantiles"),
        ({"pickle": "..."}, "unknown kind of argument"),
    ],
)
def test_a_malformed_argument_is_named_with_its_line(tmp_path, argument, message):
    with pytest.raises(UsageError, match=f"jsonl:2: .*{message}"):
        read_recording(write_recording(tmp_path, SIN, call("aten.sin.default", argument)))


def test_size_limits(tmp_path, monkeypatch):
    recording = write_recording(tmp_path / "ours", SIN, call("aten.cos.default", tensor(3)))
    dump = write_dump(tmp_path, {"Torch.sin.0.forward": forward(dumped(3))})
    monkeypatch.setattr(recorded_calls, "MAX_CALLS", 1)
    with pytest.raises(UsageError, match="more than 1 calls"):
        read_recording(recording)
    monkeypatch.setattr(recorded_calls, "MAX_BYTES", 100)
    for path in (recording, dump):
        with pytest.raises(UsageError, match="exceed"):
            read_recording(path)


def test_a_dump_is_found_below_its_dump_path_unless_there_are_several(tmp_path):
    with pytest.raises(UsageError, match="holds neither"):
        read_recording(tmp_path)
    write_dump(tmp_path / "step0" / "rank0", {"Torch.sin.0.forward": forward(dumped(3))})
    assert [each.name for each in read_recording(tmp_path).calls] == ["Torch.sin.0"]
    write_dump(tmp_path / "step0" / "rank1", {})
    with pytest.raises(UsageError, match="holds 2 dumps; name one"):
        read_recording(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"data": {', "line 1"),
        ("[" * 100_000, "not a recording"),
        ("[]", "no `data` object"),
        ('{"framework": "mindspore", "data": {}}', "only PyTorch"),
        ('{"data": {"Module.fc.Linear.forward.0": {}}}', "level L1"),
    ],
    ids=["cut short", "deep", "a list", "mindspore", "modules only"],
)
def test_other_files_are_told_from_a_dump(tmp_path, text, message):
    (tmp_path / "dump.json").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_recording(tmp_path / "dump.json")


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "value"]), inner),
    max_leaves=4,
)
FIELDS = [
    "dtype",
    "shape",
    "strides",
    "offset",
    "values",
    "file",
    "quantiles",
    "extremes",
    "Min",
    "Max",
    "Mean",
    "Norm",
    "data_name",
    "type",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(st.dictionaries(st.sampled_from(FIELDS), ANYTHING, max_size=2))
def test_any_damage_to_a_tensor_is_read_or_refused_cleanly(tmp_path_factory, damage):
    folder = tmp_path_factory.getbasetemp() / "damaged"
    ours = {"tensor": tensor(3)["tensor"] | damage}
    theirs = dumped(3, Mean=0.0, Norm=1.0) | damage
    for path in (
        write_recording(folder, call("aten.sin.default", ours)),
        write_dump(folder, {"Torch.sin.0.forward": forward(theirs)}),
    ):
        try:
            assert len(read_recording(path).calls) == 1
        except UsageError as error:
            assert str(folder) in str(error)
