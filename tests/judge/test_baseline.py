import gzip
import json

import pytest

from nightrig.errors import ConfigError
from nightrig.judge.baselines.reading import malformed_keys, parse_baseline, skips_for
from support.judging import TODAY, attempt, judged, lock_of, statuses


def status_of(outcome, entry, lock=None, **options):
    job = judged(attempt({"a": "passed", "f.py::t": outcome}), lock, f"known: [{{{entry}}}]", **options)
    status = statuses(job).get("f.py::t", "")
    assert job.verdict == ("fail" if status == "new" else "pass")
    return status


EXACT = "tests: 'f.py::t'"
GLOB = "tests: 'f.py::*'"


@pytest.mark.parametrize(
    ("outcome", "entry", "status"),
    [
        ("failed", EXACT, "known"),
        ("error", GLOB, "known"),
        ("passed", EXACT, "fixed"),
        ("skipped", EXACT, ""),
        (["failed", "passed"], EXACT, "flaky"),
        ("failed", "tests: 'g.py::t'", "new"),
        ("crashed", EXACT, "new"),
        ("timeout", f"{EXACT}, outcome: crashed", "new"),
        (["crashed", "failed"], EXACT, "new"),
        ("crashed", f"{GLOB}, outcome: crashed", "known"),
        ("failed", f"{EXACT}, outcome: timeout", "known"),
        (None, EXACT, "new"),
        (None, f"{GLOB}, outcome: not_run", "new"),
        (None, f"{EXACT}, outcome: not_run", "known"),
        ("failed", f"{EXACT}, expires: 2026-06-15", "known"),
        ("failed", f"{EXACT}, expires: 2026-06-14", "new"),
        ("failed", f"{EXACT}, skip: true", "new"),
    ],
)
def test_what_an_entry_knows(outcome, entry, status):
    assert status_of(outcome, entry) == status


@pytest.mark.parametrize(
    ("when", "status"),
    [
        ("device: npu", "known"),
        ("device: [cuda, npu], cann: 9.*", "known"),
        ("python: 3.11, torch: nightly", "known"),
        ("python: 3.1", "new"),
        ("device: npu, cann: 8.*", "new"),
        ("cuda: '*'", "new"),
    ],
)
def test_conditions(when, status):
    lock = lock_of("npu", {"cann": "9.1.0", "torch": "nightly-20260601"})
    assert status_of("failed", f"{EXACT}, when: {{{when}}}", lock) == status


def test_a_wider_entry_is_not_hidden_by_a_closer_one():
    assert status_of("crashed", f"{EXACT}}}, {{{GLOB}, outcome: crashed") == "known"


def test_reason_link_and_expiry_are_shown():
    baseline = (
        "known: [{tests: a, reason: No kernel, link: 'https://x.test/1'}, {tests: b, expires: 2020-01-01}]"
    )
    job = judged(attempt({"a": "failed", "b": "failed"}), baseline=baseline)
    assert job.tests[0].reason == "No kernel https://x.test/1"
    assert job.notes == ("a baseline entry expired on 2020-01-01: b",)


@pytest.mark.parametrize(
    ("outcome", "status"), [("passed", "fixed"), ("failed", "known"), ("crashed", "known")]
)
def test_rerunning_disabled_tests(outcome, status):
    assert status_of(outcome, f"{GLOB}, skip: true", lock_of(min_tests=99), rerun_disabled=True) == status


def test_rerunning_a_disabled_list():
    listed = '{"test_x (__main__.TestOpsNPU)": ["", [""]]}'
    test = "test_ops.py::TestOpsPRIVATEUSE1::test_x_npu_float32"
    assert statuses(judged(attempt({test: "passed"}), baseline=listed, rerun_disabled=True)) == {
        test: "fixed"
    }


def test_skips_are_the_current_entries_for_this_job():
    text = b"""
    known:
      - {tests: a, skip: true, reason: hangs}
      - {tests: b}
      - {tests: c, skip: true, expires: 2020-01-01}
      - {tests: d, skip: true, when: {device: cuda}}
    """
    assert skips_for(parse_baseline(text, "b"), {"device": "npu"}, TODAY).patterns == {"a": "hangs"}


@pytest.mark.parametrize(
    ("platforms", "settings", "disabled"),
    [
        ([], {}, True),
        ([""], {}, True),
        (["npu"], {"device": "cuda"}, True),
        (["linux"], {}, True),
        (["mac", "dynamo"], {}, False),
        (["npu", "rocm"], {"device": "cuda"}, False),
        (["npu", "rocm"], {"device": "rocm"}, True),
        (["A2"], {"chip": "910b"}, True),
        (["A2"], {"chip": "910"}, False),
        (["910A"], {"chip": "910"}, True),
        (["910A"], {"chip": "a3"}, False),
        (["A1"], {"chip": "a3"}, True),
    ],
)
def test_platforms_and_chip_tags(platforms, settings, disabled):
    baseline = parse_baseline(json.dumps({"test_x (__main__.T)": ["", platforms]}).encode(), "d")
    assert bool(skips_for(baseline, settings, TODAY).disabled) == disabled


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['\n{\n"test_é (__main__.T)": ["", []]}\n', "known:\n- tests: é\n", "{known: []}"]
)
def test_files_as_windows_saves_them(text, encoding):
    saved = text.replace("\n", "\r\n").encode(encoding)
    assert parse_baseline(saved, "b") == parse_baseline(text.encode(), "b")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("known:\n- tests: a\n  expires: soon", "b:3: 'soon' is not a day"),
        ("known:\n- tests: a\n- reason: x", "b:3: this entry names no test"),
        ("known:\n- test: a", "b:2: unknown key 'test'"),
        ("known:\n- tests: a\n  when: {device: []}", "b:3: an axis"),
        ("known:\n- tests: a\n  platforms: rocm", "b:3: `platforms`"),
        ("known:\n- tests: a\n  fails_with: ['']", "b:3: `fails_with` has an empty value"),
        ("known:\n- tests: a\n  skip: true\n  fails_with: any", "b:4: `fails_with` is for tests that run"),
        ("known:\n- tests: a\n  skip: true\n  exact: true", "b:4: `exact` is for tests that run"),
        ("format: 2", "upgrade"),
        ('{\n"a (b.C)": ["", []],\n}', r"b:\d: this is not valid JSON"),
        ('{"a (b.C)": "why"}', "must look like"),
        ('{"a": ' + "[" * 100_000, "cannot be read"),
    ],
    ids=range(12),
)
def test_bad_files_name_the_place_and_the_cause(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_baseline(text.encode(), "b")


@pytest.mark.parametrize("text", ["", "[]", "// disabled\n{}"])
def test_a_json_file_is_never_read_as_yaml(text):
    with pytest.raises(ConfigError, match=r"not valid JSON|one object"):
        parse_baseline(text.encode(), "list.json")


def test_torch_npus_own_list(shared):
    data = gzip.decompress((shared / "data/torch_npu-disabled-tests.json.gz").read_bytes())
    baseline = parse_baseline(data, "list.json")
    assert len(malformed_keys(baseline)) == 3
    assert len(skips_for(baseline, {"chip": "910b"}, TODAY).disabled) == 32_068 - 84
    assert len(skips_for(baseline, {"chip": "910"}, TODAY).disabled) == 32_068 - 265


def test_a_small_list_with_the_oddities_of_real_ones():
    listed = """{
      "test_a (__main__.TestOpsPRIVATEUSE1)": ["", [""]],
      "test_a (__main__.TestOpsPRIVATEUSE1)": ["", [""]],
      "test_b (__main__.TestOps)": ["", ["A2"]],
      "test_c (__main__.TestOps)": ["", ["910A"]],
      "test_d (__main__.TestOps": ["", []]
    }"""
    baseline = parse_baseline(listed.encode(), "list.json")
    assert malformed_keys(baseline) == ["test_d (__main__.TestOps"]
    for chip, names in (("910b", ["test_a", "test_b", "test_d"]), ("910", ["test_a", "test_c", "test_d"])):
        assert [key.split()[0] for key in skips_for(baseline, {"chip": chip}, TODAY).disabled] == names
    assert "malformed keys" in judged(attempt({"a": "passed"}), baseline=listed).notes[0]


def test_many_expired_entries_make_one_note():
    baseline = "known:" + "".join(f"\n- {{tests: t{n}, expires: 2020-01-01}}" for n in range(6))
    (note,) = judged(attempt({"a": "passed"}), baseline=baseline).notes
    assert note.startswith("6 baseline entries have expired")
