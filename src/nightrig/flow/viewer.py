"""Shows a store's site and reports in a browser, through a read-only server on loopback.

Other users of this host, and other sites in the browser, must not read the store. So every address starts
with a random token. Stored files are other people's data, so the browser is told to isolate each of them.
"""

import contextlib
import secrets
import socketserver
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import NamedTuple
from urllib.parse import quote, unquote

from nightrig.errors import ConfigError, NightrigError
from nightrig.flow.named_runs import LATEST, RUN_ID, open_run, run_folders, store_of_runs
from nightrig.flow.site import read_overview
from nightrig.flow.stored_run import StoredRun
from nightrig.report.site_page import INDEX, MARKS, site_files
from nightrig.store import Store, open_store
from nightrig.store.base import ObjectStream, content_type
from nightrig.values.base import Say
from nightrig.values.host import Host

_REPORT = "report.html"
_LOOPBACK_NAMES = ("127.0.0.1", "localhost", "[::1]")
_DATA_POLICY = "sandbox allow-downloads; default-src 'none'; frame-ancestors 'none'"
_PAGE_POLICY = (
    "sandbox allow-scripts allow-downloads; default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; img-src data:; form-action 'none'; frame-ancestors 'none'"
)
"""A sandboxed page has an origin of its own, so even a forged report cannot read another address."""
_HEADERS = {
    "Cache-Control": "no-store",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class Shown(NamedTuple):
    """Says what the server shows."""

    store: Store
    has_site: bool
    """True for a store of runs, and False for the folder of one run."""
    start: str = ""
    """The key of the first page. Empty for the site."""


def find_shown(text: str, host: Host, store_option: str, say: Say) -> Shown:
    """Returns what to show for the argument of `open`: a run, `latest`, a store, or nothing."""
    parent, slash, word = text.rstrip("/").rpartition("/")
    if not text:
        return _site(store_of_runs(host, store_option))
    if word == LATEST and not open_store(text, host.s3).exists("plan.json"):
        store = open_store(parent or "/", host.s3) if slash else store_of_runs(host, store_option)
        # The other commands need a night in which every job ran. A reader must see the one that did not.
        if newest := read_overview(store).newest:
            say(f"{LATEST} is the run {newest.folder}")
            return _report(StoredRun(store.at(newest.folder)), host)
    elif word not in (_REPORT, "run.json", "plan.json") and run_folders(open_store(text, host.s3)):
        return _site(open_store(text, host.s3))
    return _report(open_run(parent or "." if word == _REPORT else text, host, store_option, say), host)


def _site(store: Store) -> Shown:
    if not run_folders(store):
        raise ConfigError(f"{store.url} holds no run: give the store with --store, or give a run's folder")
    return Shown(store, has_site=True)


def _report(run: StoredRun, host: Host) -> Shown:
    """Shows a run together with its store if it is in one, so that its links to other nights work."""
    if not run.store.exists(_REPORT):
        raise ConfigError(f"{run.url} has no {_REPORT}. If the run has ended, `nightrig report` writes one")
    parent, _, folder = run.url.rpartition("/")
    if RUN_ID.fullmatch(folder) and not parent.endswith(":/"):
        store = open_store(parent or "/", host.s3)
        with contextlib.suppress(NightrigError):  # The keys may allow only this one run.
            if folder in store.folders():
                return Shown(store, has_site=True, start=f"{folder}/{_REPORT}")
    return Shown(run.store, has_site=False, start=_REPORT)


class Viewer(socketserver.ThreadingTCPServer):
    """Serves what is shown at `url`, once `serve_forever` is called."""

    daemon_threads = True
    allow_reuse_address = True

    def __init__(self, shown: Shown, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Request)
        except OSError as error:
            raise ConfigError(
                f"the port {port} cannot be used ({error.strerror}): leave out --port"
            ) from None
        self.shown = shown
        self.token = secrets.token_hex(12)
        self.url = f"http://127.0.0.1:{self.server_address[1]}/{self.token}/{quote(shown.start)}"

    def read(self, key: str) -> ObjectStream | None:
        """Returns the file with this key. Of a store, only the site and the folders of runs are served."""
        store = self.shown.store
        if "\0" in key or {"", ".", ".."} & set(key.split("/")):
            return None
        if self.shown.has_site and key in MARKS:
            page = site_files(read_overview(store)).get(key)
            return None if page is None else _in_memory(page)
        if self.shown.has_site and not RUN_ID.fullmatch(key.partition("/")[0]):
            return None
        return store.stream(key)


def _in_memory(data: bytes) -> ObjectStream:
    return ObjectStream(len(data), iter([data]))


class _Request(BaseHTTPRequestHandler):
    """Answers GET and HEAD. The base class refuses every other method."""

    server: Viewer

    def do_GET(self) -> None:
        # The browser may go away, or the store may fail in the middle of a file. The connection then closes
        # before the announced length, so the browser knows that the file is not whole.
        with contextlib.suppress(ConnectionError, NightrigError):
            self._answer()

    do_HEAD = do_GET

    def _answer(self) -> None:
        token, slash, path = self.path.partition("?")[0].removeprefix("/").partition("/")
        host = self.headers.get("Host", "")
        is_local = host in _LOOPBACK_NAMES or host.rpartition(":")[0] in _LOOPBACK_NAMES
        if not (is_local and slash and secrets.compare_digest(token.encode(), self.server.token.encode())):
            return self._refuse(HTTPStatus.FORBIDDEN, "Use the whole address that `nightrig open` printed.")
        key = unquote(path) or (INDEX if self.server.shown.has_site else _REPORT)
        try:
            content = self.server.read(key)
        except NightrigError as error:
            return self._refuse(HTTPStatus.BAD_GATEWAY, str(error))
        if content is None:
            why = "A retention period may have removed it, or this copy of the run may lack it."
            return self._refuse(HTTPStatus.NOT_FOUND, f"{key} is not in {self.server.shown.store.url}. {why}")
        return self._send(HTTPStatus.OK, content_type(key), content)

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "text/plain; charset=utf-8", _in_memory(f"{message}\n".encode(errors="replace")))

    def _send(self, status: HTTPStatus, kind: str, content: ObjectStream) -> None:
        self.send_response(status)
        policy = _PAGE_POLICY if kind == "text/html" else _DATA_POLICY
        own = {"Content-Type": kind, "Content-Length": str(content.size), "Content-Security-Policy": policy}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.writelines(content.chunks)

    def log_message(self, format: str, *args: object) -> None:
        """Prints nothing, so that the address stays in view on the terminal."""
