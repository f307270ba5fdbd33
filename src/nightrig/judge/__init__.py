"""Turns events into verdicts. Nothing in this package runs a test or reaches a store."""

from nightrig.judge.verdict import exit_code, judge_job, judge_run

__all__ = ["exit_code", "judge_job", "judge_run"]
