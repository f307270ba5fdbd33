"""Tries each line of a backend's contract, for `nightrig doctor`. It runs as a set-up command of a job.

It writes a table of findings after each step, so a crash keeps the findings that came before it.
"""

from __future__ import annotations

import json
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nightrig.agent import contract
from nightrig.agent.runners.device import DEVICE, check_loaded_device, load_backend
from nightrig.agent.runners.outcomes import error_summary

_RARE_OPERATORS = (
    "i0",
    "special_airy_ai",
    "special_spherical_bessel_j0",
    "special_scaled_modified_bessel_k0",
)
"""Few backends have a kernel for all of these, so one of them shows what happens when a kernel is missing."""


class _Finding(NamedTuple):
    line: str
    state: str
    detail: str
    fix: str = ""


def _findings() -> Iterator[_Finding]:
    backend = contract.current()
    if problem := load_backend():
        fix = "Correct contract.load or backend.module, or add a missing package to `install`."
        yield _Finding("load", "problem", problem, fix)
        return
    torch = backend.load()
    yield _Finding("load", "ok", f"`{backend.load_code or 'import torch'}` loads the backend")

    status = check_loaded_device()
    if status.problem:
        yield _Finding("type", "problem", textwrap.shorten(status.problem, 200), _advice_for_device(torch))
        return
    yield _Finding("type", "ok", f"a sum on {DEVICE} is right")

    try:
        backend.synchronize(DEVICE)
    except Exception as error:
        state = "problem" if "synchronize" in backend.terms else "warning"
        yield _Finding("synchronize", state, str(error), "`parity speed` needs it to time the device.")
    else:
        yield _Finding("synchronize", "ok", "it returns without an error")

    key = backend.use_key
    if status.observable:
        yield _Finding(key or "use", "ok", "a new tensor on the device is noticed")
    else:
        detail = status.detector_problem or "a new tensor on the device is not noticed"
        fix = "Set contract.use_counter or use_function, so that a suite that stays on the CPU cannot pass."
        yield _Finding(key or "use", "problem" if key else "warning", detail, fix)

    try:
        yield _missing_kernel(backend, torch)
    except contract.ContractError as error:
        yield _Finding("fallback_counts", "problem", str(error), "Correct that expression.")


def _advice_for_device(torch: Any) -> str:
    registered = getattr(getattr(torch, "_C", None), "_get_privateuse1_backend_name", lambda: DEVICE)()
    if registered not in (DEVICE, "privateuseone"):
        return f"The backend calls its device {registered}: set `type: {registered}`."
    return (
        "If the backend needs a call after its import, add it to contract.load. Also check `type` and `env`."
    )


def _missing_kernel(backend: contract.BackendContract, torch: Any) -> _Finding:
    """Calls operators that the backend probably lacks, and says whether the contract recognizes that."""
    for name in _RARE_OPERATORS:
        before = backend.fallback_counts()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                getattr(torch.ops.aten, name).default(torch.ones(2, device=DEVICE)).cpu()
            except Exception as error:
                if backend.is_unsupported(error):
                    return _Finding("unsupported", "ok", f"aten::{name} is recognized as unsupported")
                fix = "If this means that the operator is missing, match it with contract.unsupported."
                return _Finding("unsupported", "warning", f"aten::{name}: {error_summary(error)}", fix)
        messages = "\n".join(str(each.message) for each in caught)
        if backend.fallbacks_since(before):
            return _Finding("fallback_counts", "ok", f"aten::{name} is recognized as a CPU fallback")
        if backend.fallbacks_in(messages):
            return _Finding("fallback_warning", "ok", f"aten::{name} is recognized as a CPU fallback")
        if name in messages:
            fix = "If this reports a CPU fallback, match it with contract.fallback_warning."
            return _Finding("fallback_warning", "warning", f"aten::{name} warns: {messages[:300]}", fix)
    detail = f"{len(_RARE_OPERATORS)} rarely implemented operators ran, and none was seen to fall back"
    fix = "If the backend falls back to the CPU in silence, set contract.fallback_counts."
    return _Finding("fallback", "warning", detail, fix)


def main() -> int:
    """Writes the table. Returns 1 if a finding is a problem, which ends the attempt."""
    path = Path(os.environ["NIGHTRIG_ARTIFACTS"], "contract.table.json")
    rows: list[_Finding] = []
    for finding in _findings():
        rows.append(finding)
        path.write_text(json.dumps({"title": "contract", "columns": _Finding._fields, "rows": rows}))
    return any(finding.state == "problem" for finding in rows)


if __name__ == "__main__":
    sys.exit(main())
