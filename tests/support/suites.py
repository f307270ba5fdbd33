"""Sample suites that tests of several packages run."""

WAITS_FOR_GO = """
import os, subprocess, time

def note(name):
    with open(os.environ["NOTES"] + "/ran", "a") as file:
        print(name, file=file)

def test_first(): note("first")

def test_waits():
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    note("waits")
    while not os.path.exists(os.environ["NOTES"] + "/go"):
        time.sleep(0.05)
    child.kill()
    child.wait()

def test_last(): note("last")
"""
"""Three tests that write their names to $NOTES/ran. The second has a child, and waits for $NOTES/go."""
