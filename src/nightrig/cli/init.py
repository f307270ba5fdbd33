"""Implements `nightrig init`, which writes the files that a new project starts from."""

import argparse
from pathlib import Path

from nightrig import paths
from nightrig.cli.arguments import say
from nightrig.errors import ConfigError

EXAMPLES = """
nightrig init && nightrig run
nightrig init ci/nightly
"""

_WORKFLOW = ".github/workflows/nightly.yml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: the current one")
    parser.add_argument("--schemas", action="store_true", help="write only schemas/*.json, for editors")


def main(args: argparse.Namespace) -> int:
    if args.folder.is_file():
        raise ConfigError(f"{args.folder} is a file: name a folder, or none for the current one")
    if args.schemas:
        _write_schemas(args.folder / "schemas")
        return 0
    for name, text in _files().items():
        target = args.folder / name
        if target.exists() or target.is_symlink():
            say(f"kept {target}, which was already there")
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(text)
            say(f"wrote {target}")
    say("next: nightrig run" + ("" if args.folder == Path() else f" --matrix {args.folder / 'matrix.yaml'}"))
    return 0


def _write_schemas(folder: Path) -> None:
    from nightrig.config.schema import FILES, schema_of
    from nightrig.values.base import encode, write_atomically

    for name in FILES:
        write_atomically(folder / f"{name}.schema.json", encode(schema_of(name)))
        say(f"wrote {folder / name}.schema.json")


def _files() -> dict[str, bytes]:
    """Returns the starter files by name. Python files are stored as .txt, so that tools skip them."""
    starter = paths.PACKAGE / "starter"
    files = sorted(file for file in starter.rglob("*") if file.is_file())
    own = {file.relative_to(starter).as_posix().removesuffix(".txt"): file.read_bytes() for file in files}
    return own | {_WORKFLOW: (paths.builtin_folder() / _WORKFLOW).read_bytes()}
