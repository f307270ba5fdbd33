import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightrig.errors import ConfigError
from nightrig.judge.control import candidates, cpu_id
from nightrig.judge.signatures import normalise
from nightrig.judge.triage import group_failures, load_rules, signature
from nightrig.values.events import Check, Crash, Result
from nightrig.values.result import TestResult
from support.judging import attempt, judged, lock_of


def failure(message, **fields):
    return TestResult("t", "failed", message, status="new", **fields)


def group_of(message, root=None, **fields):
    return group_failures([failure(message, **fields)], (), load_rules(root))[0]


ASCEND = "\n[ERROR] 2026-03-12-07:29:20 (PID:9832, Device:0, RankID:-1) "


@pytest.mark.parametrize(
    ("message", "category", "cause", "hint"),
    [
        (
            "ImportError: libGL.so.1: cannot open shared object file",
            "environment",
            "missing library",
            "`libgl`",
        ),
        (
            "ImportError: libxcb.so.1: cannot open shared object file",
            "environment",
            "missing library",
            "`libgl`",
        ),
        (
            "OSError: cannot load library 'libsndfile.so': no",
            "environment",
            "missing library",
            "`libsndfile`",
        ),
        ("OSError: libz3.so: cannot open shared object file", "environment", "missing library", "libz3.so"),
        (
            "ImportError: libhccl.so: cannot open shared",
            "environment",
            "missing toolkit library",
            "libhccl.so",
        ),
        ("ModuleNotFoundError: No module named 'cv2'", "environment", "missing package", "`cv2`"),
        ("FileNotFoundError: [Errno 2] No such file: 'a'", "environment", "missing file", "`cwd`"),
        ("urllib.error.URLError: <urlopen error timed out>", "environment", "network", "proxy"),
        (
            "RuntimeError: operator torchvision::nms does not exist",
            "environment",
            "mismatched builds",
            "index",
        ),
        (
            "RuntimeError: NPU out of memory. Tried to allocate 2 GiB",
            "device",
            "device out of memory",
            "batch",
        ),
        (
            "NotImplementedError: Could not run 'aten::mm' with arguments from",
            "device",
            "unsupported operator",
            "mm",
        ),
        ("RuntimeError: \"mm\" not implemented for 'Half'", "device", "unsupported dtype", "Half"),
        ("RuntimeError: Expected all tensors to be on the same device", "device", "device mismatch", ".to("),
        (
            f"RuntimeError: it broke{ASCEND}ERR00100 PTA call acl api failed",
            "device",
            "Ascend error",
            "ERR00100",
        ),
        (
            f"RuntimeError: no{ASCEND}ERR01007 OPS feature not supported",
            "device",
            "unsupported operator",
            "CANN",
        ),
        (f"KeyError: 'x'{ASCEND}ERR99999 UNKNOWN applicaiton exception", "unknown", "", "triage.yaml"),
        (
            "RuntimeError: CUDA error: an illegal memory access",
            "device",
            "CUDA error",
            "CUDA_LAUNCH_BLOCKING",
        ),
        ("AssertionError: nan not less than 3.5", "numerics", "NaN", "half precision"),
        (
            "AssertionError: Tensor-likes are not close!\nGreatest absolute difference: nan",
            "numerics",
            "NaN",
            "",
        ),
        (
            "AssertionError: Tensor-likes are not close!\nGreatest absolute difference: 2",
            "numerics",
            "accuracy",
            "",
        ),
        ("GradcheckError: Backward is not reentrant", "numerics", "nondeterminism", "atomics"),
        ("Failed: Timeout (>120.0s) from pytest-timeout.", "timeout", "timeout", "limit"),
        ("ValueError: banana financial", "unknown", "", ""),
    ],
)
def test_causes(message, category, cause, hint):
    group = group_of(message)
    assert (group.category, group.cause) == (category, cause)
    assert hint in group.hint


@pytest.mark.parametrize(
    ("library", "advice"),
    [
        ("libhccl.so", "CANN images"),  # torch-npu 2.13.0 asks for this one first.
        ("libacl_tdt_channel.so", "CANN images"),
        ("libascend_hal.so", "Ascend driver"),
        ("libcudnn.so.9", "`base_image`"),
    ],
)
def test_a_backend_without_its_toolkit_fails_with_the_library_and_the_way_out(library, advice):
    error = f"ImportError: {library}: cannot open shared object file: No such file or directory"
    job = judged(attempt({}, Check("backend-import", f"torch_npu does not load: {error}")), lock_of("npu"))
    (group,) = job.groups
    assert (job.verdict, group.cause) == ("fail", "missing toolkit library")
    assert group.hint.startswith(library) and advice in group.hint


def test_the_cause_may_be_in_the_traceback_or_the_output_but_not_in_source_lines():
    chained = (
        "E   ImportError: libhccl.so: cannot open shared object file\n\nE   RuntimeError: Failed to load"
    )
    assert group_of("collection failure", detail=chained).cause == "missing toolkit library"
    printed = group_of(
        "exit status 1", output="Traceback:\n  x\nModuleNotFoundError: No module named 'gym'\n"
    )
    assert printed.signature == "ModuleNotFoundError: No module named 'gym'"
    assert group_of("KeyError: 'a'", detail="    assert not isnan(x)\nE   KeyError: 'a'").cause == ""


def test_the_transformers_run_has_six_causes(shared):
    lines = (shared / "data/transformers-failures.txt").read_text().splitlines()
    results = [line.removeprefix("FAILED ").split(" - ", 1) for line in lines]
    job = judged(attempt({test: Result(test, "failed", message=message) for test, message in results}))
    assert sorted((len(group.tests), group.category, group.cause) for group in job.groups) == [
        (1, "device", "device mismatch"),
        (1, "numerics", "accuracy"),
        (1, "unknown", ""),
        (2, "environment", "gzip read as text"),
        (3, "numerics", "NaN"),
        (8, "environment", "missing file"),
    ]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("No module named 'a'", "No module named 'b'"),
        ("/usr/lib/libGL.so.1: cannot open", "/usr/lib/libxcb.so.1: cannot open"),
        ("not implemented for float16", "not implemented for float64"),
        ("error code is 507015", "error code is 500001"),
        ("ret is -8020", "ret is -8005"),
        ("nan not less than 1.0", "2.0 not less than 1.0"),
        ("ERR00100", "ERR01007"),
    ],
)
def test_signatures_keep_what_tells_causes_apart(one, other):
    assert signature(failure(one), ()) != signature(failure(other), ())


NOISY = st.builds(
    "RuntimeError: {} of shape {} at {:#x} (PID:{}) in '/{}/data.bin' took {} MiB, from https://x.test/{}".format,
    st.floats(allow_nan=False, allow_infinity=False),
    st.lists(st.integers(0, 999), min_size=1, max_size=6),
    st.integers(1 << 24, 1 << 48),
    st.integers(1, 1 << 22),
    st.lists(st.text("abc_-.1", min_size=1, max_size=9), min_size=1, max_size=5).map("/".join),
    st.integers(0, 9999),
    st.uuids(),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(NOISY)
def test_signatures_drop_what_differs_between_runs(message):
    expected = (
        "RuntimeError: <n> of shape [<n>] at <hex> (PID:<n>) in '<path>' took <size>, from https://x.test"
    )
    assert signature(failure(message), ()) == expected


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.text(), st.integers(1, 3000))
def test_any_text_has_a_short_signature_on_one_line(text, repeats):
    group = group_of(text * repeats, detail=text * repeats)
    assert 0 < len(group.signature) <= 220
    assert "\n" not in group.signature + normalise(text)


def test_crashes_group_by_their_own_signature_with_new_tests_first():
    tests = {name: Result(name, "crashed", message=name, crash=f"c-{name}") for name in "abc"}
    crashes = [Crash("c-a", "SIGSEGV", "mm", "a"), Crash("c-b", "SIGSEGV", "mm", "b")]
    events = attempt(tests | {"d": "timeout"}, *crashes, Crash("c-c", "out of memory", "oom", "c"))
    job = judged(events, baseline="known: {tests: [a, c], outcome: crashed}")
    assert [(group.category, group.cause, group.tests, group.new) for group in job.groups] == [
        ("crash", "crash", ("b", "a"), 1),
        ("timeout", "timeout", ("d",), 1),
        ("crash", "out of memory", ("c",), 0),
    ]
    assert signature(job.tests[0], job.crashes) == "mm"


def test_a_test_that_poisons_the_device_is_grouped_by_its_own_error():
    result = Result("t", "failed", message="RuntimeError: stuck", crash="c")
    (group,) = judged(attempt({"t": result}, Crash("c", "poisoned device", "poisoned device", "t"))).groups
    assert (group.category, group.cause, group.signature) == ("device", "poisoned device", result.message)


def test_a_projects_rules_come_first(tmp_path):
    rules = tmp_path / "triage.yaml"
    rules.write_text(
        "rules:\n- name: lab\n  category: device\n  match: rack (?P<n>\\d+)\n  hint: Call {n} {x}"
    )
    group = group_of("ConnectionError: rack 7", tmp_path)
    assert (group.category, group.cause, group.hint) == ("device", "lab", "Call 7 {x}")
    rules.write_text("rules:\n- name: lab\n  category: device\n  match: (")
    with pytest.raises(ConfigError, match=r"triage\.yaml:4: .* not a regular expression"):
        load_rules(tmp_path)


@pytest.mark.parametrize(
    ("device", "test", "on_cpu"),
    [
        ("npu", "t.py::TestOpsPRIVATEUSE1::test_add_npu_float32", "t.py::TestOpsCPU::test_add_cpu_float32"),
        ("npu", "t_npu.py::TestNPU::test_npu_copy_npu", "t_npu.py::TestCPU::test_npu_copy_cpu"),
        ("cuda", "t.py::TestCudaCUDA::test_add_cuda", "t.py::TestCudaCPU::test_add_cpu"),
        ("npu", "test.py::TestBenchmark::test_dcgan_eval_npu", "test.py::TestBenchmark::test_dcgan_eval_cpu"),
        ("sim", "t.py::test_a[sim-simple]", "t.py::test_a[cpu-simple]"),
        ("npu", "t.py::test_npu_input", "t.py::test_npu_input"),
        ("npu", "train_npu", "train_npu"),
    ],
)
def test_ids_on_the_cpu(device, test, on_cpu):
    assert cpu_id(test, device) == on_cpu


def test_candidates_are_a_few_new_failures_of_each_group():
    tests = {"known": "failed", "a": "failed", "b": "failed", "c": "failed", "d": "crashed", "e": None}
    job = judged(attempt(tests, Check("torch", "replaced")), lock_of("npu"), "known: {tests: known}")
    assert candidates(job, lock_of("npu"), 2) == ("a", "d", "b")
    assert candidates(job, lock_of("cpu"), 2) == ()


@pytest.mark.parametrize(
    ("reruns", "extra", "claim"),
    [
        ({"a": "passed", "b": None}, [], "only on the device"),
        ({"a": "failed", "b": "failed"}, [], "fails on CPU too"),
        ({"a": "failed", "b": "passed"}, [], ""),
        ({"a": "skipped", "b": "not_run"}, [], ""),
        ({"a": "timeout"}, [], ""),
        ({"a": Result("a", "failed", message="RuntimeError: no npu here")}, [], ""),
        ({"a": "passed"}, [Check("torch", "replaced")], ""),
    ],
)
def test_a_control_claims_only_what_it_showed_and_changes_nothing_else(reruns, extra, claim):
    events = attempt({"a": "failed", "b": "failed"})
    control = attempt(reruns, *extra, name="c", purpose="control", digest="other", end=None)
    job, alone = judged(events + control, lock_of("npu")), judged(events, lock_of("npu"))
    assert [group.control for group in job.groups] == [claim]
    assert (job.tests, job.reasons, job.interrupted) == (alone.tests, alone.reasons, False)


def test_failures_with_one_cause_form_one_group():
    messages = [
        "FileNotFoundError: Unable to find '/work/data/./train.csv'",
        "FileNotFoundError: Unable to find '/work/data/images/cat.png'",
        "AssertionError: nan not less than 12.5",
        "AssertionError: nan not less than 40",
        "AssertionError: 0.25 not greater than or equal to 0.8",
        "UnicodeDecodeError: 'utf-8' codec can't decode byte 0x8b in position 1: invalid start byte",
    ]
    job = judged(attempt({str(n): Result(str(n), "failed", message=text) for n, text in enumerate(messages)}))
    assert sorted((len(group.tests), group.cause) for group in job.groups) == [
        (1, "accuracy"),
        (1, "gzip read as text"),
        (2, "NaN"),
        (2, "missing file"),
    ]
