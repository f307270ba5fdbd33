"""Runs a suite inside the job's own environment, and writes down what happens to each test.

Standard library only, Python 3.9 and later. `__main__` is the supervisor; `runners` are the processes that
it starts and restarts; `startup` is loaded by every Python process of the suite. See docs/crashes.md.
"""
