"""Turns git refs into commits, and commits into files. Each URL has one bare repository in the cache."""

import os
import posixpath
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from nightrig.cache import archives, urls
from nightrig.cache.network import Network, OutOfReach, with_retries
from nightrig.cache.storage import CacheFolder
from nightrig.errors import ConfigError, InfrastructureError
from nightrig.values.base import digest

_COMMIT = re.compile(r"[0-9a-f]{40}")
_REMOTE = re.compile(r"(https?|ssh|git|file)://[^-\s].*|\w[\w.-]*@\w[\w.-]*:[^:].*")
_NO_ANSWER = re.compile(
    r"Could not resolve|(Failed to|unable to|Couldn't) connect|Connection (refused|reset)|timed out"
)
_BAD_ANSWER = re.compile(r"error: (5\d\d|429)|RPC failed|early EOF|unexpected disconnect|Empty reply")
# git sets these for its hooks. They would point our commands at the user's repository.
_REPOSITORY_VARIABLE = re.compile(r"GIT_(DIR|WORK_TREE|INDEX_FILE|OBJECT_DIRECTORY|COMMON_DIR)")
# These keep the user's own settings from changing files or starting programs.
_SETTINGS = "core.autocrlf=false core.symlinks=true core.hooksPath=/dev/null core.fsmonitor=false gc.auto=0"
SUBMODULE_MODE = "160000"
MAX_SUBMODULE_DEPTH = 10


class GitError(InfrastructureError):
    """git failed. The message is its own explanation."""


class MissingCommit(ConfigError):
    """The repository does not have the commit."""


def is_remote(location: str) -> bool:
    return bool(_REMOTE.fullmatch(location))


def run(*args: str | Path, cwd: Path, env: Mapping[str, str] | None = None, stdin: str = "") -> str:
    base = {name: value for name, value in os.environ.items() if not _REPOSITORY_VARIABLE.fullmatch(name)}
    base |= {"GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C", "GIT_ALLOW_PROTOCOL": "file:git:http:https:ssh"}
    argv = ["git", *(part for setting in _SETTINGS.split() for part in ("-c", setting)), *args]
    try:
        done = subprocess.run(
            argv, cwd=cwd, env=base | dict(env or {}), input=os.fsencode(stdin), capture_output=True
        )
    except FileNotFoundError:
        raise InfrastructureError("this source needs git, which is not on PATH: install it") from None
    if done.returncode:
        raise GitError(urls.scrub(done.stderr.decode(errors="replace").replace("\0", "").strip())[-2000:])
    return os.fsdecode(done.stdout)


class Git:
    def __init__(self, files: CacheFolder, network: Network) -> None:
        self._files = files
        self._network = network

    def commit(self, url: str, ref: str) -> str:
        """Returns the commit that `ref` names now. A full commit id is not looked up."""
        ref = ref or "HEAD"
        if not re.fullmatch(r"[^-\s][^\s:*?\[\\^~]*", ref):
            raise ConfigError(f"{ref!r} is not a git ref: name a branch, a tag or a commit")
        if _COMMIT.fullmatch(ref.lower()):
            return ref.lower()
        # `NAME^{}` is the commit of an annotated tag.
        wanted = [
            name + end for name in (ref, f"refs/tags/{ref}", f"refs/heads/{ref}") for end in ("^{}", "")
        ]
        listed = self._remote(url, self._repository(url), "ls-remote", "origin", *wanted)
        found = {name: commit for commit, name in (line.split("\t") for line in listed.splitlines())}
        commit = next((found[name] for name in wanted if name in found), "") or self._expand_short_id(
            url, ref
        )
        if not commit:
            raise ConfigError(f"{url} has no branch, tag or commit {ref!r}: fix `ref`")
        return commit

    def tags(self, url: str) -> dict[str, str]:
        """Returns the commit of each tag."""
        listed = self._remote(url, self._repository(url), "ls-remote", "--tags", "origin")
        # The line for an annotated tag's commit, `NAME^{}`, follows the tag's own and so replaces it.
        pairs = (line.split("\trefs/tags/") for line in listed.splitlines())
        return {name.removesuffix("^{}"): commit for commit, name in pairs}

    def export(
        self,
        url: str,
        commit: str,
        to: Path,
        only: Sequence[str] = (),
        submodules: bool = False,
        skip: Sequence[str] = (),
        depth: int = 0,
    ) -> tuple[list[str], list[str]]:
        """Writes the files of a commit that `only` selects, and fetches no others.

        `skip` has the paths of submodules, at any depth, that stay empty.
        Returns the names of all files of the commit, and of the selected submodules that stay empty.
        `git archive` is not used, because it leaves out the files marked `export-ignore`.
        """
        repository = self._repository(url)
        to.mkdir(parents=True, exist_ok=True)
        with self._files.locked(str(repository)):
            entries = self._entries(url, repository, commit)
            nested = [name for name, line in entries.items() if line.startswith(SUBMODULE_MODE)]
            # An entry of `only` that lies inside a submodule selects that submodule here.
            outer = [next((name for name in nested if archives.covers(name, x)), x) for x in only]
            chosen = archives.select(entries, outer)
            self._write_files(url, repository, [entries[name] for name in chosen], to)
            nested = sorted(set(nested).intersection(chosen))
            addresses = {}
            if submodules and nested and ".gitmodules" in entries:
                addresses = self._submodules(url, repository, commit)
                addresses = {name: address for name, address in addresses.items() if name not in skip}
        if addresses:
            _check_depth(url, depth)
        names, empty = list(entries), [name for name in nested if name not in addresses]
        for name in (name for name in nested if name in addresses):
            inner = _below(name, only)
            if any(archives.covers(x, name) for x in only):
                inner = []
            pinned, folder = entries[name].split()[2], to / archives.inside(name)
            below = _below(name, skip)
            its_names, its_empty = self.export(addresses[name], pinned, folder, inner, True, below, depth + 1)
            names += [f"{name}/{each}" for each in its_names]
            empty += [f"{name}/{each}" for each in its_empty]
        return names, empty

    def count_submodules(self, url: str, commit: str, skip: Sequence[str] = (), depth: int = 0) -> int:
        """Returns how many submodules `export` would fetch. It fetches their commits, but not their files."""
        repository = self._repository(url)
        with self._files.locked(str(repository)):
            entries = self._entries(url, repository, commit)
            addresses = self._submodules(url, repository, commit) if ".gitmodules" in entries else {}
        count = 0
        for name, address in addresses.items():
            if name not in skip and entries.get(name, "").startswith(SUBMODULE_MODE):
                _check_depth(url, depth)
                pinned = entries[name].split()[2]
                count += 1 + self.count_submodules(address, pinned, _below(name, skip), depth + 1)
        return count

    def _entries(self, url: str, repository: Path, commit: str) -> dict[str, str]:
        """Fetches a commit without its files, and returns the `ls-tree` line of each path."""
        self._fetch(url, repository, commit, "--depth=1", "--filter=blob:none")
        listed = run("ls-tree", "-r", "-z", commit, cwd=repository).split("\0")[:-1]
        return {line.partition("\t")[2]: line for line in listed}

    def _write_files(self, url: str, repository: Path, entries: list[str], to: Path) -> None:
        """Makes a tree of these `ls-tree` lines and checks it out, so git fetches its files in one batch."""
        with self._files.scratch() as scratch:
            env = {"GIT_INDEX_FILE": str(scratch / "chosen")}
            lines = "".join(f"{entry}\0" for entry in entries)
            run("update-index", "-z", "--index-info", cwd=repository, env=env, stdin=lines)
            tree = self._remote(url, repository, "write-tree", "--missing-ok", env=env).strip()
            env = {
                "GIT_INDEX_FILE": str(scratch / "new"),
                "GIT_WORK_TREE": str(to),
                "GIT_DIR": str(repository),
            }
            self._remote(url, repository, "read-tree", "--reset", "-u", tree, env=env)

    def between(self, url: str, good: str, bad: str) -> list[str]:
        repository = self._repository(url, "history")
        with self._files.locked(str(repository)):
            for commit in (bad, good):
                self._fetch(url, repository, commit, "--filter=tree:0")
        if run("rev-list", "-1", f"{bad}..{good}", cwd=repository):
            raise ConfigError(f"in {url}, {good[:12]} is not an ancestor of {bad[:12]}")
        return run("rev-list", "--first-parent", "--reverse", f"{good}..{bad}", cwd=repository).split()

    def subjects(self, url: str, commits: Sequence[str]) -> list[str]:
        """Returns the first line of each commit's message. `between` must have fetched the commits."""
        options = ("--no-walk=unsorted", "--stdin", "--format=%s", "--no-show-signature")
        listed = run("log", *options, cwd=self._repository(url, "history"), stdin="\n".join(commits) + "\n")
        return listed.split("\n")[:-1]

    def _repository(self, url: str, purpose: str = "files") -> Path:
        if not is_remote(url):
            raise ConfigError(f"{url[:200]!r} is not the URL of a git repository (https, ssh, git or file)")

        def create(path: Path) -> None:
            run("init", "--bare", "--quiet", "--template=", path, cwd=path.parent)

        return self._files.once("git", digest([url, purpose]), create)

    def _remote(self, url: str, repository: Path, *args: str, env: Mapping[str, str] | None = None) -> str:
        """Runs git with the server as `origin`. Its address may hold a login, so only a variable has it."""
        first = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
        variables = {
            "GIT_CONFIG_COUNT": str(first + 1),
            f"GIT_CONFIG_KEY_{first}": "remote.origin.url",
            f"GIT_CONFIG_VALUE_{first}": self._network.address(url),
            "GIT_HTTP_LOW_SPEED_LIMIT": "1",
            "GIT_HTTP_LOW_SPEED_TIME": str(max(120, round(self._network.pip.timeout))),
            **self._network.proxy_variables(),
            **(env or {}),
        }
        if os.path.isfile(self._network.ca_bundle):
            variables["GIT_SSL_CAINFO"] = self._network.ca_bundle

        def once() -> str:
            try:
                return run(*args, cwd=repository, env=variables)
            except GitError as error:
                answered = bool(_BAD_ANSWER.search(str(error)))
                if answered or _NO_ANSWER.search(str(error)):
                    hint = "`mirrors` in nightrig.yaml can name another address"
                    raise OutOfReach(f"{url} is out of reach ({error}); {hint}", answered=answered) from None
                raise GitError(f"git cannot read {url}: {error}") from None

        return with_retries(once)

    def _fetch(self, url: str, repository: Path, commit: str, *limits: str) -> None:
        """Fetches one commit, with the `limits` if the server allows them, or else all branches."""
        if not _COMMIT.fullmatch(commit):
            raise ConfigError(f"the lock is damaged: {commit[:80]!r} is not a commit")
        kept = f"refs/kept/{commit}"
        if run("for-each-ref", kept, cwd=repository):
            return
        try:
            self._remote(
                url, repository, "fetch", "--quiet", "--no-tags", *limits, "origin", f"{commit}:{kept}"
            )
        except GitError:
            self._fetch_all(url, repository)
            if commit not in run("rev-list", "--all", cwd=repository):
                raise MissingCommit(f"{url} has no commit {commit}") from None
            run("update-ref", kept, commit, cwd=repository)

    def _fetch_all(self, url: str, repository: Path, *limits: str) -> None:
        deepen = ["--unshallow"] if (repository / "shallow").exists() else []
        refs = ("+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*")
        self._remote(url, repository, "fetch", "--quiet", *deepen, *limits, "origin", *refs)

    def _expand_short_id(self, url: str, ref: str) -> str:
        if not re.fullmatch(r"[0-9a-f]{7,39}", ref):
            return ""
        repository = self._repository(url, "history")
        with self._files.locked(str(repository)):
            self._fetch_all(url, repository, "--filter=tree:0")
        matches = [c for c in run("rev-list", "--all", cwd=repository).split() if c.startswith(ref)]
        return matches[0] if len(matches) == 1 else ""

    def _submodules(self, url: str, repository: Path, commit: str) -> dict[str, str]:
        """Returns the address of each submodule that git would fetch, by its path."""
        listed = self._remote(url, repository, "config", "-z", "--list", "--blob", f"{commit}:.gitmodules")
        settings = {key: value for key, _, value in (line.partition("\n") for line in listed.split("\0"))}
        addresses = {}
        for key, path in settings.items():
            section = key.removesuffix(".path")
            address = settings.get(f"{section}.url")
            # `git submodule update` also skips a submodule that is marked `update = none`.
            if key.endswith(".path") and address and settings.get(f"{section}.update") != "none":
                addresses[path] = _absolute_address(url, address)
                if addresses[path].startswith("file:") and not url.startswith("file:"):
                    raise ConfigError(f"the submodule {path} of {url} names a folder of this host")
        return addresses


def _below(folder: str, paths: Sequence[str]) -> list[str]:
    """Returns the paths that lie inside the folder, relative to it."""
    return [path.removeprefix(f"{folder}/") for path in paths if path.startswith(f"{folder}/")]


def _check_depth(url: str, depth: int) -> None:
    if depth == MAX_SUBMODULE_DEPTH:
        raise ConfigError(f"the submodules of {url} nest more than {MAX_SUBMODULE_DEPTH} deep")


def _absolute_address(url: str, address: str) -> str:
    """Returns a submodule's full address. .gitmodules may give it relative to that of its parent."""
    if address.startswith(("./", "../")):
        root = re.match(r"\w+://[^/]*/|[^:]*:", url)
        assert root
        return root[0] + posixpath.normpath(posixpath.join(url[root.end() :], address))
    return f"file://{address}" if address.startswith("/") else address
