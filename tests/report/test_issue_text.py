import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from nightrig.judge import judge_run
from nightrig.report import findings, issue_text
from nightrig.values.events import Crash, Facts, Result
from nightrig.values.explanation import Explanation, OperatorEvidence
from nightrig.values.result import Change, FirstBad
from support.judging import attempt, judged, lock_of

MARKDOWN = MarkdownIt().enable("table")


def run_with(text, jobs=1, tests=1):
    """`text` stands wherever a job's or a user's text can."""
    ids = [f"t.py::t[{number}{text}]" for number in range(tests)]
    results = {id: Result(id, "crashed", message=text, detail=text, crash="c") for id in ids}
    crash = Crash("c", "SIGSEGV", f"SIGSEGV in {text}", python_stack=text, native_stack=text)
    facts = Facts({"driver": text, "node": "private-node"})
    evidence = OperatorEvidence("add", "wrong", call=text, script=f"import torch  # {text}")
    explained = Explanation(
        test=ids[0], kind="operator", operators=("add",), evidence=(evidence,), summary=text
    )
    night = FirstBad("n2", "2026-03-02", "2.14.0.dev2", (Change("numpy", "2.3", text),) * tests, "n1")
    found = (judged(attempt(results, crash, facts), lock_of(f"npu{number}")) for number in range(jobs))
    return judge_run(
        "n9",
        [
            replace(
                job,
                groups=(replace(job.groups[0], first_bad=night, culprit=text),),
                explanations=(explained,),
            )
            for job in found
        ],
        location="s3://ci/n9",
    )


def body_of(run):
    return issue_text.issue_text(run, run.causes[0], findings.views(run))


def test_the_text_has_the_environment_a_reproducer_and_evidence(tmp_path):
    run = run_with("kernel", jobs=2)
    body, (cause,) = body_of(run), run.causes
    assert issue_text.issue_title(cause) == f"add: SIGSEGV in kernel [{cause.id}]"
    for expected in (
        "2026-03-02, torch 2.14.0.dev2",
        "numpy 2.3 -> kernel",
        "| `npu1-nightly-smoke` | `npu1` | `2.13.0` | `smoke` | `kernel` |",
        "```python\nimport torch",
        "nightrig repro s3://ci/n9 npu0-nightly-smoke --test 't.py::t[0kernel]'",
        "Native stack:",
    ):
        assert expected in body
    assert "private-node" not in body
    blocks = MARKDOWN.parse(b"".join(issue_text.render(run, tmp_path)).decode())
    assert [each.content for each in blocks if each.info == "markdown"] == [f"{body}\n"]


@pytest.mark.parametrize(
    "text", ["@team", "` @team `", "\n```\n@team <img>\n", "| @team \\| `", "\r````\r@team"]
)
def test_a_job_s_text_is_only_ever_code(text):
    tokens = MARKDOWN.parse(body_of(run_with(text, tests=2)))
    parts = [part for token in tokens for part in token.children or [token]]
    assert {part.type for part in parts if "@team" in part.content} == {"code_inline", "fence"}


def test_the_text_fits_on_github_and_leaves_no_block_open():
    run = run_with("模型" * 20_000, jobs=12, tests=20)
    body = body_of(run)
    assert len(body) < 65_536 and len(issue_text.issue_title(run.causes[0])) <= 256
    assert "nightrig repro" in body and "Cut short" in body
    assert MARKDOWN.parse(body)[-1].type == "paragraph_close"
