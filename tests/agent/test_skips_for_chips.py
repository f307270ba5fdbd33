"""A whole file that skips itself for too few chips is no greener than one test that does."""

import pytest

SKIPS = "import unittest\nraise unittest.SkipTest({!r})"


@pytest.mark.parametrize("runner", ["pytest", "unittest"])
def test_a_file_that_skips_for_too_few_chips_fails(run, runner):
    files = {"test_a.py": SKIPS.format("needs at least 4 NPUs"), "test_b.py": SKIPS.format("needs triton")}
    done = run(files, uses_collectives=True, **{runner: ()})
    assert done.outcomes == {"test_a.py": "failed", "test_b.py": "skipped"}
    message = done.result("test_a.py").message
    assert message.startswith("skipped for too few chips: ") and message.endswith("needs at least 4 NPUs")
