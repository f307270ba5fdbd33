"""Runs the benchmarks of this folder one after another: all of them, or those named."""

import subprocess
import sys
from pathlib import Path

from measure import HEADER

FOLDER = Path(__file__).parent
NAMES = sorted(file.stem for file in FOLDER.glob("[!_]*.py") if file.stem not in ("measure", "scratch"))

if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"no benchmark {unknown.pop()!r}; choose from: {', '.join(NAMES)}")
print(HEADER, flush=True)
broken = [name for name in sys.argv[1:] or NAMES if subprocess.call([sys.executable, FOLDER / f"{name}.py"])]
sys.exit(f"these did not run to their end: {', '.join(broken)}" if broken else 0)
