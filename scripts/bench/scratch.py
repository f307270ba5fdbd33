"""A throw-away project that the benchmarks run the real command on."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def project(files: dict[str, object]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        write_files(Path(name), files)
        yield Path(name)


def write_files(folder: Path, files: dict[str, object]) -> None:
    """Writes each file below the folder. Values that are not text are written as JSON, which is YAML too."""
    for path, content in files.items():
        file = folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))


def quietly(*command: object, cwd: Path) -> str:
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command} exited {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def nightrig(*words: object, cwd: Path) -> str:
    return quietly(sys.executable, "-m", "nightrig", *words, cwd=cwd)
