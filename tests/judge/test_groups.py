"""A group means one cause. The messages have the wording of torch 2.13, pytest 9 and NumPy 2."""

import pytest

from nightrig.judge.triage import group_failures, load_rules
from nightrig.values.events import Crash
from nightrig.values.result import TestResult

MISSING = "NotImplementedError: Could not run 'aten::foo' with arguments from the 'NPU' backend."
MEMORY = "torch.OutOfMemoryError: NPU out of memory. Tried to allocate 2.00 GiB"
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4242"
CLOSE = (
    "AssertionError: Tensor-likes are not close!\n\nMismatched elements: 1 / 2 (50.0%)\n"
    "Greatest absolute difference: {} at index (0,) (up to 1e-05 allowed)\n"
    "Greatest relative difference: {} at index (0,) (up to 1.3e-06 allowed)"
)
CHAIN = "\n\nThe above exception was the direct cause of the following exception:\n\n"


def failed(message, outcome="failed", **fields):
    return {"message": message, "outcome": outcome, **fields}


def groups(*failures, crashes=()):
    fields = (failed(each) if isinstance(each, str) else each for each in failures)
    tests = [TestResult(str(number), status="new", **each) for number, each in enumerate(fields)]
    return group_failures(tests, crashes, load_rules(None))


def trace(error, frames=1):
    frame = '  File "/src/train.py", line 8, in step\n    assert not isnan(loss)\n    ^^^^^^\n'
    return f"Traceback (most recent call last):\n{frame * frames}{error}\n"


def spawn(error):
    head = "torch.multiprocessing.spawn.ProcessRaisedException: "
    return f"{head}\n\n-- Process 1 terminated with the following error:\n{trace(error)}"


def worker(error, place="DataLoader worker process 0"):
    kind = error.partition(":")[0]
    return f"{kind}: Caught {kind} in {place}.\nOriginal {trace(error)}"


def ranks(*errors):
    blocks = (
        f"Process {n} exited with error code 10 and exception:\n{trace(e)}\n" for n, e in enumerate(errors)
    )
    return "RuntimeError: " + "".join(blocks)


def torchrun(*errors):
    lines = (f"[rank{n}]: {line}\n" for n, error in enumerate(errors) for line in trace(error).splitlines())
    end = "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: \n=====\ntrain.py FAILED"
    return "".join(lines) + trace(end)


WRAPPERS = {
    "spawn": spawn,
    "worker": worker,
    "replica": lambda error: worker(error, "replica 1 on device 1"),
    "a worker in a rank": lambda error: spawn(worker(error)),
    "a chain in a rank": lambda error: spawn("KeyError: 'a'" + CHAIN + trace(error)),
    "a peer fails first": lambda error: ranks(PEER, error),
    "a cut traceback": lambda error: spawn(
        f"\n[... 900 characters left out ...]\nin step\n    go()\n{error}"
    ),
    "torchrun": lambda error: failed("exit 1", output=torchrun(error, PEER)),
    "subprocess": lambda error: failed(
        "subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1.",
        output=trace("KeyError: 'handled'") + trace(error),
    ),
    "OpInfo": lambda error: failed(
        "Exception: Caused by sample input at index 3: SampleInput(input=Tensor[size=(5,)])",
        detail=trace(error) + CHAIN + trace("Exception: Caused by sample input at index 3: SampleInput()"),
    ),
    "subtest": lambda error: f"[i=1] {error}",
    "parity": lambda error: f"Failed: error on npu in fft.fft: {error}\ncall: fft(float32[2] {{nan, 1}})",
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_error_joins_the_group_of_the_same_error_unwrapped(wrap):
    errors = [MISSING, MEMORY, CLOSE.format("nan", "nan"), CLOSE.format(0.5, 0.5), "KeyError: 'label'"]
    errors = errors[:2] if wrap is WRAPPERS["parity"] else errors
    found = groups(*errors, *map(wrap, errors))
    causes = ["unsupported operator", "device out of memory", "NaN", "accuracy", ""]
    assert {group.tests: group.cause for group in found} == {
        (str(number), str(number + len(errors))): cause for number, cause in enumerate(causes[: len(errors)])
    }


def asserted(message, statement):
    return failed(message, detail=f"    def test():\n>       {statement}\nE       {message}")


def parity(operator, problem):
    return f"Failed: wrong result on npu in {operator}: {problem}\ncall: {operator}(float32[2] {{nan, inf}})"


def wrong(value):
    return f"1 of 2 elements are wrong; the worst, at [1], is {value} (CPU 3.1, reference 3.1): off by 2"


HUB = "huggingface_hub.errors.HfHubHTTPError: 503 Server Error (Request ID: {})"
NUMPY = "AssertionError: \nNot equal to tolerance rtol=1e-07, atol=0\n\n"
ONE_CAUSE = {
    "beside zero": [CLOSE.format(0.02, "inf"), CLOSE.format(0.02, 0.02)],
    "scalars beside zero": [
        f"AssertionError: Scalars are not close!\n\nAbsolute difference: 0.1\nRelative difference: {each}"
        for each in ("inf", 0.1)
    ],
    "NumPy beside zero": [
        f"{NUMPY}Max absolute difference among violations: 2\nMax relative difference: {each}"
        for each in ("inf", "0.1\n ACTUAL: array([nan, 2])")
    ],
    "request ids": [HUB.format("Root=1-67a1b2c3-0a;9fXk"), HUB.format("Root=1-ffe09a7b-zz;Qw7p")],
    "request ids in JSON": [f"APIError: {{'request_id': 'req_{each}'}}" for each in ("01AbCx", "Zk9PqW")],
    "values": [asserted(each, "assert got == want") for each in ("assert 1 == None", "assert 'a' == [2]")],
    "values without a traceback": ["AssertionError: assert 'a b' == 'c'", "assert 'x' == 'y'"],
    "tensors": ["assert tensor(1.5) < 1", "assert tensor(7., device='npu:0', grad_fn=<MulBackward0>) < 1"],
    "unittest": [
        asserted(f"AssertionError: {each}", "self.assertEqual(got, want)")
        for each in ("'cat' != 'dog'", "None != 3", "Lists differ: ['a'] != []")
    ],
    "a formatted message": [
        asserted(f"AssertionError: {each} is too slow\nassert False", "assert ok, f'{name} is too slow'")
        for each in ("vit", "resnet")
    ],
    "parity": [parity("gelu", f"output: {wrong(4)}"), parity("gelu", "output[1]: 3 of 9 elements differ")],
}
TWO_CAUSES = {
    "NaN": [CLOSE.format("nan", "nan"), CLOSE.format(0.02, "inf")],
    "infinity": [CLOSE.format("inf", "inf"), CLOSE.format(0.02, "inf")],
    "NaN in a tensor": [asserted(f"assert tensor({each}) < 1", "assert loss < 1") for each in ("nan", 2.5)],
    "NumPy's checks": [NUMPY, "AssertionError: \nArrays are not equal"],
    "statements": [asserted("assert False", each) for each in ("assert exists(a)", "assert is_sorted(b)")],
    "keys": [asserted("assert 1 == 2", f"assert result[{each!r}] == 2") for each in ("steps", "layers")],
    "a message from a variable": [
        asserted(f"AssertionError: {each}\nassert False", "assert ok, why") for each in ("no data", "no chip")
    ],
    "the second line": [f"RuntimeError: it failed\n{each}" for each in (MISSING, MEMORY)],
    "operators": [parity(each, f"output: {wrong(4)}") for each in ("gelu", "relu")],
    "directions": [parity("gelu", f"{each}: {wrong(4)}") for each in ("output", "gradient of args[0]")],
}


@pytest.mark.parametrize("name", ONE_CAUSE)
def test_one_cause_is_one_group(name):
    assert len(groups(*ONE_CAUSE[name])) == 1


@pytest.mark.parametrize("name", TWO_CAUSES)
def test_two_causes_are_two_groups(name):
    assert len(groups(*TWO_CAUSES[name])) == 2


DIED = "RuntimeError: DataLoader worker (pid(s) 17, 18) exited unexpectedly"
LIMIT = "stopped at the limit of 12 s (timeout.{})"


@pytest.mark.parametrize(
    ("failure", "cause", "hint"),
    [
        (failed(DIED, crash="bus"), "no shared memory", "shm_size"),
        (failed("RuntimeError: a bad address", crash="bus"), "crash", "nightrig debug"),
        (
            "RuntimeError: DataLoader worker (pid 1) is killed by signal: Bus error.",
            "no shared memory",
            "shm_",
        ),
        ("RuntimeError: DataLoader worker (pid 1) is killed by signal: Killed.", "out of memory", "`memory`"),
        (failed(LIMIT.format("job"), "timeout"), "job timeout", "`timeout.job`"),
        (failed("the job was " + LIMIT.format("job"), "not_run"), "job timeout", "`timeout.job`"),
        (failed(LIMIT.format("test"), "timeout"), "timeout", "`timeout.test`"),
        (failed(LIMIT.format("startup"), "timeout"), "timeout", "`timeout.startup`"),
        (failed("Failed: Timeout (>3.0s) from pytest-timeout.", "timeout"), "timeout", "suite's own"),
        ("HfHubHTTPError: 401 Client Error: Unauthorized", "download refused", "HF_TOKEN"),
        (
            failed(
                "OSError: We couldn't connect to 'https://huggingface.co' to load the files",
                detail="httpx.HTTPStatusError: Client error '403 Forbidden' for url "
                "'https://huggingface.co/sshleifer/tiny-gpt2/resolve/main/config.json'",
            ),
            "download refused",
            "did not give `sshleifer/tiny-gpt2`",
        ),
        (
            "FileNotFoundError: Couldn't find a module script at /source/accuracy/accuracy.py. "
            "Module 'accuracy' doesn't exist on the Hugging Face Hub either.",
            "network",
            "`accuracy` could not be downloaded",
        ),
        (CLOSE.format(0.02, "inf"), "accuracy", "tolerance"),
        (NUMPY + "inf location mismatch:", "NaN", "half precision"),
        (parity("gelu", f"output: {wrong(4)}"), "wrong result", "gelu differs"),
        (parity("gelu", f"output: {wrong('nan')}"), "NaN", "gelu gives NaN"),
        (parity("gelu", f"gradient of args[0]: {wrong(4)}"), "wrong gradient", "of gelu"),
        (parity("sum", "output: the dtype is int32, but int64 on the CPU"), "wrong shape or dtype", "sum"),
        (
            "Failed: unsupported call on npu in erf: RuntimeError: no\ncall: erf(nan)",
            "unsupported operator",
            "erf",
        ),
        ("Failed: error on npu in erf: RuntimeError: no\ncall: erf(nan)", "operator error", "CPU accepts"),
    ],
)
def test_a_hint_fits_its_failure(failure, cause, hint):
    (group,) = groups(failure, crashes=[Crash("bus", "SIGBUS", "SIGBUS in collate", "0")])
    assert group.cause == cause and hint in group.hint
