"""Prepares a suite's text for an event, which needs valid Unicode and a limited length."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

MESSAGE_LIMIT = 4_000
DETAIL_LIMIT = 32_000


def valid(text: str) -> str:
    """Returns the text with lone surrogates replaced by visible escapes."""
    return text.encode("utf-8", "backslashreplace").decode()


def decoded(data: bytes | bytearray) -> str:
    return data.decode("utf-8", "backslashreplace")


def joined(head: str, omitted: str, tail: str) -> str:
    """Joins the two ends of a long text. It drops words that were cut, as they may be part of a secret."""
    end, start = re.search(r"\s\S*\Z", head[-256:]), re.search(r"\s", tail[:256])
    head = head[: len(head) - len(end[0])] if end else head
    return f"{head}\n[... {omitted} left out ...]\n{tail[start.end() if start else 0 :]}"


def clipped(text: str, limit: int) -> str:
    """Returns the text, without its middle if it is longer than `limit`."""
    if len(text) <= limit:
        return text
    return joined(text[: limit // 2], f"{len(text) - limit:,} characters", text[-limit // 2 :])


def last_line(text: str) -> str:
    return clipped(text.strip().rpartition("\n")[2], MESSAGE_LIMIT)


def named_ranks(numbers: Sequence[int]) -> str:
    """Names ranks that are in ascending order, as `rank 1` or `ranks 0, 2-7`."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {', '.join(names)}"
