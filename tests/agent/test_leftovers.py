"""What a failed test leaves running is ended before the next test, and nothing else costs a new process."""

from nightrig.values import events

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
