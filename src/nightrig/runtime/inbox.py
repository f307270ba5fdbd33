"""Writes an attempt's input folder."""

import compileall
import functools
import shutil
from pathlib import Path

from nightrig.paths import PACKAGE
from nightrig.values.attempt import Order
from nightrig.values.base import encode

PACKAGES = ("agent", "parity")


@functools.cache
def _compile() -> None:
    """Copies keep their times, so this bytecode serves every job whose Python is the orchestrator's."""
    for name in PACKAGES:
        compileall.compile_dir(PACKAGE / name, quiet=2)


def fill_inbox(folder: Path, order: Order) -> None:
    _compile()
    library = folder / "lib" / "nightrig"
    library.mkdir(parents=True, exist_ok=True)
    shutil.copy2(PACKAGE / "__init__.py", library)
    for name in PACKAGES:
        shutil.copytree(PACKAGE / name, library / name, dirs_exist_ok=True)
    (folder / "order.json").write_bytes(encode(order))
