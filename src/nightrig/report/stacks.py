"""Shortens stacks and tracebacks for a reader. The crash's folder and `run.json` keep them whole."""

import re

from nightrig.report.text import counted

_LIBRARY = r"/lib(?:64)?/python[\d.]+/(?:(?:site|dist)-packages/)?"
_FOLDER = re.compile(
    rf'(?<=File ")(?:[^"\n]*{_LIBRARY}|[^"\n]*/lib/(?=nightrig/)|(?=/)[^"\n]*?/source/)'
    rf"|^[./]\S*{_LIBRARY}(?=\S+:\d+)",
    re.MULTILINE,
)
_FRAMES = re.compile(r"(?:^ +\S.*\n?)+", re.MULTILINE)
_PROCESS = re.compile(r"^(Ranks? \d.*|The test's own process)$", re.MULTILINE)
_CUT = re.compile(r" +\.\.\. and (\d{1,9}) more\n?")
_RUNNER = re.compile(r'File "(?:[^"]*/)?(?:_pytest|pluggy|unittest|nightrig/agent)/')


def short_paths(text: str) -> str:
    """Removes the folders of Python, of installed packages and of the suite from the paths of frames."""
    return _FOLDER.sub("", text)


def short_stack(stack: str) -> str:
    """Shortens the paths, and replaces each thread's outer frames, which only start the test, by a count."""
    return short_paths(_FRAMES.sub(_own_frames, stack))


def by_process(stack: str) -> list[tuple[str, str]]:
    """Splits the Python stack of a test with ranks at its headings. Any other stack has an empty heading."""
    parts = ["", *_PROCESS.split(stack)]
    return [(heading, text) for heading, text in zip(parts[::2], parts[1::2], strict=True) if text.strip()]


def without(text: str, shown: str) -> str:
    """Returns the text without a traceback or stack that is shown elsewhere."""
    shown = shown.strip()
    return text.replace(shown, "") if "\n" in shown or shown == text.strip() else text


def _own_frames(thread: re.Match[str]) -> str:
    frames = thread[0].splitlines(keepends=True)
    python = [index for index, frame in enumerate(frames) if 'File "' in frame]
    own = [index for index in python if not _RUNNER.search(frames[index])]
    if not own or own[-1] == python[-1]:
        return thread[0]
    kept = frames[: own[-1] + 1]
    cut = _CUT.fullmatch(frames[-1])
    count = len(frames) - len(kept) + (int(cut[1]) - 1 if cut else 0)
    indent = kept[-1].partition("File")[0]
    return "".join([*kept, f"{indent}... and {counted(count, 'frame')} of the test runner\n"])
