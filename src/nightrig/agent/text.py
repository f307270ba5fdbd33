"""Makes a suite's text fit for an event: valid Unicode, and of bounded length."""

from __future__ import annotations

import re

MESSAGE_LIMIT = 4_000
DETAIL_LIMIT = 32_000


def valid(text: str) -> str:
    """Lone surrogates become visible escapes."""
    return text.encode("utf-8", "backslashreplace").decode()


def decoded(data: bytes | bytearray) -> str:
    return data.decode("utf-8", "backslashreplace")


def joined(head: str, omitted: str, tail: str) -> str:
    """Words that the cut split are dropped, since half of a secret would not be masked."""
    end, start = re.search(r"\s\S*\Z", head[-256:]), re.search(r"\s", tail[:256])
    head = head[: len(head) - len(end[0])] if end else head
    return f"{head}\n[... {omitted} left out ...]\n{tail[start.end() if start else 0 :]}"


def clipped(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return joined(text[: limit // 2], f"{len(text) - limit:,} characters", text[-limit // 2 :])


def last_line(text: str) -> str:
    return clipped(text.strip().rpartition("\n")[2], MESSAGE_LIMIT)
