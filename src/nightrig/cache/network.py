"""Makes HTTP requests with this host's mirrors, proxy, certificates and credentials."""

import functools
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import urlsplit

from nightrig.cache import pipsettings, urls
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.retry import with_backoff
from nightrig.values.host import Host

if TYPE_CHECKING:
    import requests

T = TypeVar("T")

CONNECT_SECONDS = 10
MAX_PAGE_BYTES = 64 << 20


class OutOfReach(InfrastructureError):
    """A server gave no usable answer, which says nothing about what it holds."""

    def __init__(self, message: str, *, transient: bool = True, answered: bool = False) -> None:
        super().__init__(urls.scrub(message))
        self.transient = transient
        self.answered = answered


def with_retries(action: Callable[[], T], *, fail_fast: bool = False) -> T:
    """Retries transient failures. With `fail_fast`, a server that did not answer at all is not retried."""

    def transient(error: BaseException) -> bool:
        return isinstance(error, OutOfReach) and error.transient and (error.answered or not fail_fast)

    return with_backoff(action, transient)


class Network:
    """Fetches http, https and file URLs. It keeps credentials apart, so that they never enter a lock."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.pip = pipsettings.read()
        self._logins: dict[str, str] = {}
        for url in (self.pip.index_url, *self.pip.extra_index_urls, *self.pip.find_links):
            self.remember(url)

    @functools.cached_property
    def ca_bundle(self) -> str:
        return pipsettings.ca_bundle(self.host)

    def remember(self, url: str) -> str:
        """Returns `url` without its credentials, which later requests to that server will carry."""
        public = urls.scrub(url)
        if public != url:
            self._logins[_origin(public)] = _origin(url)
        return public

    def address(self, url: str) -> str:
        """Returns the address from which this host fetches `url`: its mirror, with credentials."""
        url = urls.mirrored(url, self.host.mirrors)
        origin = _origin(url)
        return self._logins.get(origin, origin) + url.removeprefix(origin)

    def proxy_variables(self) -> dict[str, str]:
        names = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
        return dict.fromkeys(names, self.pip.proxy) if self.pip.proxy else {}

    def page(self, url: str, *, fail_fast: bool = False) -> tuple[str, bytes] | None:
        """Returns the base address for a document's links and its bytes, or None if it does not exist."""
        address = self.address(url)
        if not urls.is_web(address):
            path = urls.local_path(address)
            path = path / "index.html" if path.is_dir() else path
            return (url, path.read_bytes()) if path.is_file() else None

        def read(response: "requests.Response") -> tuple[str, bytes]:
            data = bytearray()
            for chunk in response.iter_content(1 << 20):
                data += chunk
                if len(data) > MAX_PAGE_BYTES:
                    raise OutOfReach(f"{url} is larger than {MAX_PAGE_BYTES >> 20} MiB", transient=False)
            return urls.unmirrored(response.url, self.host.mirrors), bytes(data)

        return with_retries(lambda: self._get(address, read), fail_fast=fail_fast)

    def download(self, url: str, destination: Path) -> bool:
        """Downloads a file. Returns False if the server does not have it."""
        address = self.address(url)
        if not urls.is_web(address):
            path = urls.local_path(address)
            return path.is_file() and bool(shutil.copyfile(path, destination))

        def save(response: "requests.Response") -> bool:
            with destination.open("wb") as file:
                shutil.copyfileobj(response.raw, file, 1 << 20)
            return True

        return bool(with_retries(lambda: self._get(address, save, {"Accept-Encoding": "identity"})))

    @functools.cached_property
    def _session(self) -> "requests.Session":
        import requests

        return requests.Session()

    def _get(
        self, address: str, read: Callable[["requests.Response"], T], headers: dict[str, str] | None = None
    ) -> T | None:
        """Makes one request, and returns what `read` makes of the response, or None for "not found"."""
        import requests
        import urllib3

        proxied = self.pip.proxy and not requests.utils.should_bypass_proxies(address, None)
        try:
            parts = urlsplit(urls.scrub(address))
            trusted = {parts.hostname, parts.netloc} & set(self.pip.trusted_hosts)
            with self._session.get(
                address,
                stream=True,
                headers={"Accept": "text/html, */*", "Cache-Control": "max-age=0", **(headers or {})},
                timeout=(min(CONNECT_SECONDS, self.pip.timeout), self.pip.timeout),
                verify=False if trusted else self.ca_bundle or True,
                proxies=dict.fromkeys(("http", "https"), self.pip.proxy) if proxied else None,
            ) as response:
                status = response.status_code
                if status in (404, 410):
                    return None
                if status != 200:
                    transient = status >= 500 or status in (408, 429)
                    raise OutOfReach(f"{address} answered {status}", transient=transient, answered=True)
                return read(response)
        except requests.exceptions.SSLError as error:
            hint = "set `ca_bundle` in nightrig.yaml if a proxy signs it"
            raise OutOfReach(f"{address} is not trusted ({_cause(error)}): {hint}", transient=False) from None
        except ValueError:
            raise ConfigError(f"{urls.scrub(address)!r} is not a valid URL") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise OutOfReach(f"{address} is out of reach ({_cause(error)})") from None


def _origin(url: str) -> str:
    return "/".join(url.split("/", 3)[:3])


def _cause(error: BaseException) -> str:
    while error.__context__:
        error = error.__context__
    return str(error)
