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
with tempfile.TemporaryDirectory() as name, chromium("chromium") as page:
    # The picture must not show this host's paths. The page finds the sizes of cores through the link.
    folder = Path(name, run.id)
    folder.mkdir()
    (folder / "jobs").symlink_to(source.resolve().with_name("jobs"))
    write_reports(replace(run, location=f"runs/{run.id}"), folder)
    page.call("Emulation.setScrollbarsHidden", hidden=True)
    page.open(folder / "report.html", width=1240, height=1095)
    (Path(__file__).parents[1] / "docs" / "report.png").write_bytes(page.screenshot())
