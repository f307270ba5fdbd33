"""Secrets and their pieces are removed, and all that a verdict depends on stays."""

import base64
import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import textwrap
import zipfile

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig import masking
from nightrig.masking import Mask, compressed
from nightrig.values.attempt import Selection
from nightrig.values.events import Check, Collected, Crash, End, Result, event_line, parse_events

TOKEN = "hf_9fK2mQ7xLp04ZrTb81WcYd35NvHs6JgEaUo"
MASK = Mask({"HF_TOKEN": TOKEN})


def leaks(data):
    return any(TOKEN[start : start + 8].encode() in data for start in range(len(TOKEN) - 7))


def copied(data, mask=MASK):
    target = io.BytesIO()
    mask.copy_file(io.BytesIO(data), target)
    return target.getvalue()


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        (f"assert '{TOKEN[:12]}...{TOKEN[-13:]}' == 'x'", "assert '***...***' == 'x'"),
        (f"{TOKEN[20:]} was cut", "*** was cut"),
        (f"key: {TOKEN[:3]}\r\n    {TOKEN[3:]}!", "key: ***\r\n    ***!"),
        ("\n".join(textwrap.wrap(TOKEN, 5)), "\n".join(["***"] * 8)),
        ("hf_ and 模型 stay", "hf_ and 模型 stay"),
    ],
)
def test_pieces_are_masked(text, masked):
    assert MASK.text(text) == masked


def test_escaped_and_encoded_forms_are_masked():
    secret = "p'ä\\s\"s\nw/密"
    mask = Mask({"PASSWORD": secret})
    for form in (repr(secret), ascii(secret), json.dumps(secret), repr(secret.encode())[1:]):
        assert mask.text(form) == f"{form[0]}***{form[-1]}"
    for user in ("a", "ab", "abc"):
        header = base64.b64encode(f"{user}:{TOKEN}".encode()).decode()
        assert len(MASK.text(header).replace("*", "")) < 14


def test_the_dashes_of_a_key_do_not_mask_the_rulers_of_a_log():
    assert Mask({"KEY": f"----------\n{TOKEN}"}).text("-" * 40) == "-" * 40


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.text("ab", min_size=2, max_size=12), min_size=1, max_size=3),
    st.text("aabbc \n", max_size=80),
    st.integers(1, 9),
)
def test_no_piece_survives_wherever_the_reads_end(secrets, text, chunk):
    mask, target = Mask(dict(zip("XYZ", secrets, strict=False))), io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masking, "_CHUNK", chunk)
        mask.copy(io.BytesIO(text.encode()), target)
    masked = target.getvalue().decode()
    assert masked == mask.text(text)
    assert masked.count("\n") == text.count("\n") and masked.count("c") == text.count("c")
    pieces = {secret[start : start + 8] for secret in secrets for start in range(max(1, len(secret) - 7))}
    assert not any(piece in "".join(masked.split()) for piece in pieces)


def test_a_secret_that_is_an_ordinary_word_changes_no_id_outcome_or_match():
    mask = Mask({"A": "failed", "B": "postgres", "C": "my-password", "D": '"', "E": "import"})
    test = "test_postgres.py::test_password[failed]"
    events = [Collected((test,), 1, "d"), End(matched=("postgres is up",)), Check("import", "")]
    source, target = [*events, Result(test, "failed", message='it failed: "x"')], io.BytesIO()
    mask.copy_events(io.BytesIO(b"".join(map(event_line, source))), target)
    masked = list(parse_events(io.BytesIO(target.getvalue())))
    assert masked == [*events, Result(test, "failed", message="it ***: ***x***")]


def test_a_token_in_an_id_becomes_its_name_and_can_be_restored():
    other = TOKEN[:-1] + "é"
    mask = Mask({"OLD": TOKEN, "NEW": other})
    tests = (f"t[{TOKEN}]", f"t[{TOKEN[:-1]}\\xe9]", f"t[{other}]")
    collected = mask.event(Collected(tests, 3, "d", parameters={tests[0]: "hash"}))
    masked = collected.tests
    assert collected.parameters == {masked[0]: "hash"}
    assert masked == ("t[***OLD***]", "t[***NEW***]", "t[***NEW.raw***]")
    assert Mask({"OLD": TOKEN[::-1]}).test_id(f"t[{TOKEN[::-1]}]") == masked[0]
    assert mask.unmask_ids(Selection(only=masked)) == Selection(only=tests)


def test_a_crash_still_names_its_folder_and_two_files_stay_two():
    name = f"1-t-{TOKEN[:20]}"
    crash = MASK.event(Crash(name, "SIGSEGV", "s", core="core.zst"))
    assert MASK.file_name(f"{name}/core.zst") == f"{crash.name}/{crash.core}"
    assert MASK.event(Result("t", "crashed", crash=name)).crash == crash.name
    assert not leaks(crash.name.encode())
    assert MASK.file_name(f"{TOKEN[:20]}.txt") != MASK.file_name(f"{TOKEN[20:]}.txt")


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("folder/", b"")
        archive.writestr("folder/a", data)
    return file.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        info = tarfile.TarInfo("a")
        info.size = len(data)
        archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def unzipped(data):
    return zipfile.ZipFile(io.BytesIO(data)).read("folder/a")


def untarred(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return archive.extractfile("a").read()


FORMATS = {
    "gzip": (gzip.compress, gzip.decompress),
    "bzip2": (bz2.compress, bz2.decompress),
    "xz": (lzma.compress, lzma.decompress),
    "zstd": (
        lambda data: zstandard.compress(b"") + zstandard.compress(data),
        lambda data: zstandard.open(io.BytesIO(data)).read(),
    ),
    "zip": (zipped, unzipped),
    "zip in tar.gz": (lambda data: tarred(zipped(data)), lambda data: unzipped(untarred(data))),
}


@pytest.mark.parametrize(("pack", "unpack"), FORMATS.values(), ids=FORMATS)
def test_a_compressed_file_is_masked_or_else_unchanged(pack, unpack):
    assert unpack(copied(pack(f"token={TOKEN}\n".encode() * 50))) == b"token=***\n" * 50
    clean = pack(b"nothing to hide")
    assert copied(clean) == clean


def test_a_binary_file_keeps_its_layout():
    assert pickle.loads(copied(pickle.dumps([TOKEN, 1]))) == ["*" * len(TOKEN), 1]


def test_a_file_that_was_cut_short_is_masked_as_far_as_it_goes():
    assert gzip.decompress(copied(gzip.compress(f"{TOKEN} end ".encode() * 9)[:-8])) == b"*** end " * 9
    assert copied(b"BZh is no archive") == b"BZh is no archive"


def test_an_archive_beyond_the_limits_is_replaced_by_a_note(monkeypatch):
    nested = TOKEN.encode() * 9
    for _ in range(compressed.MAX_DEPTH + 1):
        nested = bz2.compress(nested)
    assert b"nested more than" in copied(nested)
    monkeypatch.setattr(compressed, "MAX_UNPACKED_BYTES", 1000)
    assert b"unpacks to more than" in copied(gzip.compress(bytes(2000)))
