"""Sends one message for a night on which something changed, and no message twice.

For each address, the store keeps what it was told: `notified/<run id>.<address>.<number>.json`. This file is
created before the message is sent, so that only one of two commands sends it. If the delivery fails, the file
says so, and the next message includes that night's changes. This needs no right to delete from the store.
"""

import secrets
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from nightrig.errors import InfrastructureError, NightrigError
from nightrig.flow.channels import MessageChannel, open_channels
from nightrig.flow.site import earlier_nights
from nightrig.judge.causes import changes_between, summary_of, with_proved_fixes
from nightrig.report.message import message_of
from nightrig.store import Store
from nightrig.values.base import FORMAT, Value, decode, encode
from nightrig.values.causes import NightSummary
from nightrig.values.host import Host
from nightrig.values.result import RunResult


class _Told(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    writer: str
    """A random text, so that two commands never write the same file."""
    night: NightSummary
    failed: bool = False


def notify(host: Host, store: Store, run: RunResult, folder: str, again: str) -> Iterator[str]:
    """Sends the night's changes to each address. Yields a note on each message, and on each failure.

    `folder` is the run's folder in the store, if it was uploaded. `again` is the command that tries again.
    """
    channels, errors = open_channels(host)
    yield from (f"no message was sent: {error}" for error in errors)
    if not channels:
        return
    nights, jobs = earlier_nights(store, before="~"), {job.id for job in run.jobs}
    if any(job.id in jobs for night in nights if night.id > run.id for job in night.jobs):
        return  # A later night has been compared already, so this one's changes are no news.
    earlier = [night for night in nights if night.id < run.id]
    for channel in channels:
        try:
            if _tell(channel, store, run, earlier, folder, host.site_url):
                yield f"the night's changes were sent to {channel}"
        except NightrigError as error:
            yield f"the message to {channel} was not delivered: {error}. Try again with: {again}"


def _tell(
    channel: MessageChannel,
    store: Store,
    run: RunResult,
    earlier: Sequence[NightSummary],
    folder: str,
    site: str,
) -> bool:
    """Sends what this address has not been told yet. Returns False if there is no such change."""
    known, night = list(earlier), summary_of(run)
    while known and any(last.failed for last in _read_told(store, channel, known[-1].id)[-1:]):
        known.pop()
    # A further try of the run is compared with what has been told of the earlier ones.
    before = _read_told(store, channel, run.id)
    known += (each.night for each in before if not each.failed)
    changes = with_proved_fixes(changes_between(known, night), run)
    key, told = _key(channel, run.id, len(before) + 1), _Told(writer=secrets.token_hex(8), night=night)
    if not changes or not store.create(key, encode(told)):
        return False
    try:
        channel.send(*message_of(run, night, changes, folder, site), is_bad=run.verdict != "pass")
    except InfrastructureError:
        store.put(key, encode(replace(told, failed=True)))
        raise
    return True


def _read_told(store: Store, channel: MessageChannel, run: str) -> list[_Told]:
    """Returns each message about this run to this address, in order."""
    found: list[_Told] = []
    while data := store.get(key := _key(channel, run, len(found) + 1)):
        found.append(decode(data, _Told, key))
    return found


def _key(channel: MessageChannel, run: str, number: int) -> str:
    return f"notified/{run}.{channel.key}.{number}.json"
