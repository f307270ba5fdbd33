"""Takes docs/report.png from a run folder: `python scripts/screenshot.py RUN`."""

import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from nightrig.report import write_reports
from nightrig.values.base import decode
from nightrig.values.result import RunResult
from support.browser import chromium

source = Path(sys.argv[1], "run.json")
run = decode(source.read_bytes(), RunResult, source)
with tempfile.TemporaryDirectory() as folder, chromium("chromium") as page:
    write_reports(replace(run, location=f"runs/{run.id}"), Path(folder))
    page.call("Emulation.setScrollbarsHidden", hidden=True)
    page.open(Path(folder, "report.html"), width=1240, height=915)
    (Path(__file__).parents[1] / "docs" / "report.png").write_bytes(page.screenshot())
