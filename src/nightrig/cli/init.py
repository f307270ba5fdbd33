import argparse
from pathlib import Path

from nightrig import places
from nightrig.cli.arguments import say

EXAMPLES = """
nightrig init && nightrig run
nightrig init ci/nightly
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path(), help="default: the current one")


def main(args: argparse.Namespace) -> int:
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


def _files() -> dict[str, bytes]:
    """A starter's Python files end in .txt, so that no tool takes them for part of nightrig."""
    starter = places.PACKAGE / "starter"
    files = sorted(file for file in starter.rglob("*") if file.is_file())
    return {file.relative_to(starter).as_posix().removesuffix(".txt"): file.read_bytes() for file in files}
