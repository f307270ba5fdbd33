"""Takes docs/report.png from a run folder: `python scripts/screenshot.py RUN`."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.browser import chromium  # noqa: E402

with chromium("chromium") as page:
    page.call("Emulation.setScrollbarsHidden", hidden=True)
    page.open(Path(sys.argv[1], "report.html").absolute(), width=1240, height=1000)
    (ROOT / "docs" / "report.png").write_bytes(page.screenshot())
