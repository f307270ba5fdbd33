"""What a failed test leaves running is ended before the next test, and nothing else costs a new process."""

import pytest

from nightrig.values import events
from nightrig.values.suite import Timeouts

SUITE = """
import os, pathlib, subprocess, unittest

NOTES = pathlib.Path(os.environ["FAULT_TMP"])

def is_running(name):
    return os.path.exists(f"/proc/{(NOTES / name).read_text()}")

class Ranks(unittest.TestCase):
    def test_1_passes_and_leaves_a_server(self):
        (NOTES / "server").write_text(str(subprocess.Popen(["sleep", "300"]).pid))
        subprocess.run(["sleep", "0.05"])

    def test_2_fails_and_leaves_nothing(self):
        subprocess.run(["false"], check=True)

    def test_3_still_has_the_server(self):
        assert is_running("server")

    def test_4_fails_and_leaves_a_detached_rank(self):
        subprocess.run(f"setsid sleep 300 & printf $! > {NOTES}/rank; false", shell=True, check=True)

    def test_5_runs_clear_of_it(self):
        assert not is_running("rank")
"""


def test_a_leaked_rank_is_ended(run):
    for runner in ({"pytest": ()}, {"unittest": ("test_ranks.py",)}):
        done = run({"test_ranks.py": SUITE}, **runner)
        results = [event for event in done.events if isinstance(event, events.Result)]
        assert [result.outcome == "passed" for result in results] == [True, False, True, False, True]
        assert ["left 1 process(es) running" in result.detail for result in results] == [0, 0, 0, 1, 0]


SHARED_TEARDOWN = """
import multiprocessing, time, unittest

RANKS = []

class Suite(unittest.TestCase):
    @classmethod
    def tearDownClass(cls):
        for rank in RANKS:
            {teardown}

    @unittest.expectedFailure
    def test_1_leaves_a_rank(self):
        # Python waits for such a process when it exits.
        RANKS.append(multiprocessing.get_context("fork").Process(target=time.sleep, args=[300]))
        RANKS[0].start()
        assert False

    def test_2_runs_clear_of_it(self):
        assert not RANKS
"""


@pytest.mark.parametrize(
    ("runner", "teardown", "verdict"),
    [
        ("pytest", "raise RuntimeError('the teardown failed')", "fail"),
        ("unittest", "raise RuntimeError('the teardown failed')", "fail"),
        ("pytest", "assert rank.is_alive()", "pass"),
        ("unittest", "rank.join()", "pass"),
    ],
)
def test_shared_teardowns_still_run_and_count(run, runner, teardown, verdict):
    limit = Timeouts() if "is_alive" in teardown else Timeouts(test=5)  # The others may wait for the rank.
    done = run({"test_it.py": SHARED_TEARDOWN.format(teardown=teardown)}, timeout=limit, **{runner: ()})
    assert (list(done.outcomes.values()), done.verdict) == (["xfailed", "passed"], verdict), done.log
    assert ("RuntimeError: the teardown failed" in done.log) == (verdict == "fail")


FALLS_BACK = """
import atexit, os, subprocess, unittest

def note(text):
    with open(os.environ["NIGHTRIG_RANKS"] + "/notes", "a") as notes:
        notes.write(text + "\\0")

class Suite(unittest.TestCase):
    def test_1_leaves_a_rank_on_gloo(self):
        rank = subprocess.Popen(["sleep", "300"])
        note(f"rank {rank.pid} 1"), note(f"group {rank.pid} hccl gloo")
        atexit.register(lambda: note(f"killed {os.getpid()} {rank.pid} {-rank.wait()}"))

    def test_2_has_no_ranks(self):
        pass
"""


def test_the_ranks_of_a_test_that_fell_back_fail_no_later_test(run):
    done = run({"test_it.py": FALLS_BACK}, unittest=(), uses_collectives=True)
    assert list(done.outcomes.values()) == ["failed", "passed"], done.log
    assert done.verdict == "fail" and not done.all((events.Crash, events.Problem))
