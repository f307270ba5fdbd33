"""The folder of matrix.yaml, with the built-in suites and profiles behind it."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from nightrig import paths
from nightrig.config import checks
from nightrig.config.yamlfile import Document, load_yaml
from nightrig.errors import ConfigError, suggest
from nightrig.templates import RUNNERS
from nightrig.values.device import Device
from nightrig.values.host import Host
from nightrig.values.suite import Suite

Folder = Literal["pipelines", "images"]
Data = dict[str, Any]

_NOUNS = {"pipelines": "suite", "images": "device"}
_SUFFIXES = (".yaml", ".yml")


class Project:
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
        """The project of `--matrix`, or of the current folder."""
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
        return f"no {_NOUNS[folder]} {name!r} ({folder}/{name}.yaml); {suggest(name, self.names(folder))}"

    def suite(self, name: str) -> Suite:
        if name not in self._suites:
            data, document = self._extended("pipelines", name, Suite, _merge_suites)
            suite = msgspec.convert(data, Suite)
            checks.check_suite(suite, document, self.names("images"))
            self._suites[name] = suite
        return self._suites[name]

    def device(self, name: str) -> Device:
        if name not in self._devices:
            data, document = self._extended("images", name, Device, _merge)
            device = msgspec.convert(data, Device)
            checks.check_device(device, document)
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
        """`file:line` of the first line of `text` in a suite or profile, for errors found after loading."""
        file = self._files(folder, name)[0]
        lines = file.read_text("utf-8", "replace").splitlines()
        wanted = text[text.find("{{") :].splitlines()[0]
        found = next((number for number, line in enumerate(lines, 1) if wanted in line), 1)
        return f"{os.path.relpath(file)}:{found}"

    def host(self) -> Host:
        """The first nightrig.yaml found. Its relative paths start at its own folder."""
        for folder in (self.root, paths.config_folder()):
            if file := _yaml_file(folder, "nightrig"):
                return _anchored(load_yaml(file, Host), folder)
        return Host()

    def _files(self, folder: Folder, name: str) -> list[Path]:
        if name not in self.names(folder):
            return []
        return [file for root in self._roots if (file := _yaml_file(root / folder, name))]

    def _extended(
        self, folder: Folder, name: str, kind: type, merge: Callable[[Data, Data], Data]
    ) -> tuple[Data, Document]:
        """Follow `extends`. A file that extends its own name gets the built-in one."""
        documents: dict[Path, Document] = {}
        while name:
            files = self._files(folder, name)
            file = next((file for file in files if file not in documents), None)
            if file is None:
                problem = f"`extends: {name}` goes in a circle" if files else self.unknown(folder, name)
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
    """Mappings merge key by key; anything else is replaced."""
    both = {
        key: _merge(parent[key], value)
        for key, value in child.items()
        if isinstance(value, dict) and isinstance(parent.get(key), dict)
    }
    return parent | child | both


def _merge_suites(parent: Data, child: Data) -> Data:
    """A child that chooses its own tests, or its own source, inherits none of its parent's choice."""

    def without(data: Data, *keys: str) -> Data:
        return {key: value for key, value in data.items() if key not in keys}

    if any(runner in child for runner in RUNNERS):
        chosen = (*RUNNERS, "min_tests", "min_device_tests")
        by_device = {name: without(change, *chosen) for name, change in parent.get("by_device", {}).items()}
        parent = without(parent, *chosen) | {"by_device": by_device}
    if any(kind in (child.get("source") or {}) for kind in ("git", "pypi", "path")):
        parent = without(parent, "source")
    return _merge(parent, child)


def _anchored(host: Host, folder: Path) -> Host:
    def absolute(path: str) -> str:
        return str(folder / os.path.expanduser(path)) if path and "://" not in path else path

    return replace(
        host,
        ca_bundle=absolute(host.ca_bundle),
        store=absolute(host.store),
        model_cache=absolute(host.model_cache),
        wheelhouses=tuple(map(absolute, host.wheelhouses)),
        mounts=tuple(map(absolute, host.mounts)),
    )
