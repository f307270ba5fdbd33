"""The shipped checks, run by pytest on the simulated accelerator."""

import json
import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support.sim import sim_environment

FORWARD = {"forward", "noncontiguous"}
GRADIENT = {"backward", "noncontiguous", "differences"}

# The operator, its fault, and the eager float32 checks that must fail. No other may.
FAULTS = [
    ("erf", "scale:erf:by=1.00002", FORWARD),
    ("asinh", "scale:asinh:by=1.00002", FORWARD),
    ("atan", "scale:atan:by=0.99998", FORWARD),
    ("log1p", "scale:log1p:by=1.0001", FORWARD),
    ("trace", "scale:trace:by=1.0001", FORWARD),
    ("addmv", "scale:addmv:by=1.0001", FORWARD),
    ("large.conv2d", "scale:convolution:by=1.0001", FORWARD),
    ("large.layer_norm", "element:native_layer_norm", FORWARD),
    ("large.embedding", "element:embedding", FORWARD),
    ("large.argmax", "element:argmax", FORWARD),
    ("ceil", "element:ceil", FORWARD),
    ("isposinf", "element:isposinf", FORWARD),
    ("bucketize", "element:bucketize", FORWARD),
    ("topk", "element:topk", FORWARD),
    ("linalg.eigvalsh", "scale:_linalg_eigh:by=1.01", FORWARD | GRADIENT - {"differences"}),
    ("large.silu", "nan:silu", FORWARD),
    ("acosh", "nan:acosh", FORWARD),
    ("lerp", "nan:lerp", FORWARD),
    ("normal", "scale:normal:by=3", FORWARD),
    ("nn.functional.gelu", "scale:gelu_backward:by=1.01", GRADIENT),
    ("tanh", "scale:tanh_backward:by=1.01", GRADIENT),
    ("sigmoid", "scale:sigmoid_backward:by=1.0001", GRADIENT - {"differences"}),
    ("large.softmax", "scale:_softmax_backward_data:by=1.01", GRADIENT),
    ("nn.functional.elu", "element:elu_backward", GRADIENT),
    ("nn.functional.mse_loss", "nan:mse_loss_backward", GRADIENT),
    ("large.batch_norm", "element:native_batch_norm_backward", GRADIENT),
    ("erfc", "scale:erfc:when=noncontiguous", {"noncontiguous"}),
    ("floor", "element:floor:when=noncontiguous", {"noncontiguous"}),
    ("addcmul", "nan:addcmul:when=noncontiguous", {"noncontiguous"}),
    ("frac", "scale:frac:by=1.02:dtype=float16", set()),
    ("atan2", "scale:atan2:by=1.1:dtype=bfloat16", set()),
    ("bitwise_xor", "element:bitwise_xor:dtype=int64", set()),
    ("sinc", "missing:sinc", set()),
    ("log10", "fallback:log10", set()),
]
HEALTHY = ["add", "large.linear", "var", "logsumexp", "norm.inf", "nn.functional.normalize", "sort", "empty"]


class Sweep:
    def __init__(self, folder, faults="", *, args=(), **settings):
        self.folder = folder
        self.env = {
            **os.environ,
            **sim_environment(folder),
            **{f"NIGHTRIG_PARITY_{name.upper()}": value for name, value in settings.items()},
            "NIGHTRIG_DEVICE": "sim",
            "NIGHTRIG_SIM_ULPS": "2",
            "NIGHTRIG_SIM_FAULTS": faults,
            "NIGHTRIG_ARTIFACTS": str(folder),
            "OMP_NUM_THREADS": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        self.process = self.python(
            "-m", "pytest", "--pyargs", "nightrig.parity.checks", "--junitxml=junit.xml", *args
        )

    def python(self, *args):
        return subprocess.run(
            [sys.executable, *args], env=self.env, cwd=self.folder, capture_output=True, text=True
        )

    def messages(self, outcome):
        cases = ElementTree.parse(self.folder / "junit.xml").iter("testcase")
        return {case.get("name"): each.get("message") for case in cases for each in case.iter(outcome)}

    def table(self, title):
        tables = [json.loads(path.read_text()) for path in self.folder.glob("*.table.json")]
        [table] = [each for each in tables if each["title"] == title]
        return {row[0]: dict(zip(table["columns"], row, strict=True)) for row in table["rows"]}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return Sweep(
        tmp_path_factory.mktemp("faulty"),
        ",".join(fault for _, fault, _ in FAULTS),
        ops=" ".join([*(operator for operator, _, _ in FAULTS), *HEALTHY]),
        dtypes="float32 float16 bfloat16 int64",
        modes="eager",
        samples="3",
        args=["-k", "float32 or frac or atan2 or bitwise_xor or var"],
    )


def test_planted_faults(faulty):
    """One test, since xdist would repeat the sweep in every worker that got a share of several."""
    failures = faulty.messages("failure")
    expected = {f"{operator}-float32-{check}" for operator, _, checks in FAULTS for check in checks}
    expected |= {
        f"{cell}-{check}"
        for cell in ("frac-float16", "atan2-bfloat16", "bitwise_xor-int64")
        for check in FORWARD
    }
    ordinary = {name for name in failures if not name.endswith("[corner]")}
    assert ordinary == {f"test_operator[{cell}-eager]" for cell in expected}
    assert {name.removesuffix("[corner]") for name in failures} == ordinary
    assert all("wrong result on sim" in message for message in failures.values())

    forward = faulty.table("Operator support: forward, eager")
    assert {name: forward[name]["float32"] for name in ("add", "erf", "sinc", "empty", "log10")} == {
        "add": "passed",
        "erf": "wrong",
        "sinc": "unsupported",
        "empty": "not comparable",
        "log10": "passed (CPU fallback)",
    }
    assert list(faulty.table("CPU fallbacks")) == ["log10"]

    script = "repro-erfc-float32-noncontiguous-eager.py"
    assert faulty.python(script).stdout.endswith("wrong\n")
    assert faulty.python(script, "cpu").stdout == "right\n"


@pytest.mark.slow
def test_faults_of_compiled_code_and_of_modules(tmp_path):
    faults = (
        "scale:erf:when=compiled,nan:tanh_backward:when=compiled,scale:convolution_backward,missing:embedding"
    )
    ops = "erf tanh module.conv1d module.embedding"
    sweep = Sweep(
        tmp_path,
        faults,
        ops=ops,
        dtypes="float32",
        checks="forward backward",
        samples="2",
        args=["-k", "not (embedding and compile) and not corner"],
    )
    assert set(sweep.messages("failure")) == {
        "test_operator[erf-float32-forward-compile:aot_eager]",
        "test_operator[tanh-float32-backward-compile:aot_eager]",
        "test_conv1d[float32-backward-eager]",
        "test_conv1d[float32-backward-compile:aot_eager]",
        "test_embedding[float32-forward-eager]",
        "test_embedding[float32-backward-eager]",
    }


@pytest.mark.slow
def test_the_table_names_the_operator_that_crashed(tmp_path):
    sweep = Sweep(tmp_path, "segfault:erf", ops="abs erf", dtypes="float32", checks="forward", modes="eager")
    assert sweep.process.returncode == -signal.SIGSEGV
    table = sweep.table("Operator support: forward, eager")
    assert (table["abs"]["float32"], table["erf"]["float32"]) == ("passed", "crashed")
    [(test, row)] = sweep.table("Calls that crashed or hung").items()
    assert (test, row["call"]) == ("erf-float32-forward-eager", "erf(float32[20, 20])")
    assert sweep.python(*row["reproduce"].partition("python ")[2].split()).returncode == 0
    [row] = sweep.table("Calls that crashed or hung").values()
    [script] = tmp_path.glob("repro-*.py")
    assert row["call"] == "erf(float32[20, 20])"
    assert row["reproduce"] == f"python {script}"
    assert sweep.python(script).returncode == -signal.SIGSEGV
    assert sweep.python(script, "cpu").stdout == "right\n"


def test_a_device_that_supports_nothing_fails(tmp_path):
    sweep = Sweep(tmp_path, "missing:add,missing:mul,missing:mm,missing:erf", ops="erf", modes="eager")
    assert sweep.process.returncode == 1
    assert "sim can neither add nor multiply" in sweep.process.stdout


@pytest.mark.slow
def test_a_misspelt_operator_is_refused(tmp_path):
    sweep = Sweep(tmp_path, ops="add, sofmax")
    assert sweep.process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "no operator is called sofmax" in sweep.process.stderr
