"""Real git repositories, served on loopback by git's own HTTP backend."""

import os
import subprocess
from pathlib import Path

from support.index import Server

_ENV = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    **{f"GIT_{role}_NAME": "tests" for role in ("AUTHOR", "COMMITTER")},
    **{f"GIT_{role}_EMAIL": "tests@example.invalid" for role in ("AUTHOR", "COMMITTER")},
}


class Repository:
    """A work tree on the branch `main`."""

    def __init__(self, folder, url=""):
        self.folder = Path(folder)
        self.url = url or self.folder.as_uri()
        self.folder.mkdir(parents=True, exist_ok=True)
        self.git("init", "-q", "--template=", "-b", "main")

    def git(self, *args):
        done = subprocess.run(["git", *args], cwd=self.folder, env=os.environ | _ENV, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    def commit(self, files, message="change"):
        """Write `files` (path to text; None deletes), and return the new commit."""
        for name, text in files.items():
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)
        if files:
            self.git("add", "--force", "--", *files)
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def add_submodule(self, path, other, url=""):
        self.git("update-index", "--add", "--cacheinfo", f"160000,{other.git('rev-parse', 'HEAD')},{path}")
        self.git("config", "-f", ".gitmodules", f"submodule.{path}.path", path)
        self.git("config", "-f", ".gitmodules", f"submodule.{path}.url", url or other.url)
        self.git("add", ".gitmodules")
        return self.commit({}, f"add {path}")


class GitServer(Server):
    def __init__(self, folder, modern=True):
        """Unless `modern`, it has no partial clone, and gives out only the commits that refs name."""
        super().__init__()
        self.folder = Path(folder)
        self.modern = modern
        self.bytes_sent = 0

    def repository(self, name):
        return Repository(self.folder / name, f"{self.url}/{name}")

    def answer(self, path, request):
        path, _, query = path.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": request.command,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "HTTP_CONTENT_ENCODING": request.headers.get("Content-Encoding", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", "") if self.modern else "",
        }
        output = subprocess.run(
            ["git", "-c", f"uploadpack.allowFilter={self.modern}", "http-backend"],
            env=os.environ | _ENV | variables,
            input=request.rfile.read(int(request.headers.get("Content-Length", 0))),
            capture_output=True,
        ).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        self.bytes_sent += len(body)
        return int(headers.pop("Status", "200").split()[0]), headers, body
