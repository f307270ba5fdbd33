"""Sample suites that tests of several packages run."""

WAITS_FOR_GO = """
import os, subprocess, time

def note(name):
    with open(os.environ["NOTES"] + "/ran", "a") as file:
        print(name, file=file)

def test_first(): note("first")

def test_waits():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    go = os.path.exists(os.environ["NOTES"] + "/go")
    note("waits")
    while not go:
        time.sleep(float(os.environ.get("PAUSE", 0.05)))
        go = os.path.exists(os.environ["NOTES"] + "/go")
    child.kill()
    child.wait()

def test_last(): note("last")
"""
"""Three tests that write their names to $NOTES/ran.

The second starts a child process, and then looks for $NOTES/go every $PAUSE seconds.
"""
