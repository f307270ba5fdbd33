"""Python imports this as it starts, because the folder leads the job's PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys

import nightrig_startup  # type: ignore[import-not-found]


def _run_hidden_sitecustomize() -> None:
    """The environment's own, or the suite's, which this file stands in front of."""
    others = [entry for entry in sys.path if not os.path.exists(os.path.join(entry, "nightrig_startup.py"))]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


nightrig_startup.install()
_run_hidden_sitecustomize()
