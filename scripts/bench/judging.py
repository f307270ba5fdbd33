"""Judges and reports 1,000,000 results beside junitparser's fastest merge of them, and loads big baselines.

2% of the results are failures with 1 kB of text. Each side runs in its own process, for its peak memory.
"""

import datetime
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import Seconds, medians, row

RESULTS = 1_000_000
SHARDS = 100
DISABLED = 32_070
TRACEBACK = "    result = op(sample.input, *sample.args, **sample.kwargs)\n" * 17


def write_inputs(folder: Path, count: int) -> None:
    """The same results as one job's events and as one JUnit file for each shard."""
    from nightrig.values.attempt import Shard
    from nightrig.values.events import Begin, Collected, End, Exit, Result, Start, event_line

    folder.mkdir()
    with (folder / "events.jsonl").open("wb") as lines:
        for shard in range(SHARDS):
            ids, events, cases = [], [], []
            for number in range(shard, count, SHARDS):
                name = f"test_reference_op{number}_npu_float32"
                ids.append(test := f"test/test_ops{shard}.py::TestCommonNPU::{name}")
                case = f'<testcase classname="test.test_ops{shard}.TestCommonNPU" name="{name}" time="0.012"'
                if number // SHARDS % 50:
                    result = Result(test, "passed", 0.012)
                    cases.append(f"{case}/>")
                else:
                    message = f"RuntimeError: call aclnnOp{number % 499} failed for shape [{number}, 3]"
                    result = Result(test, "failed", 0.012, message, TRACEBACK)
                    cases.append(f'{case}><failure message="{message}">{TRACEBACK}</failure></testcase>')
                events += [Start(test), result]
            begin = Begin(attempt=str(shard), shards=(Shard(shard + 1, SHARDS),))
            lines.writelines(
                map(event_line, [begin, Collected(tuple(ids), count, ""), *events, End(), Exit()])
            )
            text = f'<testsuites><testsuite name="{shard}">{"".join(cases)}</testsuite></testsuites>'
            (folder / f"{shard}.xml").write_text(text)


def with_nightrig(folder: Path) -> None:
    from nightrig.judge import judge_job, judge_run
    from nightrig.judge.triage import load_rules
    from nightrig.report import write_reports
    from nightrig.values.events import parse_events

    with (folder / "events.jsonl").open("rb") as lines:
        job = judge_job("job", {}, None, parse_events(lines), rules=load_rules(None), today=datetime.date.min)
    assert not job.reasons and job.counts["passed"] == 49 * job.counts["failed"]
    write_reports(judge_run("run", [job]), folder / "ours")


def with_junitparser(folder: Path) -> None:
    from junitparser import JUnitXml

    merged = JUnitXml()
    for path in folder.glob("*.xml"):
        for suite in JUnitXml.fromfile(str(path)):
            merged.append(suite)
    merged.update_statistics()
    merged.write(str(folder / "merged"))


def measured(side: str, folder: Path) -> tuple[Seconds, float]:
    """Returns the time and the peak memory in MiB."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, __file__, side, folder])
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    return Seconds(time.perf_counter() - start, usage.ru_utime + usage.ru_stime), usage.ru_maxrss / 1024


def baselines() -> None:
    from nightrig.judge.baselines.reading import KnownFailures, parse_baseline
    from nightrig.judge.baselines.rewrite import CommentedBaseline, CommentedEntry, write_commented

    def loader(data: bytes):
        return lambda: KnownFailures(parse_baseline(data, ""), {}, datetime.date.min, rerun_disabled=True)

    keys = (f"test_reference_op{n}_npu_float32 (__main__.TestCommonPRIVATEUSE1)" for n in range(DISABLED))
    listed = json.dumps({key: ["", [""]] for key in keys}, indent=2).encode()
    imported = write_commented(
        CommentedBaseline([CommentedEntry(entry) for entry in parse_baseline(listed, "").known])
    )
    for name, seconds in zip(
        ("JSON", "YAML"), medians(loader(listed), loader(imported), rounds=3), strict=True
    ):
        row(f"load and index {DISABLED:,} disabled tests from {name}, against one second", seconds, 1, 1)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "results")
        write_inputs(folder, RESULTS)
        ours, peer = measured("ours", folder), measured("peer", folder)
    row(f"judge and report {RESULTS:,} results, against junitparser's merge", ours[0], peer[0], 2)
    row("the same, peak memory", ours[1], peer[1], 1, "MiB")
    baselines()


if __name__ == "__main__":
    if len(sys.argv) == 3:
        {"ours": with_nightrig, "peer": with_junitparser}[sys.argv[1]](Path(sys.argv[2]))
    else:
        main()
