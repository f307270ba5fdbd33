"""Tiny real wheels, and a loopback index laid out like PyTorch's."""

import base64
import hashlib
import io
import tarfile
import threading
import zipfile
from html import escape
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from packaging.utils import canonicalize_name


class File(NamedTuple):
    name: str
    version: str
    filename: str
    data: bytes
    metadata: bytes

    def save(self, folder):
        """Put it in a wheelhouse."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, self.filename).write_bytes(self.data)
        return Path(folder, self.filename)


def _metadata(name, version, requires, extras=()):
    lines = ["Metadata-Version: 2.2", f"Name: {name}", f"Version: {version}"]
    lines += [f"Provides-Extra: {extra}" for extra in extras] + [f"Requires-Dist: {r}" for r in requires]
    return "\n".join([*lines, ""]).encode()


def wheel(name, version, requires=(), code="", files=None, tag="py3-none-any", extras=(), entry_points=""):
    """A wheel whose module has `__version__`, then `code`. `files` maps more paths to their text."""
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    metadata = _metadata(name, version, requires, extras)
    texts = {f"{module}/__init__.py": f"__version__ = {version!r}\n{code}\n", **(files or {})}
    texts[f"{info}/METADATA"] = metadata.decode()
    texts[f"{info}/WHEEL"] = f"Wheel-Version: 1.0\nGenerator: tests\nRoot-Is-Purelib: true\nTag: {tag}\n"
    if entry_points:
        texts[f"{info}/entry_points.txt"] = entry_points
    record = []
    for path, text in texts.items():
        sha256 = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).rstrip(b"=").decode()
        record.append(f"{path},sha256={sha256},{len(text.encode())}\n")
    texts[f"{info}/RECORD"] = "".join(record) + f"{info}/RECORD,,\n"
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, text in texts.items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return File(name, version, f"{module}-{version}-{tag}.whl", buffer.getvalue(), metadata)


def commit_of(version):
    """The `git_version` that `torch` gives a wheel by default."""
    return hashlib.sha1(version.partition("+")[0].encode()).hexdigest()


def torch(version, code="", git_version=None, files=None, **options):
    """A stand-in for torch: it has `__version__` and `version.git_version`, and whatever `code` adds."""
    facts = f"__version__ = {version!r}\ngit_version = {git_version or commit_of(version)!r}\n"
    files = {"torch/version.py": facts, **(files or {})}
    return wheel("torch", version, code=f"from torch import version\n{code}", files=files, **options)


def sdist(name, version, files=None, requires=()):
    """A source archive. Its PKG-INFO is static, so it resolves without being built."""
    root = f"{name.replace('-', '_')}-{version}"
    metadata = _metadata(name, version, requires)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for path, text in {"PKG-INFO": metadata.decode(), **(files or {})}.items():
            member = tarfile.TarInfo(f"{root}/{path}")
            member.size, member.mtime = len(text.encode()), 946684800
            archive.addfile(member, io.BytesIO(text.encode()))
    return File(name, version, f"{root}.tar.gz", buffer.getvalue(), metadata)


class Server:
    """HTTP on loopback. `requests` lists each path asked for; `fail` injects errors."""

    def __init__(self, tls=None):
        self.requests = []
        self.login = ""
        """`user:password`, once set, is demanded of every request."""
        self._failures = []
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def fail(self, times, status=503, matching=""):
        """The next `times` requests whose path holds `matching` get this status."""
        self._failures += [(matching, status)] * times

    def recover(self):
        self._failures.clear()

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def respond(self, request):
        path = unquote(request.path)
        self.requests.append(path)
        for failure in self._failures:
            if failure[0] in path:
                self._failures.remove(failure)
                return failure[1], {}, b""
        expected = f"Basic {base64.b64encode(self.login.encode()).decode()}"
        if self.login and request.headers.get("Authorization") != expected:
            return 401, {"WWW-Authenticate": 'Basic realm="tests"'}, b""
        return self.answer(path, request)

    def answer(self, path, request):
        raise NotImplementedError


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.owner.respond(self)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


class Index(Server):
    """Serves `whl/nightly/<variant>`, `whl/<variant>` and, as a default index, `simple`.

    As on the real one, links are sorted as text and root-relative, and those of nightlies carry no hash.
    """

    def __init__(self, metadata=True, tls=None):
        """`metadata` says whether PEP 658 files are served; `tls` is an SSLContext."""
        super().__init__(tls)
        self.metadata = metadata
        self._files = {}

    @property
    def indexes(self):
        """The `indexes:` of a matrix.yaml. Leave `default` out to keep pip's own."""
        return {
            "nightly": self.url + "/whl/nightly/{{ variant }}",
            "release": self.url + "/whl/{{ variant }}",
            "default": self.url + "/simple",
        }

    def add(self, *files, to="simple"):
        for file in files:
            self._files[f"/{to}/{file.filename}"] = file

    def add_nightly(self, day, series="2.15.0", variant="cpu", **options):
        """Publish the torch of a day such as 20261201, and return its version. `options` go to `torch`."""
        version = f"{series}.dev{day}+{variant}"
        self.add(torch(version, **options), to=f"whl/nightly/{variant}")
        return version

    def add_sibling(self, name, day, torch_day, series="2.15.0", variant="cpu", **options):
        """Publish a nightly of torchvision or torchaudio that was built against the torch of `torch_day`."""
        version = f"0.30.0.dev{day}+{variant}"
        file = wheel(name, version, [f"torch=={series}.dev{torch_day}"], **options)
        self.add(file, to=f"whl/nightly/{variant}")
        return version

    def add_release(self, version, variant="cpu", **options):
        self.add(torch(f"{version}+{variant}", **options), to=f"whl/{variant}")
        return f"{version}+{variant}"

    def add_folder(self, wheelhouse):
        """Serve real wheels, such as pytest's, from the default index."""
        for path in Path(wheelhouse).glob("*.whl"):
            with zipfile.ZipFile(path) as archive:
                found = [n for n in archive.namelist() if n.endswith("-info/METADATA") and n.count("/") == 1]
                metadata = archive.read(found[0])
            self.add(File(*path.name.split("-")[:2], path.name, path.read_bytes(), metadata))

    def remove(self, name, version=""):
        """Withdraw each file of a package whose version holds `version`."""
        self._files = {p: f for p, f in self._files.items() if f.name != name or version not in f.version}

    def answer(self, path, request):
        files = dict(self._files)
        if path in files:
            return 200, {}, files[path].data
        if self.metadata and path.removesuffix(".metadata") in files:
            return 200, {}, files[path.removesuffix(".metadata")].metadata
        folder, _, name = path.rstrip("/").rpartition("/")
        links = [
            self._link(at, file)
            for at, file in sorted(files.items())
            if at == f"{folder}/{file.filename}" and canonicalize_name(file.name) == name
        ]
        page = "\n".join(["<!DOCTYPE html><html><body>", *links, "</body></html>"]).encode()
        return (200, {"Content-Type": "text/html"}, page) if links else (404, {}, b"")

    def _link(self, path, file):
        fragment = "" if "/nightly/" in path else f"#sha256={hashlib.sha256(file.data).hexdigest()}"
        attributes = ""
        if self.metadata and file.filename.endswith(".whl"):
            sha256 = hashlib.sha256(file.metadata).hexdigest()
            attributes = f' data-dist-info-metadata="sha256={sha256}" data-core-metadata="sha256={sha256}"'
        return f'<a href="{quote(path)}{fragment}"{attributes}>{escape(file.filename)}</a><br/>'
