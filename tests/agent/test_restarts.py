import fcntl
import os
import signal

import pytest

from nightrig.values.attempt import Selection
from nightrig.values.events import End, Infrastructure, Problem, Result, RunnerStarted
from nightrig.values.suite import Command, Timeouts
from support.agent import is_alive, wait_until
from support.faults import FAULT, FILE, between, hook

NOTE_IMPORT = "import os\nopen(os.environ['FAULT_TMP'] + '/imports', 'a').write(__name__ + ' ')\n"


def test_the_budget_counts_crashes_in_a_row(run):
    test = "import os, pytest\n@pytest.mark.parametrize('n', range(6))\ndef test(n): n == 1 or os._exit(3)"
    done = run({FILE: test}, max_crashes=2, retries=1)
    assert list(done.tries.values()) == [
        [o] for o in ["crashed", "passed", "crashed", "crashed", "not_run", "not_run"]
    ]
    assert "2 crashes in a row" in done.result(f"{FILE}::test[5]").message


def test_a_restart_imports_only_the_files_with_tests_left(run):
    files = {
        "test_a.py": NOTE_IMPORT + "def test(): pass",
        "test_b.py": NOTE_IMPORT + "def test(): os._exit(0)",
        "test_c.py": NOTE_IMPORT + "def test(): pass",
        "test_d.py": "import no_such_module",
    }
    done = run(files, pytest=("test_a.py::test", "test_b.py", "test_c.py::test"))
    assert list(done.outcomes.values()) == ["passed", "crashed", "passed"]
    assert sorted((done.tmp / "imports").read_text().split()) == ["test_a", "test_b", "test_c", "test_c"]
    done = run(files, pytest=("test_d.py::test", "test_a.py::test"))
    assert (done.outcomes, done.all(Problem)) == ({"test_d.py": "error", "test_a.py::test": "passed"}, [])


def test_ids_that_vary_between_processes_are_not_taken_for_each_other(run):
    body = """
    def test_fault(): os._exit(0)
    @pytest.mark.parametrize("pid", [os.getpid()])
    def test_pid(pid): pass
    """
    assert sorted(run({FILE: between(body)}).outcomes.values()) == ["crashed", "not_run", "passed", "passed"]


def test_a_shuffled_suite_with_twins_runs_each_test_once(run):
    shuffle = hook("pytest_collection_modifyitems(items)", "__import__('random').shuffle(items)")
    files = {FILE: between("def test_fault(): first_time() and os._exit(0)"), **shuffle}
    done = run(files, pytest=("--keep-duplicates", FILE, FILE))
    assert len(done.tries) == 6 and f"{FAULT}#2" in done.tries
    assert sorted(done.tries.values()) == [["crashed"]] + [["passed"]] * 5


def test_retries_run_in_fresh_processes_and_keep_every_try(run):
    body = """
    def test_fault():
        assert not hasattr(sys, "spoiled") and not first_time()
    def test_always():
        sys.spoiled = True
        assert False
    """
    done = run({FILE: between(body)}, retries=2)
    assert (done.tries[FAULT], done.tries[f"{FILE}::test_always"]) == (["failed", "passed"], ["failed"] * 3)
    assert len(done.all(RunnerStarted)) == 3


def test_a_resumed_attempt_gives_the_retries_that_were_left(run):
    selection = Selection(done=("a", "b"), retries_left={"a": 1})
    fails = Command("echo " + "word " * 35 + "hunter2" * 9 + "; false")
    done = run({}, commands=dict.fromkeys("abc", fails), retries=2, selection=selection)
    assert done.tries == {"a": ["failed"], "c": ["failed"] * 3}
    assert "hunter" not in done.log.replace("hunter2" * 9, "")  # Half of a secret would not be masked.


def test_a_crash_before_the_first_test_never_loops(run):
    conftest = (
        "import os, pytest\n@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtestloop(): yield os._exit(0)"
    )
    done = run({FILE: between(""), "conftest.py": conftest})
    assert (len(done.all(RunnerStarted)), done.verdict) == (1, "fail")


@pytest.mark.parametrize("arguments", [("--no-such-option",), ("--version",), ("--collect-only",)])
def test_a_pytest_that_runs_nothing_is_a_fault(run, arguments):
    done = run({FILE: between("")}, pytest=arguments)
    assert done.all(Problem) or set(done.outcomes.values()) == {"not_run"}


def test_a_failing_status_with_no_failed_test_is_the_jobs(run):
    done = run({FILE: between(""), **hook("pytest_sessionfinish(session)", "session.exitstatus = 1")})
    assert "status 1" in done.one(Problem).message


def test_a_hang_on_import_costs_one_file(run):
    done = run({FILE: between(""), "test_z.py": "import time\ntime.sleep(90)"}, timeout=Timeouts(startup=6))
    assert list(done.outcomes.values()) == ["timeout", "passed", "passed"]


def test_the_jobs_limit_leaves_the_rest_not_run(run):
    done = run({}, commands={"slow": Command("sleep 60"), "late": Command("true")}, timeout=Timeouts(job=1))
    assert done.outcomes == {"slow": "timeout", "late": "not_run"}
    assert "timeout.job" in done.result("late").message


def test_resume_does_not_import_a_file_that_crashed(run):
    files = {FILE: between(""), "test_bad.py": "import os\nos._exit(0)"}
    done = run(files, selection=Selection(done=("test_bad.py", f"{FILE}::test_first")))
    assert (done.outcomes, len(done.all(RunnerStarted))) == ({f"{FILE}::test_last": "passed"}, 1)


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "lifeline"])
def test_cancelling_keeps_finished_results_and_leaves_no_process(attempt, how):
    body = """
    def test_fault():
        subprocess.run("cd; setsid sleep 90 & echo $! $PPID > new; mv new pids", shell=True)
        time.sleep(90)
    """
    reader, writer = os.pipe()
    job = attempt({FILE: between(body)}, inherited={"NIGHTRIG_LIFELINE": str(reader)})
    with job.start(pass_fds=[reader]) as agent, open(reader), open(writer, "w") as lifeline:
        wait_until((job.tmp / "pids").exists)
        with (job.out / "events.jsonl").open() as events, pytest.raises(BlockingIOError):
            fcntl.flock(events, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lifeline.close() if how == "lifeline" else agent.send_signal(getattr(signal, how))
        assert agent.wait(30) == 130
    assert [result.id for result in job.all(Result)] == [f"{FILE}::test_first"] and not job.all(End)
    assert not any(map(is_alive, (job.tmp / "pids").read_text().split()))


def test_a_full_disk_is_not_the_tests_fault(attempt):
    job = attempt({FILE: between("")})
    (job.out / "output.log").symlink_to("/dev/full")
    assert job.start().wait(60) == 3
    assert "No space left" in job.one(Infrastructure).message and not job.all((End, Result))
