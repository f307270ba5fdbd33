"""Retries the transient failures of an index, a registry, a cluster or the store."""

import os
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def with_backoff(action: Callable[[], T], transient: Callable[[BaseException], bool]) -> T:
    """Calls `action` until it works, for up to NIGHTRIG_RETRY_SECONDS, and then raises its last error.

    There is always a second try, since one large transfer can use up that time by itself.
    """
    import tenacity

    seconds = float(os.environ.get("NIGHTRIG_RETRY_SECONDS") or 20)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(transient),
        wait=tenacity.wait_exponential(multiplier=0.25, max=8) + tenacity.wait_random(0, 0.25),
        stop=tenacity.stop_before_delay(seconds) & tenacity.stop_after_attempt(2),
        reraise=True,
    )(action)
