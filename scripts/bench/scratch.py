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
    """Yields a folder with these files. Its jobs take torch from pip's own index or wheelhouses."""
    with tempfile.TemporaryDirectory(prefix="bench-") as name:
        if isinstance(matrix := files.get("matrix.yaml"), dict):
            indexes = dict.fromkeys(("nightly", "release"), Path(name, "no-index").as_uri())
            files = files | {"matrix.yaml": {"indexes": indexes} | matrix}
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


def job_python(folder: Path, suite: str) -> Path:
    """Runs the project's only job in the local runtime, and returns the interpreter of its environment."""
    file, answer = folder / f"pipelines/{suite}.yaml", folder / "python.txt"
    settings = file.read_text()
    file.write_text(json.dumps(json.loads(settings) | {"setup": [f"command -v python >{answer}"]}))
    nightrig("run", "--runtime", "local", cwd=folder)
    file.write_text(settings)
    return Path(answer.read_text().strip())
