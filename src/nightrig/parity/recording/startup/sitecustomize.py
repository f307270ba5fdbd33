"""Starts the recorder once torch is imported. `parity record` puts this folder first on PYTHONPATH."""

import importlib.machinery
import importlib.util
import os
import sys
import types
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))


def start_recorder() -> None:
    """Loads the recorder by its path, because nightrig may not be installed in this interpreter."""
    path = os.path.join(os.path.dirname(HERE), "recorder.py")
    recorder = types.ModuleType("_nightrig_recorder")
    recorder.__file__ = path
    sys.modules[recorder.__name__] = recorder
    importlib.machinery.SourceFileLoader(recorder.__name__, path).exec_module(recorder)
    recorder.start()


class TorchFinder:
    """Finds torch as the other finders would, with a loader that starts the recorder after it."""

    def find_spec(self, name: str, path: None = None, target: None = None) -> object:
        if name != "torch":
            return None
        others = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not FINDER)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_record(module: types.ModuleType) -> None:
                load(module)
                sys.meta_path.remove(FINDER)
                start_recorder()

            spec.loader.exec_module = load_and_record  # type: ignore[method-assign]
        return spec


def run_shadowed_sitecustomize() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


FINDER: Any = TorchFinder()
if "NIGHTRIG_RECORDING" in os.environ:
    sys.meta_path.insert(0, FINDER)
run_shadowed_sitecustomize()
