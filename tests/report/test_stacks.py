import pytest

from nightrig.report.stacks import by_process, short_paths, short_stack, without


@pytest.mark.parametrize(
    ("line", "short"),
    [
        ('File "/a b/lib/python3.11/site-packages/torch/_ops.py", line 3', 'File "torch/_ops.py", line 3'),
        ('File "/usr/lib64/python3.9/ctypes/__init__.py", line 3', 'File "ctypes/__init__.py", line 3'),
        ('File "/work/source/docs/source/conf.py", line 3', 'File "docs/source/conf.py", line 3'),
        ('File "/in/lib/nightrig/parity/rule.py", line 3', 'File "nightrig/parity/rule.py", line 3'),
        ("../venv/lib/python3.11/site-packages/torch/nn.py:12: in forward", "torch/nn.py:12: in forward"),
        ('File "docs/source/conf.py", line 3', None),
        ("/usr/lib/python3.11/site-packages/torch/libtorch.so: undefined symbol", None),
    ],
)
def test_only_the_paths_of_frames_are_shortened(line, short):
    assert short_paths(f"first\n{line}") == f"first\n{short or line}"


def test_each_thread_loses_only_the_runner_s_outer_frames():
    def frames(*files):
        return "".join(f'  File "/lib/{file}", line 1 in f\n' for file in files)

    own = "Most recent call first:\n  memcpy (libc.so.6)\n" + frames("a.py", "unittest/mock.py", "test_a.py")
    other = "\n1 other thread:\n" + frames("_pytest/main.py", "pluggy/_hooks.py")
    stack = (
        own + frames("_pytest/python.py", "nightrig/agent/runners/__main__.py") + "  main (python3)\n" + other
    )
    assert short_stack(stack) == own + "  ... and 3 frames of the test runner\n" + other
    cut = own + frames("_pytest/python.py") + "  ... and 20 more\n"
    assert short_stack(cut) == own + "  ... and 21 frames of the test runner\n"


def test_the_stacks_of_ranks_are_split_at_their_headings():
    stack = "Rank 1 (odd), in f (a.py)\n  f\n\nRanks 0, 2, in g (b.py)\n  g\n\nThe test's own process\n  t\n"
    assert [(heading, text.strip()) for heading, text in by_process(stack)] == [
        ("Rank 1 (odd), in f (a.py)", "f"),
        ("Ranks 0, 2, in g (b.py)", "g"),
        ("The test's own process", "t"),
    ]
    assert by_process("Most recent call first:\n  f") == [("", "Most recent call first:\n  f")]


def test_one_line_is_removed_only_if_it_is_the_whole_text():
    assert (without("killed\n", "killed"), without("it was killed", "killed")) == ("\n", "it was killed")
