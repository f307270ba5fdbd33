"""Files as people save and type them, and the messages for those that are wrong."""

import codecs

import msgspec
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.config.jobs import find_jobs
from nightrig.config.project import Project
from nightrig.config.yamlfile import MAX_BYTES, Document, read_seconds
from nightrig.errors import ConfigError
from nightrig.templates import suite_for
from nightrig.values.host import Host
from nightrig.values.job import Matrix
from nightrig.values.plan import Choice
from nightrig.values.suite import Suite

MATRIX = """\
matrix:
  npu:
    torch: nightly
    python: 3.10
    cann: [8.0, 8.3.RC1]
    suite: mine
"""
SUITE = """\
description: modèles 模型
env:
  ANSWER: no
  VERSION: 3.10
  EMPTY: ""
  GONE: null
pytest: [tests, -k, forward]
timeout: {test: 5m, job: 2h}
"""
SAVED = {
    "plain": str.encode,
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "no last newline": lambda text: text.rstrip().encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "document marks": lambda text: f"# ours\n---\n{text}...\n".encode(),
    "format": lambda text: f"format: 1\n{text}".encode(),
}


def parse_yaml(data, kind, origin):
    return msgspec.convert(Document(data, kind, origin).data, kind)


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(matrix=MATRIX, suite=SUITE, save=str.encode, **others):
        (tmp_path / "pipelines").mkdir(exist_ok=True)
        (tmp_path / "matrix.yaml").write_bytes(save(matrix))
        for name, text in {"mine": suite, **others}.items():
            (tmp_path / "pipelines" / f"{name}.yaml").write_bytes(save(text))
        return Project(tmp_path)

    return write


@pytest.mark.parametrize("saved", SAVED)
def test_values_keep_their_spelling_however_the_file_was_saved(project, saved):
    jobs = find_jobs(project(save=SAVED[saved]), Choice())
    assert [(job.axes["python"], job.axes["cann"]) for job in jobs] == [("3.10", "8.0"), ("3.10", "8.3.RC1")]
    suite = jobs[0].suite
    assert suite.env == {"ANSWER": "no", "VERSION": "3.10", "EMPTY": "", "GONE": None}
    assert (suite.description, suite.timeout.test, suite.timeout.job) == ("modèles 模型", 300, 7200)


def test_anchors_and_merge_keys(project):
    matrix = (
        "x-all: &all {torch: none, suite: mine}\nmatrix:\n  cpu: *all\n  sim: {<<: *all, torch: 2.13.0}\n"
    )
    assert [job.id for job in find_jobs(project(matrix), Choice())] == ["cpu-none-mine", "sim-2.13.0-mine"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("matrix:", "matirx:", r"matrix.yaml:1: .*did you mean 'matrix'"),
        ("npu:", "nup:", r"matrix.yaml:2: .*did you mean 'npu'"),
        ("torch:", "troch:", r"matrix.yaml:3: .*did you mean 'torch'"),
        ("nightly", "nighlty", r"matrix.yaml:3: .*write nightly, "),
        ("nightly", "nightly, 2.12.0", r"matrix.yaml:3: .*\[brackets\]"),
        ("nightly", "nightly-2026-12-01", r"matrix.yaml:3: .*nightly-YYYYMMDD"),
        ("python: 3.10", "torch: none", r"matrix.yaml:4: 'torch' is also set on line 3"),
        ("    python", "\tpython", r"matrix.yaml:4: .*spaces, not tabs"),
        ("python: 3.10", "driver: >=25.2", r"matrix.yaml:4: .*quote"),
        ("python: 3.10", "exclude: [{os: x}]", r"matrix.yaml:4: `exclude` names 'os'"),
        ("[8.0, 8.3.RC1]", "[]", r"matrix.yaml:5: the axis 'cann' has no value"),
        ("mine", "mien", r"matrix.yaml:6: .*did you mean 'mine'"),
        ("    suite: mine\n", "", r"matrix.yaml:2: .*has no suite"),
        (
            "nightly",
            "2.12.0",
            r"matrix.yaml:2: .*no torch-npu release fits torch 2.12.0 on cann 8.0.*cann 9.1.0",
        ),
        ("matrix:", "format: 2\nmatrix:", r"matrix.yaml:1: .*upgrade"),
        (MATRIX, "", r"matrix.yaml:1: the file needs the key 'matrix'"),
    ],
)
def test_a_mistake_in_the_matrix_has_its_line_and_fix(project, old, new, message):
    with pytest.raises(ConfigError, match=message):
        find_jobs(project(MATRIX.replace(old, new)), Choice())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("retires: 1", "did you mean 'retries'"),
        ("retries: -1", "at least 0"),
        ("retries: [1]", "one value, not a list"),
        ("min_tests: 1,000", "plain digits"),
        ("fail_on_flaky: maybe", "neither true nor false"),
        ("timeout: 5m", "`key: value` pairs"),
        ("timeout: {test: 5 parsecs}", "write 5s, 5m, 2h"),
        ("shards: many", "auto.*whole number"),
        ("env: {A: {{ device }}}", "needs quotes"),
        ("env: {A: }", 'write "" to make it empty'),
        ("env: {A: '{{ devcie }}'}", "did you mean 'device'"),
        ("env: {A: '${{ device }}'}", r"without the \$"),
        ("env: {A: '{{ device.__class__.__mro__ }}'}", "unsafe"),
        ("source: {git: a, path: b}", "exactly one of"),
        ("system: libgl ffmpeg", "one name in each list entry"),
        ("cwd: ../up", "inside the source"),
        ("expect: '(open'", "not a regular expression"),
        ("commands: {a: b}", "cannot both be set"),
        ("by_device: {nup: {}}", "did you mean 'npu'"),
        ("extends: mine", "goes in a circle"),
        ("extends: einosp", "did you mean 'einops'"),
    ],
)
def test_a_mistake_in_a_suite_has_its_line_and_fix(project, line, message):
    with pytest.raises(ConfigError, match=f"pipelines/mine.yaml:2: .*{message}"):
        find_jobs(project(suite=f"pytest: []\n{line}\n"), Choice())


def test_a_command_line_in_place_of_a_list_is_refused(project):
    with pytest.raises(ConfigError, match="each argument on its own"):
        project(suite="pytest: tests -k forward").suite("mine")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("```yaml\npytest: []\n```", "f:1: .*remove the ``` lines"),
        ("cwd: a\nretries:\xa01\npytest: []", "no-break space"),
        ("env:\n  A:\xa0b", "f:2: .*not a no-break one"),
    ],
)
def test_what_pasting_from_a_page_leaves_is_named(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_yaml(text.encode(), Suite, "f")


def test_another_encoding_is_named():
    with pytest.raises(ConfigError, match=r"f:2: .*UTF-8"):
        parse_yaml("pytest: []\ndescription: modèles".encode("cp1252"), Suite, "f")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"matrix: " + b"[" * 1_000_000, "nested over 32|nesting depth"),
        (b"matrix: " + b"[" * 40 + b"]" * 40, "nested over 32"),
        (b" " * (MAX_BYTES + 1), "over 16 MiB"),
        (b"matrix: &a {<<: *a}", "into itself"),
        (
            b"x-0: &a0 {k: {}}\n"
            + b"".join(b"x-%d: &a%d {<<: [%s]}\n" % (n + 1, n + 1, b"*a%d," % n * 9) for n in range(12))
            + b"matrix: *a12",
            "aliases expand",
        ),
    ],
    ids=["very deep", "deep", "large", "recursive", "aliases"],
)
def test_limits(text, message):
    with pytest.raises(ConfigError, match=message):
        parse_yaml(text, Matrix, "f")


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("5s", 5), ("5 min", 300), ("1.5H", 5400), ("1h 30m", 5400)]
)
def test_durations(text, seconds):
    assert read_seconds(text) == seconds


@pytest.mark.parametrize("text", ["1h30", "5ms", "1,5h", "1:30", "-5", ""])
def test_an_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        read_seconds(text)


def test_extends_merges_mappings_and_replaces_the_choice_of_tests(project):
    parent = """
source: {git: "https://example.com/a", ref: main}
env: {A: a, B: b}
pytest: [all]
min_tests: 500
timeout: {job: 2h}
by_device: {accelerator: {env: {DEVICE: "{{ device }}/{{ profile }}"}, pytest: [device]}}
"""
    child = "extends: parent\nsource: {ref: v1}\nenv: {B: null}\nunittest: [few.py]\ntimeout: {test: 5}"
    suite = suite_for(project(suite=child, parent=parent).suite("mine"), "cuda", {"device": "rocm"})
    assert (suite.source.git, suite.source.ref) == ("https://example.com/a", "v1")
    assert suite.env == {"A": "a", "B": None, "DEVICE": "cuda/rocm"}
    assert (suite.pytest, suite.unittest, suite.min_tests) == (None, ("few.py",), 1)
    assert (suite.timeout.test, suite.timeout.job) == (5, 7200)


def test_a_users_file_wins_and_can_extend_the_built_in_one(project):
    suite = project(einops="extends: einops\nretries: 2").suite("einops")
    assert (suite.retries, suite.pytest[0]) == (2, "--pyargs")


def test_bash_is_not_taken_for_a_template(project):
    suite = project(suite="commands: {a: 'echo ${#HOME} {{ device }}'}").suite("mine")
    assert suite_for(suite, "cpu", {"device": "cpu"}).commands == {"a": "echo ${#HOME} cpu"}


def test_host_paths_start_at_the_settings_file(tmp_path):
    (tmp_path / "nightrig.yaml").write_text("wheelhouses: wheels\nstore: s3://b/p\nshm_size: 1.5 GiB")
    expected = Host(wheelhouses=(str(tmp_path / "wheels"),), store="s3://b/p", shm_size=3 << 29)
    assert Project(tmp_path).host() == expected


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.dictionaries(st.from_regex(r"[A-Z]{1,5}", fullmatch=True), st.text().filter(lambda t: "\0" not in t))
)
def test_any_text_survives(env):
    assert parse_yaml(yaml.safe_dump({"env": env}).encode(), Suite, "f").env == env


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(0, len(SUITE)), st.integers(0, 5), st.text("{}[]:,&*!|>'\"#%@`-? \n\t\\<ax1", max_size=6))
def test_a_damaged_file_loads_or_names_a_line(place, length, insert):
    try:
        result = parse_yaml((SUITE[:place] + insert + SUITE[place + length :]).encode(), Suite, "f")
    except ConfigError as error:
        result = str(error).split(":")[1]
    assert isinstance(result, Suite) or result.isdecimal()
