"""`report.html`."""

import html
from collections.abc import Iterator

from nightrig.report import markdown
from nightrig.values.result import RunResult


def render(run: RunResult) -> Iterator[bytes]:
    yield f"<!doctype html><meta charset=utf-8><pre>{html.escape(markdown.summary(run))}</pre>".encode()
