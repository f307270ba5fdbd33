"""Turns events into verdicts. Nothing here runs a test or reaches a store."""

from nightrig.judge.job import judge_job
from nightrig.judge.run import exit_code, judge_run

__all__ = ["exit_code", "judge_job", "judge_run"]
