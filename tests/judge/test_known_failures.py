"""A baseline excuses only the failure that it recorded."""

import pytest

from nightrig.judge.baselines.review import ReviewedJob
from nightrig.judge.baselines.rewrite import CommentedBaseline, write_commented
from nightrig.judge.baselines.update import update
from nightrig.values.baseline import Entry
from nightrig.values.events import Crash, Result
from support.judging import TODAY, attempt, judged, lock_of

CRASHES = (Crash("segv", "SIGSEGV", "a", "t"), Crash("abort", "SIGABRT", "b", "t"))
CLOSE = (
    "AssertionError: Tensor-likes are not close!\n\nMismatched elements: 3 / 8 (37.5%)\n"
    "Greatest absolute difference: {} at index (1,)\nGreatest relative difference: {} at index (2,)"
)
CHAINED = (
    "E   {}\n\nThe above exception was the direct cause of the following exception:\nE   RuntimeError: no"
)
WORKER = "ProcessRaisedException: \n\n-- Process {} terminated with this error:\nTraceback\n  {}"
GROUP = "  | ExceptionGroup: failed (2 sub-exceptions)\n    | KeyError: 'a'\n    | {}"
CHILD = "subprocess.CalledProcessError: Command 'x' returned non-zero exit status 1."
FILES = "exit 1, with failed cases in its {} JUnit file(s)"
MANY = "[1] KeyError: a\n[2] Key\n[... 9 characters left out ...]\na\n[{0}] KeyError: a\n{0} failures in all"


def not_close(*lines):
    return failed(CLOSE.format(1, 2), detail="\n".join(lines))


def failed(message, outcome="failed", **fields):
    return Result("t", outcome, message=message, **fields)


def night(result):
    return attempt({"t": failed(result) if isinstance(result, str) else result, "ok": "passed"}, *CRASHES)


def after_recording(before, now):
    """Records one failure as `baseline update` does, and returns the result of the test on the next night."""
    file = CommentedBaseline()
    update(file, [ReviewedJob(judged(night(before)), lock_of().settings)], TODAY)
    baseline = write_commented(file).decode()
    assert judged(night(before), baseline=baseline).verdict == "pass"
    return judged(night(now), baseline=baseline).tests[0]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (
            "TypeError: <Net object at 0x7f12ab34cd50> is bad",
            "TypeError: <Net object at 0x55aa00112233> is bad",
        ),
        ("OSError: /tmp/pytest-of-a/pytest-1/w.pt is cut", "OSError: /var/tmp/tmpab_c12de/w.pt is cut"),
        ("assert 0.002 < 0.001", "assert 3e-02 < 0.001"),
        ("assert tensor([0.1, 0.2e-0...5, 7.]) is None", "assert tensor([-1.5, 2., 3...ice='npu:0') is None"),
        (
            "assert [0.5] == approx([1.0 ± 1e-06])",
            "AssertionError: assert [7.5] == approx([-2....2 ± 3e-04])",
        ),
        (
            "AssertionError: [1.5, 4.1[932 chars]6449] != [2.5]",
            "AssertionError: [1e-05, -1.7[99 chars]e-06] != [1]",
        ),
        (
            "ValueError: tensor([77.8, 2.0,\n    142.7]) is wrong",
            "ValueError: tensor([0.1, 0.2, 0.3]) is wrong",
        ),
        ("assert [nan, 1.0] == [1.0, 1.0]", "assert [2.0, nan] == [1.0, 1.0]"),
        (CLOSE.format(0.01, 0.5), CLOSE.format(0.3, "inf")),
        (CLOSE.format("nan", "nan"), CLOSE.format("nan", 0.1)),
        ("ValueError: /a/b is" + " very" * 99 + " long", f"ValueError: /{'a' * 90}/b is" + " very" * 99),
        ("[i=1] assert 1 < 0\n[i=2] assert 2 < 0", "[i=2] assert 3 < 0"),
        ("\x1b[31mKeyError: 'a'\x1b[0m", "KeyError: 'a'"),
        ("", ""),
        (WORKER.format(0, "KeyError: 1"), WORKER.format(1, "KeyError: 2")),
        ("exit 1: == 2 failed, 3 passed in 0.1s ==", "exit 1: == 1 failed, 9 passed in 2s =="),
        ("exit 1: rank 0 failed", "exit 1: rank 1 failed"),
        ("exit 1: FAILED (errors=1, expected failures=1)", "exit 1: FAILED (errors=1, expected failures=2)"),
        (FILES.format(2), FILES.format(3)),
        (MANY.format(90), MANY.format(80)),
        (
            not_close("    assert_allclose(a, b)", "    assert_array_compare(x, y)"),
            not_close("    assert_allclose(a, b)", "    assert_array_compare(actual, desired)"),
        ),
        (failed("after 5s", "timeout"), failed("after 2 minutes", "timeout")),
        (failed("it died", "crashed", crash="segv"), failed("other words", "crashed", crash="segv")),
        (
            failed("exit 1, with failed cases in its JUnit file", output="E   KeyError: 'a'"),
            failed("exit 1, with failed cases in its JUnit file", output="E   OSError: b"),
        ),
    ],
    ids=lambda _: "",
)
def test_harmless_variation_stays_known(before, now):
    test = after_recording(before, now)
    assert (test.status, test.was) == ("known", "")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("NotImplementedError: Could not run 'aten::fft'", "NotImplementedError: Could not run 'aten::mm'"),
        ("RuntimeError: no float16", "RuntimeError: no float32"),
        ("RuntimeError: failed, error code is 507015", "RuntimeError: failed, error code is 507011"),
        ("assert 0.002 < 0.001", "assert nan < 0.001"),
        ("assert 0.002 < 0.001", "assert inf < 0.001"),
        ("assert [1.0, 2.0] == [1.0, 1.0]", "assert [nan, 2.0] == [1.0, 1.0]"),
        ("AssertionError: want no NaN, error 0.1", "AssertionError: want no NaN, error NaN"),
        (CLOSE.format(0.01, 0.5), CLOSE.format("nan", "nan")),
        (CLOSE.format(0.01, "inf"), CLOSE.format("inf", "inf")),
        ("ValueError:" + " x" * 400 + " 0.1", "ValueError:" + " x" * 400 + " nan"),
        ("AssertionError: \nNot equal to tolerance", "AssertionError: \nArrays are not less-ordered"),
        ("[i=1] assert 1 < 0", "[i=1] assert 1 < 0\n[i=2] assert 2 < 0"),
        ("[a] (i=1) KeyError: 'a'", "[a] (i=1) KeyError: 'a'\nOSError: after the subtests"),
        ("exit 1: it failed", "exit 2: it failed"),
        ("any", "KeyError: 'a'"),
        (WORKER.format(0, "NotImplementedError: fft"), WORKER.format(0, "AssertionError: wrong sum")),
        tuple(failed("ExceptionGroup: failed", detail=GROUP.format(x)) for x in ("OSError", "TypeError")),
        (failed(CHILD, output="KeyError: 'a'"), failed(CHILD, output="OSError: b")),
        ("exit 1: 1 failed, 3 passed in 0.1s", "exit 1: 2 failed, 2 passed in 0.1s"),
        ("exit 1: FAILED (failures=1, errors=1)", "exit 1: FAILED (failures=1, errors=2)"),
        ("Expected equality (and 1 more)", "Expected equality (and 2 more)"),
        (FILES.format(3), FILES.format(2)),
        tuple(failed("check 1 == 2", detail=f"FAILURE: check\nFailed Checks: {n}") for n in (1, 2)),
        tuple("AssertionError: Failed doctest test for f" + "\nFailed example:\n    f()" * n for n in (1, 2)),
        (MANY.format(80), MANY.format(81)),
        (
            not_close("    torch.testing.assert_close(grad, b)"),
            not_close("    torch.testing.assert_close(out, a)"),
        ),
        (
            not_close("    self.assertEqual(out, a)", ">   self.assertEqual(grad, b)"),
            not_close(">   self.assertEqual(out, a)"),
        ),
        (failed("exit 1", output="KeyError: 'a'\nbye"), failed("exit 1", output="OSError: b\nbye")),
        (
            failed("assert False", detail=">   if a: assert allclose(a, b)\nE   assert False"),
            failed("assert False", detail=">   if a: assert a.is_contiguous()\nE   assert False"),
        ),
        (
            failed("RuntimeError: no", detail=CHAINED.format("KeyError: 'a'")),
            failed("RuntimeError: no", detail=CHAINED.format("OSError: b")),
        ),
        ("KeyError: 'a'", failed("KeyError: 'a'", "crashed")),
        ("KeyError: 'a'", failed("KeyError: 'a'", crash="segv")),
        ("KeyError: 'a'", [failed("OSError: b"), failed("KeyError: 'a'")]),
        (failed("it died", "crashed", crash="segv"), failed("it died", "crashed", crash="abort")),
        (failed("it died", "crashed", crash="segv"), "KeyError: 'a'"),
        (failed("after 5s", "timeout"), "KeyError: 'a'"),
    ],
    ids=lambda _: "",
)
def test_another_failure_is_new_and_says_what_it_was(before, now):
    test = after_recording(before, now)
    assert (test.status, bool(test.was), "\n" in test.was) == ("new", True, False)


def test_was_shows_the_difference_that_the_first_line_hides():
    test = after_recording(CLOSE.format(0.01, 0.5), CLOSE.format("nan", "nan"))
    assert test.was == "failed: AssertionError: Tensor-likes are not close! (without nan)"


@pytest.mark.parametrize(
    ("entry", "status"),
    [
        ("fails_with: any", "known"),
        ("reason: as the first release wrote it", "known"),
        ("fails_with: 'NotImplementedError [...]'", "known"),
        ("fails_with: [KeyError, 'NotImplementedError: no kernel for size 7']", "known"),
        ("fails_with: NotImplementedError", "new"),
        ("fails_with: 'KeyError [...]'", "new"),
    ],
)
def test_entries_written_by_hand(entry, status):
    job = judged(
        night("NotImplementedError: no kernel for size 3"), baseline=f"known: {{tests: '*', {entry}}}"
    )
    assert job.tests[0].status == status


@pytest.mark.parametrize("entry", ["fails_with: any", "fails_with: 'KeyError: 1'", "reason: old"])
def test_no_entry_excuses_a_teardown(entry):
    broken = failed("KeyError: 1", teardown="OSError: leak")
    for tries in ([broken], [broken, failed("KeyError: 1")]):
        job = judged(night(tries), baseline=f"known: {{tests: t, {entry}}}")
        assert (job.verdict, "teardown" in job.notes[0]) == ("fail", True)


def test_an_id_with_a_secret_stays_listed_as_the_first_release_wrote_it():
    baseline = "known: [{exact: true, tests: ['t[***]']}]"
    job = judged(attempt({"t[***HF_TOKEN***]": "failed", "t[other]": "failed"}), baseline=baseline)
    assert [test.status for test in job.tests] == ["known", "new"]
    entry = Entry(exact=True, tests=("t[***]",))
    assert ReviewedJob(job, {}).hits([entry]) == {("t[***]", True): [job.tests[0]]}
