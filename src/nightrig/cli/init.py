"""Implements `nightrig init`, which writes the files that a new project starts from."""

import argparse
import shlex
from pathlib import Path

from nightrig import paths
from nightrig.cli.arguments import say
from nightrig.errors import ConfigError

EXAMPLES = """
nightrig init && nightrig run
nightrig init ci/nightly
nightrig init --backend my_backend && nightrig doctor --contract
"""

_WORKFLOW = ".github/workflows/nightly.yml"
_GATE_WORKFLOW = ".github/workflows/pull-request.yml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: the current one")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--backend", metavar="MODULE", help="write a device profile for your own backend")
    forms.add_argument(
        "--schemas", action="store_true", help="write only schemas/*.json, for editors and scripts"
    )


def main(args: argparse.Namespace) -> int:
    if args.folder.is_file():
        raise ConfigError(f"{args.folder} is a file: name a folder, or none for the current one")
    if args.schemas:
        _write_schemas(args.folder / "schemas")
        return 0
    matrix = "" if args.folder == Path() else f" --matrix {shlex.quote(str(args.folder / 'matrix.yaml'))}"
    if args.backend is None:
        files = _starter_files()
        # The starter has no backend of its own, so its pull requests change the example suite.
        change = b"'--source example=change/suites/example'"
        files[_GATE_WORKFLOW] = files[_GATE_WORKFLOW].replace(b"'--backend change'", change)
        _write_new(args.folder, files)
        say(f"next: nightrig run{matrix}")
        return 0
    from nightrig.config.new_profile import backend_files

    device, files = backend_files(args.backend, args.folder, say)
    files[_GATE_WORKFLOW] = _starter_files()[_GATE_WORKFLOW]
    if "matrix.yaml" in _write_new(args.folder, files):
        say(f"its jobs for this backend would be:\n{files['matrix.yaml'].decode().rstrip()}")
    say(f"next: nightrig doctor --device {device} --contract{matrix}")
    return 0


def _write_new(folder: Path, files: dict[str, bytes]) -> list[str]:
    """Writes the files and the nightly workflow, but replaces none. Returns the names that it kept."""
    kept = []
    for name, text in (files | {_WORKFLOW: (paths.builtin_folder() / _WORKFLOW).read_bytes()}).items():
        target = folder / name
        if target.exists() or target.is_symlink():
            say(f"kept {target}, which was already there")
            kept.append(name)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(text)
            say(f"wrote {target}")
    return kept


def _write_schemas(folder: Path) -> None:
    from nightrig.config.schema import FILES, schema_of
    from nightrig.report.json_schema import run_schema
    from nightrig.values.base import encode, write_atomically

    for name, schema in ({name: schema_of(name) for name in FILES} | {"run": run_schema()}).items():
        write_atomically(folder / f"{name}.schema.json", encode(schema))
        say(f"wrote {folder / name}.schema.json")


def _starter_files() -> dict[str, bytes]:
    """Returns the starter files by name. Python files are stored as .txt, so that tools skip them."""
    starter = paths.PACKAGE / "starter"
    files = sorted(file for file in starter.rglob("*") if file.is_file())
    return {file.relative_to(starter).as_posix().removesuffix(".txt"): file.read_bytes() for file in files}
