"""Sends a text to the addresses of `notify`, with Apprise.

An address is a secret. So nothing here repeats an address, Apprise's log, or the text of a service's answer.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.host import NOTIFY_VARIABLE, Host

if TYPE_CHECKING:
    import apprise
    import requests


@dataclass(frozen=True)
class MessageChannel:
    """Holds one address of `notify`."""

    key: str
    """Its position in the list, such as `2`, or `2-3` for the third address of one variable."""
    service: "apprise.NotifyBase" = field(repr=False)
    ca_bundle: str = ""

    def __str__(self) -> str:
        return f"address {self.key} of `notify` ({self.service.service_name})"

    def send(self, title: str, body: str, is_bad: bool) -> None:
        """Sends plain text. Raises InfrastructureError if the service does not take it."""
        import apprise

        kind = apprise.NotifyType.FAILURE if is_bad else apprise.NotifyType.SUCCESS
        with _http_answers(self.ca_bundle) as answers:
            is_sent = apprise.Apprise(self.service).notify(body, title, kind, apprise.NotifyFormat.TEXT)
        # DingTalk and WeCom refuse with HTTP 200 and an `errcode`, which Apprise does not read.
        if answers and (code := _number(answers[-1], "errcode" if is_sent else "code")):
            raise InfrastructureError(f"the service refused it with the code {code}")
        if not is_sent and answers:
            raise InfrastructureError(f"the service did not take it (HTTP {answers[-1].status_code})")
        if not is_sent:
            raise InfrastructureError("the service could not be reached, or did not take it")


def open_channels(host: Host) -> tuple[list[MessageChannel], list[ConfigError]]:
    """Returns the addresses that can be used, and an error for each of the others. It sends nothing."""
    channels: list[MessageChannel] = []
    errors: list[ConfigError] = []
    for place, entry in enumerate(host.notify, 1):
        try:
            addresses = _addresses(entry, place)
        except ConfigError as error:
            errors.append(error)
            continue
        for number, address in enumerate(addresses, 1):
            import apprise  # This takes a second, so a host with no address does not pay for it.

            key = f"{place}-{number}" if number > 1 else str(place)
            if (service := apprise.Apprise.instantiate(address)) is not None:
                channels.append(MessageChannel(key, service, host.ca_bundle))
            else:
                fix = "see https://appriseit.com/services/ for the form of each service"
                errors.append(ConfigError(f"address {key} of `notify` is not a valid Apprise URL: {fix}"))
    return channels, errors


def _addresses(entry: str, place: int) -> list[str]:
    """Fills in the variables of an entry. An entry that is only a variable holds any number of addresses."""
    entry = entry.strip()
    for found in NOTIFY_VARIABLE.finditer(entry):
        if (name := found["whole"] or found["part"]) not in os.environ:
            fix = "set it, or make it empty to send nothing there"
            raise ConfigError(f"address {place} of `notify` needs the variable {name}: {fix}")
        if not os.environ[name].strip():
            return []
    text = NOTIFY_VARIABLE.sub(lambda found: os.environ[found["whole"] or found["part"]].strip(), entry)
    return text.split() if not entry or NOTIFY_VARIABLE.fullmatch(entry) else [text]


@contextlib.contextmanager
def _http_answers(ca_bundle: str) -> Iterator[list["requests.Response"]]:
    """Collects the answers to all HTTP requests of this process, because Apprise does not return them."""
    from unittest.mock import patch

    import requests

    answers: list[requests.Response] = []
    send = requests.Session.send

    def sending(session: requests.Session, request: requests.PreparedRequest, **options: Any) -> object:
        if ca_bundle and options.get("verify"):
            options["verify"] = ca_bundle
        answers.append(send(session, request, **options))
        return answers[-1]

    with patch.object(requests.Session, "send", sending):
        yield answers


def _number(answer: "requests.Response", key: str) -> int:
    """Returns a whole number from an answer in JSON, or 0 if it has none under this key."""
    try:
        return int(answer.json()[key])
    except (ValueError, TypeError, LookupError, OverflowError):
        return 0
