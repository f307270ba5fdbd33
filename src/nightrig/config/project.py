"""Loads and checks a project's suites, device profiles and host settings."""

import functools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import msgspec

from nightrig import paths
from nightrig.config.yamlfile import Document
from nightrig.errors import ConfigError, suggest
from nightrig.templates import RUNNERS
from nightrig.values.device import Contract, Device
from nightrig.values.host import Host
from nightrig.values.suite import SYSTEM_PACKAGE, Command, Env, Source, Suite, Variation

Folder = Literal["pipelines", "images"]
Data = dict[str, Any]

_NOUNS = {"pipelines": "suite", "images": "device"}
_SUFFIXES = (".yaml", ".yml")


class Project:
    """Reads the folder of matrix.yaml. A file that is not there is taken from the built-in ones."""

    def __init__(self, root: Path, matrix_file: Path | None = None) -> None:
        self.root = root.absolute()
        self.matrix_file = matrix_file or _yaml_file(self.root, "matrix") or self.root / "matrix.yaml"
        self._roots = list(dict.fromkeys([self.root, paths.builtin_folder()]))
        self._names: dict[Folder, list[str]] = {}
        self._templates: dict[str, str] = {}
        self._suites: dict[str, Suite] = {}
        self._devices: dict[str, Device] = {}

    @classmethod
    def find(cls, matrix: Path | None) -> "Project":
        """Returns the project of `--matrix`, or of the current folder."""
        if matrix is None or matrix.is_dir():
            return cls(matrix or Path.cwd())
        if not matrix.exists():
            raise ConfigError(f"{matrix}: no such file; `nightrig init` writes a matrix to start from")
        return cls(matrix.parent, matrix)

    def names(self, folder: Folder) -> list[str]:
        if folder not in self._names:
            files = (file for root in self._roots for file in (root / folder).glob("[!.]*"))
            self._names[folder] = sorted({file.stem for file in files if file.suffix in _SUFFIXES})
        return self._names[folder]

    def unknown(self, folder: Folder, name: str) -> str:
        """Returns the message for a suite or device that does not exist."""
        return f"no {_NOUNS[folder]} {name!r} ({folder}/{name}.yaml); {suggest(name, self.names(folder))}"

    def suite(self, name: str) -> Suite:
        if name not in self._suites:
            data, document = self._extended("pipelines", name, Suite, _merge_suites)
            suite = msgspec.convert(data, Suite)
            _check_suite(suite, document, self.names("images"))
            self._suites[name] = suite
        return self._suites[name]

    def device(self, name: str) -> Device:
        if name not in self._devices:
            data, document = self._extended("images", name, Device, _merge_devices)
            device = msgspec.convert(data, Device)
            _check_device(device, document)
            self._devices[name] = device
        return self._devices[name]

    def template(self, name: str) -> str:
        if name not in self._templates:
            files = [file for root in self._roots if (file := root / "images" / name).is_file()]
            if not files:
                raise ConfigError(f"no Dockerfile template images/{name}: add it, or correct `template`")
            self._templates[name] = files[0].read_text("utf-8-sig", "replace")
        return self._templates[name]

    def locate(self, folder: Folder, name: str, text: str) -> str:
        """Returns `file:line` of `text` in a suite or profile, for errors that are found after loading."""
        file = self._files(folder, name)[0]
        lines = file.read_text("utf-8", "replace").splitlines()
        wanted = text[text.find("{{") :].splitlines()[0]
        found = next((number for number, line in enumerate(lines, 1) if wanted in line), 1)
        return f"{os.path.relpath(file)}:{found}"

    def host(self) -> Host:
        """Returns the settings of the project's nightrig.yaml, or else those of this host's own file."""
        return self._host[0]

    def hidden_settings(self) -> str:
        """Returns a warning if the project's nightrig.yaml hides settings of the host's, or else ""."""
        return self._host[1]

    @functools.cached_property
    def _host(self) -> tuple[Host, str]:
        own_file, host_file = (_yaml_file(each, "nightrig") for each in (self.root, paths.config_folder()))
        own = _host_settings(own_file)
        extends = own.pop("extends", "")
        if not host_file or extends == "none" or (own_file and own_file.samefile(host_file)):
            return msgspec.convert(own, Host), ""
        if extends or not own_file:
            inherited = _host_settings(host_file)
            # A secret of the host must stay masked, whichever secrets the project adds.
            secrets = list(dict.fromkeys([*inherited.get("secrets", ()), *own.get("secrets", ())]))
            return msgspec.convert(_merge(inherited, own) | {"secrets": secrets}, Host), ""
        try:
            inherited = _host_settings(host_file)
        except (ConfigError, OSError):  # The project does not use that file, so a fault in it stops nothing.
            inherited = {}
        merged = _merge(inherited, own)
        hidden = [key for key in merged if key != "extends" and merged[key] != own.get(key)]
        warning = (
            f"{os.path.relpath(own_file)} hides {', '.join(hidden)} of {host_file}. "
            "Add `extends: host` to use both files, or `extends: none` to keep it so"
        )
        return msgspec.convert(own, Host), warning if hidden else ""

    def _files(self, folder: Folder, name: str) -> list[Path]:
        if name not in self.names(folder):
            return []
        return [file for root in self._roots if (file := _yaml_file(root / folder, name))]

    def _extended(
        self, folder: Folder, name: str, kind: type, merge: Callable[[Data, Data], Data]
    ) -> tuple[Data, Document]:
        """Merges a file with those that it `extends`. Extending its own name gives the built-in file."""
        documents: dict[Path, Document] = {}
        while name:
            files = self._files(folder, name)
            file = next((file for file in files if file not in documents), None)
            if file is None:
                problem = (
                    f"`extends: {name}` goes in a circle: the file would extend itself"
                    if files
                    else self.unknown(folder, name)
                )
                if documents:
                    raise list(documents.values())[-1].error(problem, "extends")
                raise ConfigError(problem)
            documents[file] = Document.open(file, kind)
            name = documents[file].data.pop("extends", "")
        data: Data = {}
        for document in reversed(documents.values()):
            data = merge(data, document.data)
        return data, next(iter(documents.values()))


def _yaml_file(folder: Path, stem: str) -> Path | None:
    files = [file for suffix in _SUFFIXES if (file := folder / f"{stem}{suffix}").is_file()]
    if len(files) > 1:
        raise ConfigError(f"{files[0]} and {files[1].name} both exist: keep one of the two")
    return files[0] if files else None


def _merge(parent: Data, child: Data) -> Data:
    """Merges mappings key by key. Any other value of the child replaces the parent's."""
    both = {
        key: _merge(parent[key], value)
        for key, value in child.items()
        if isinstance(value, dict) and isinstance(parent.get(key), dict)
    }
    return parent | child | both


def _merge_devices(parent: Data, child: Data) -> Data:
    """Merges profiles. A child that names its backend's folder or repository inherits neither of the two."""
    if parent.get("backend") and any((child.get("backend") or {}).get(key) for key in ("git", "path")):
        ref = {"ref": ""} if child["backend"].get("path") else {}
        parent = _merge(parent, {"backend": {"git": "", "path": "", **ref}})
    if parent.get("backend") and "build" in (child.get("backend") or {}):
        parent = _merge(parent, {"backend": {"skip_submodules": []}})  # Another command may read them.
    return _merge(parent, child)


def _merge_suites(parent: Data, child: Data) -> Data:
    """Merges suites. A child that chooses its own tests or source inherits none of the parent's."""

    def without(data: Data, *keys: str) -> Data:
        return {key: value for key, value in data.items() if key not in keys}

    if any(runner in child for runner in RUNNERS):
        chosen = (*RUNNERS, "min_tests", "min_device_tests")
        by_device = {name: without(change, *chosen) for name, change in parent.get("by_device", {}).items()}
        parent = without(parent, *chosen) | {"by_device": by_device}
    if any(kind in (child.get("source") or {}) for kind in ("git", "pypi", "path")):
        parent = without(parent, "source")
    return _merge(parent, child)


def _host_settings(file: Path | None) -> Data:
    """Returns the keys that a nightrig.yaml sets. Its relative paths start at its own folder."""
    if file is None:
        return {}

    def absolute(path: str) -> str:
        return str(file.parent / os.path.expanduser(path)) if path and "://" not in path else path

    data: Data = Document.open(file, Host).data
    for key in data.keys() & {"ca_bundle", "store", "model_cache"}:
        data[key] = absolute(data[key])
    for key in data.keys() & {"wheelhouses", "mounts"}:
        data[key] = list(map(absolute, data[key]))
    return data


def _check_suite(suite: Suite, document: Document, devices: list[str]) -> None:
    if not _runners(suite):
        raise document.error("a suite needs one of `pytest`, `unittest` and `commands`")
    _check_tests(suite, document)
    for name, change in suite.by_device.items():
        if name not in (known := [*devices, "accelerator"]):
            raise document.error(f"no device {name!r}; {suggest(name, known)}", "by_device", name)
        _check_tests(change, document, "by_device", name)
    if suite.source:
        _check_source(suite.source, document)
    cwd = PurePosixPath(suite.cwd)
    if cwd.is_absolute() or ".." in cwd.parts:
        raise document.error("`cwd` is a folder inside the source, such as `.` or `tests`", "cwd")


def _check_device(device: Device, document: Document) -> None:
    if not re.fullmatch(r"[a-z_][a-z0-9_]*", device.type):
        raise document.error("a profile needs `type`: torch's name for the device, such as npu", "type")
    for key in ("package", "module"):
        if device.backend and not getattr(device.backend, key):
            raise document.error(f"'backend' needs the key {key!r}", "backend")
    _check_system(device.system, document, "system")
    _check_env(device.env, document, "env")
    _check_env(device.cpu_env, document, "cpu_env")
    _check_contract(device.contract, document)


def _check_contract(contract: Contract, document: Document) -> None:
    """Checks the syntax of the contract's code and patterns. Nothing of it runs here."""
    kinds = {"load": "exec", "synchronize": "exec", "use_counter": "eval", "fallback_counts": "eval"}
    for key, kind in kinds.items():
        code = getattr(contract, key).strip()
        try:
            if code and "{{" not in code and "{%" not in code:
                compile(code, key, kind)
        except (SyntaxError, ValueError, RecursionError) as error:
            wanted = "Python code" if kind == "exec" else "one Python expression"
            raise document.error(f"`{key}` must be {wanted}: {error.args[0]}", "contract", key) from None
    if contract.use_counter and contract.use_function:
        problem = '`use_counter` and `use_function` cannot both be set: set one of them to ""'
        raise document.error(problem, "contract", "use_function")
    if not re.fullmatch(r"(\w+(\.\w+)+)?", contract.use_function):
        problem = "`use_function` must be a dotted name, such as my_backend.Tensor.__init__"
        raise document.error(problem, "contract", "use_function")
    for key in ("fallback_warning", "unsupported"):
        _check_pattern(getattr(contract, key), document, "contract", key)


def _runners(tests: Suite | Variation) -> list[str]:
    return [runner for runner in RUNNERS if getattr(tests, runner) is not None]


def _check_tests(tests: Suite | Variation, document: Document, *path: str) -> None:
    if len(runners := _runners(tests)) > 1:
        problem = f"`{runners[0]}` and `{runners[1]}` cannot both be set: make two suites"
        raise document.error(problem, *path, runners[1])
    for runner, arguments in (("pytest", tests.pytest), ("unittest", tests.unittest)):
        if arguments and len(arguments) == 1 and re.search(r"^[^\[]*\s--?[a-z]", arguments[0]):
            problem = f"`{runner}` takes a list, with each argument on its own: [tests, -k, forward]"
            raise document.error(problem, *path, runner)
    _check_system(tests.system, document, *path, "system")
    _check_env(tests.env, document, *path, "env")
    _check_patterns(tests.expect or (), document, *path, "expect")
    for name, command in (tests.commands or {}).items():
        command = Command(command) if isinstance(command, str) else command
        if not command.run.strip():
            raise document.error(f"the command {name!r} is empty", *path, "commands", name)
        _check_patterns(command.expect, document, *path, "commands", name, "expect")


def _check_system(names: Iterable[str], document: Document, *path: str) -> None:
    for index, name in enumerate(names):
        if "{" not in name and not SYSTEM_PACKAGE.fullmatch(name):
            problem = f"{name!r} is not a system package's name; give one name in each list entry"
            raise document.error(problem, *path, index)


def _check_env(env: Env, document: Document, *path: str) -> None:
    for name, value in env.items():
        if not re.fullmatch(r"[^=\s\0]+", name):
            raise document.error(f"{name!r} is not a variable's name: write `NAME: value`", *path, name)
        if "${{" in (value or ""):
            raise document.error("write {{ name }}, without the $ of GitHub's expressions", *path, name)


def _check_patterns(patterns: Iterable[str], document: Document, *path: str) -> None:
    for index, pattern in enumerate(patterns):
        _check_pattern(pattern, document, *path, index)


def _check_pattern(pattern: str, document: Document, *path: str | int) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        problem = f"{pattern!r} is not a regular expression ({error}): put \\ before a literal ( [ or *"
        raise document.error(problem, *path) from None


def _check_source(source: Source, document: Document) -> None:
    if source.ref == "backend" and not (source.pypi or source.path):
        return  # Without `git`, it is the backend's own repository.
    if sum(map(bool, (source.git, source.pypi, source.path))) != 1:
        raise document.error("`source` needs exactly one of `git`, `pypi` and `path`", "source")
    if source.ref and not source.git:
        raise document.error("`ref` goes with `git`; pin a package as `pypi: NAME==VERSION`", "source", "ref")
