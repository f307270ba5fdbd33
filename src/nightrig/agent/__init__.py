"""Runs a suite inside the job's own environment, and records what happens to each test.

It needs only the standard library of Python 3.9. `attempt` is the main path, `runners` are the processes that
it starts and restarts, and `startup` is loaded by every Python process of the suite.
"""
