"""Finds nightrig's cache, settings and built-in files on this host."""

import os
from pathlib import Path

PACKAGE = Path(__file__).parent


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("NIGHTRIG_CACHE") or platformdirs.user_cache_path("nightrig")).absolute()


def config_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("NIGHTRIG_CONFIG") or platformdirs.user_config_path("nightrig"))


def builtin_folder() -> Path:
    """Returns the folder with the shipped `pipelines/`, `images/` and `backends/`."""
    packaged = PACKAGE / "builtin"
    return packaged if packaged.is_dir() else PACKAGE.parent.parent
