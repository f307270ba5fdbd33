"""Writes the file of `report --relay`: the inputs with which a workflow tells PyTorch's relay of a night."""

import json
from pathlib import Path

from nightrig.flow.run_folder import RunFolder
from nightrig.judge.nights import kind_of
from nightrig.report.relay import callbacks
from nightrig.values.base import Say, write_atomically
from nightrig.values.result import RunResult


def write_relay_inputs(run: RunResult, folder: RunFolder, file: Path, say: Say) -> None:
    """Writes a JSON list on one line, which a workflow can use as its matrix. It is empty for no night."""
    found = []
    if kind_of(folder.plan(), run) not in ("night", "selection"):
        say("nothing for PyTorch's relay: this run is not a whole night of unchanged code")
    else:
        locks = filter(None, (folder.readable_lock(job.id) for job in run.jobs))
        found = callbacks(run, {lock.job: lock.torch_commit for lock in locks})
        if not found:
            say("nothing for PyTorch's relay: no job has a nightly torch whose commit is known")
    write_atomically(file, f"{json.dumps(found)}\n".encode())
