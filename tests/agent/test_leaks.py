"""A test that lacks what earlier tests kept is tried in a fresh process, and the leak is named."""

import importlib.metadata
import os
import random
import sys
import time
from types import SimpleNamespace

import pytest

from nightrig.agent import events as agent_events
from nightrig.agent import leaks
from nightrig.agent.order import Order
from nightrig.agent.pending_tests import PendingTests
from nightrig.judge import judge_run
from nightrig.judge.triage import classify, load_rules
from nightrig.report import github, junit, markdown, page
from nightrig.report.findings import views
from nightrig.values.attempt import Pace, Selection
from nightrig.values.events import Begin, Crash, Exit, Problem, RunnerStarted
from nightrig.values.result import TestResult
from support.judging import judged, lock_of
from support.sim import sim_environment

RULES = {leaks.MEMORY: "device out of memory", leaks.PORT: "port in use", leaks.FILES: "too many open files"}
ERRORS = {
    "torch.OutOfMemoryError: NPU out of memory. Tried to allocate 72.00 MiB (NPU 0; 61.27 GiB": leaks.MEMORY,
    "RuntimeError: NPU out of memory. NPUWorkspaceAllocator tried to allocate 2.00 GiB": leaks.MEMORY,
    "RuntimeError: NPU function error: c10_npu::acl::AclrtMallocAlign32, error code is 207001": leaks.MEMORY,
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has": leaks.MEMORY,
    "RuntimeError: CUDA error: out of memory": leaks.MEMORY,
    "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`": leaks.MEMORY,
    "torch.distributed.DistNetworkError: The server socket has failed to listen on any local network address."
    " port: 29500, useIpv6: false, code: -98, name: EADDRINUSE, message: address already in use": leaks.PORT,
    "RuntimeError: HCCL function error: HcclGetRootInfo(&hcclID), error code is 11\n"
    "EJ0003: Failed to bind the IP port. Reason: The IP address and port have been bound already": leaks.PORT,
    "OSError: [Errno 98] Address already in use": leaks.PORT,
    "OSError: [Errno 24] Too many open files: 'data.bin'": leaks.FILES,
    "RuntimeError: Too many open files. Communication with the workers is no longer possible.": leaks.FILES,
}


@pytest.mark.parametrize(("message", "resource"), ERRORS.items())
def test_the_agent_and_the_rules_know_the_same_real_errors(message, resource):
    assert leaks.lacked_resource(agent_events.Result("t", "failed", message=message)) == resource
    assert classify(TestResult("t", "failed", message), {}, load_rules(None))[0].name == RULES[resource]


def test_source_lines_and_the_output_of_a_test_that_recovered_do_not_count():
    def lacked(message, **texts):
        return leaks.lacked_resource(agent_events.Result("t", "failed", message=message, **texts))

    error = "RuntimeError: NPU out of memory"
    assert not lacked("AssertionError", detail="    with raises(OutOfMemoryError):\nE   AssertionError")
    assert not lacked("AssertionError: 3 != 4", output=error)
    assert lacked("ValueError: no model", detail=f"E   {error}\n\nThe above exception was the direct cause")
    assert lacked("subprocess.CalledProcessError: Command 'train' returned non-zero", output=error)


@pytest.mark.parametrize("seed", range(20))
def test_tests_are_never_charged_with_more_memory_than_has_grown_since_its_lowest_point(seed):
    draw, holdings = random.Random(seed), leaks.Holdings(os.getpid(), ())
    readings = [draw.randrange(1000) for _ in range(draw.randrange(2, 5))]
    for number, memory in enumerate(readings):
        holdings.before(f"test_{number}", 2**62, memory)
    found = holdings.diagnose(leaks.MEMORY, "")
    named = [int(part.split()[2]) for part in found.text.split("; ")] if found.is_leak else []
    assert sum(named) == readings[-1] - min(readings) and named == sorted(named, reverse=True)


HOST = """
import os, resource, socket, subprocess, sys, unittest

KEPT = []
SERVER = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1]); s.accept()"

def need_port():
    if KEPT:
        socket.create_server(("127.0.0.1", KEPT[-1]))

class Suite(unittest.TestCase):
    @classmethod
    def tearDownClass(cls):
        with open(os.environ["FAULT_TMP"] + "/teardowns", "a") as file:
            file.write("x")

    def test_1_keeps_a_port(self):
        server = socket.create_server(("127.0.0.1", 0))
        KEPT.extend([server, server.getsockname()[1]])
    def test_2_innocent(self): pass
    def test_3_needs_the_port(self): need_port()

    def test_4_leaves_a_server(self):
        server = subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE)
        KEPT.extend([server, int(server.stdout.readline())])
    def test_5_needs_its_port(self): need_port()

    def test_6_keeps_files(self):
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        KEPT.extend(open(__file__) for _ in range(60))
    def test_7_needs_files(self): KEPT.extend(open(__file__) for _ in range(60))

    def test_8_binds_twice(self):
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_server(server.getsockname())
"""


def by_name(values):
    return {test.rpartition("::")[2]: value for test, value in values.items()}


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_ports_and_files_that_earlier_tests_kept(run, runner):
    done = run({"test_it.py": HOST}, **{runner: ("test_it.py",)})
    again = ["failed", "passed"]
    assert list(done.tries.values()) == [
        *(["passed"], ["passed"], again),
        *(["passed"], again),
        *(["passed"], again),
        ["failed"],
    ], done.log
    first, second, third = (each.leak for each in done.events if getattr(each, "leak", ""))
    assert first.startswith("test_it.py::Suite::test_1_keeps_a_port kept port ") and ";" not in first
    assert second.startswith("test_it.py::Suite::test_4_leaves_a_server kept port ")
    assert third.startswith("test_it.py::Suite::test_6_keeps_files kept 60 file descriptor(s) open")
    assert "was seen to keep a port" in done.text("test_it.py::Suite::test_8_binds_twice")
    assert (done.tmp / "teardowns").read_text() == "xxxx" and not done.all(Problem)


FULL = """
import unittest

def lack(): raise RuntimeError("CUDA error: out of memory")
"""


def test_restarts_become_rare_when_they_do_not_help(run):
    tests = "".join(f"    def test_{number}(self): lack()\n" for number in range(14))
    done = run({"test_it.py": f"{FULL}class Suite(unittest.TestCase):\n{tests}"}, unittest=())
    assert set(done.outcomes.values()) == {"failed"} and len(done.outcomes) == 14
    assert max(map(len, done.tries.values())) == 2 and len(done.all(RunnerStarted)) == 6


def test_fail_fast_waits_for_the_try_in_a_fresh_process_and_a_session_check_still_counts(run):
    tests = "KEPT = []\ndef test_a(): KEPT.append(1)\ndef test_b(): KEPT and lack()\ndef test_c(): pass"
    check = (
        "import sys\ndef pytest_sessionfinish(session): session.exitstatus = len(sys.modules['test_it'].KEPT)"
    )
    selection = Selection(pace=Pace(pause_at_failure=True))
    done = run({"test_it.py": FULL + tests, "conftest.py": check}, selection=selection)
    assert list(done.outcomes.values()) == ["passed", "flaky", "passed"]
    assert "no counter shows how much device memory they kept" in done.log
    assert "exited with status 1" in done.one(Problem).message


def test_the_try_in_a_fresh_process_may_outlast_the_jobs_share_of_a_budget(attempt):
    pace = Pace(stop_at=time.time() + 600, share_until=time.time() - 1)
    order = Order(attempt({}, selection=Selection(pace=pace)).inbox / "order.json")
    tests = PendingTests(SimpleNamespace(order=order, limit=lambda seconds: time.monotonic() + seconds))
    tests._pacer.note(agent_events.Result("victim", "failed"))
    tests.put_back("victim")
    assert tests.may_start() and tests.deadline("other") < time.monotonic() < tests.deadline("victim")


ON_SIM = """
import torch

KEPT = []
def mib(count): return torch.empty(count << 20, dtype=torch.uint8, device="sim")

def test_frees_all(): mib(7)
def test_keeps_little(): KEPT.append(mib(2))
def test_keeps_much(): KEPT.append(mib(6))
def test_victim(): mib(4)
def test_after(): mib(7)
def test_too_large(): mib(9)
"""


def test_a_leak_of_device_memory_is_in_every_report_and_hides_no_failure(run, tmp_path):
    done = run(
        {"test_it.py": ON_SIM},
        python=sys.executable,
        inherited=sim_environment(tmp_path),
        env={"NIGHTRIG_SIM_MEMORY_MIB": "8"},
        device="sim",
        backend="nightrig_sim",
        torch=importlib.metadata.version("torch"),
    )
    tries = by_name(done.tries)
    assert (tries.pop("test_victim"), tries.pop("test_too_large")) == (["failed", "passed"], ["failed"])
    assert list(tries.values()) == [["passed"]] * 4 and not done.all(Crash), done.log

    job = judged([Begin(attempt="a1"), *done.events, Exit()], lock_of("sim"))
    assert (job.verdict, job.counts) == ("fail", {"passed": 4, "flaky": 1, "failed": 1})
    leak = "test_keeps_much kept 6.0 MiB of device memory; test_it.py::test_keeps_little kept 2.0 MiB"
    night = judge_run("night", [job])
    assert "a leak: test_it.py::test_keeps_much kept 6.0 MiB" in next(github._warnings(views(night)))[1]
    for report in (junit, markdown, page):
        assert leak in b"".join(report.render(night, tmp_path)).decode().replace("\\", "")
