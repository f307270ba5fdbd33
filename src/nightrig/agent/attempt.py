"""An attempt from start to end."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from nightrig.agent import packages, preflight, process_tree
from nightrig.agent.commands import run_commands
from nightrig.agent.context import AttemptContext, CheckFailed, DeviceLost
from nightrig.agent.events import Events
from nightrig.agent.supervisor import run_suite

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CANCELLED = 130
_INFRASTRUCTURE = 3


class _Cancelled(BaseException):
    pass


def main(inbox: Path, outbox: Path) -> int:
    process_tree.adopt_orphans()
    outbox.mkdir(parents=True, exist_ok=True)
    events = Events(outbox / "events.jsonl")
    scratch = Path(tempfile.mkdtemp(prefix="nightrig-agent-"))
    try:
        _stop_when_asked()
        _attempt(AttemptContext(inbox, outbox, scratch, events))
        return 0
    except _Cancelled:
        return _CANCELLED
    except OSError as error:
        message = f"the agent cannot go on: {error}"
        print(message, file=sys.stderr)
        with contextlib.suppress(OSError):
            events.write("infrastructure", message=message)
        return _INFRASTRUCTURE
    finally:
        _ignore_stop_signals()
        process_tree.kill()
        shutil.rmtree(scratch, ignore_errors=True)


def _attempt(job: AttemptContext) -> None:
    try:
        _prepare(job)
        if job.order.interactive:
            from nightrig.agent.interactive import hand_over

            hand_over(job)
        else:
            job.output.searches.append(job.expected)
            _run_tests(job)
            packages.require_torch(job, "after the tests")
    except CheckFailed as failure:
        job.record_check(failure)
    except DeviceLost as failure:
        job.events.write("infrastructure", message=str(failure))
        job.tell(failure)
    process_tree.kill()
    job.output.cut()
    write_tables(job)
    job.events.write("end", faults=job.events.faults, **job.met())


def _prepare(job: AttemptContext) -> None:
    order = job.order
    if order.interactive == "core":
        return
    facts = {"python": sys.version.split()[0]}
    try:
        if not job.cwd.is_dir():
            raise CheckFailed("cwd", f"the source has no folder {order.cwd}: correct the suite's `cwd`")
        packages.require_torch(job, "before the tests")
        if order.setup:
            preflight.run_setup(job)
            packages.require_torch(job, "after set-up")
            job.process_log.forget_device()
        facts["toolkit"] = preflight.toolkit_version(job)
        if not order.interactive:
            facts["device_name"] = preflight.require_device(job, children=True)
    except CheckFailed as failure:
        if order.interactive != "shell" or not job.cwd.is_dir():
            raise
        job.tell(failure)  # the shell is the place to find out why
    finally:
        installed = packages.installed(job)
        facts["torch"] = installed.get("torch", "")
        job.events.write(
            "facts", facts={name: fact for name, fact in facts.items() if fact}, packages=installed
        )


def _run_tests(job: AttemptContext) -> None:
    order = job.order
    if order.commands is not None:
        run_commands(job, order.commands)
    elif order.unittest is not None:
        run_suite(job, "unittest", order.unittest)
    else:
        run_suite(job, "pytest", order.pytest or [])


def _stop_when_asked() -> None:
    def cancel(*_: object) -> None:
        _ignore_stop_signals()
        raise _Cancelled

    def watch(lifeline: int) -> None:
        while os.read(lifeline, 1):
            pass
        signal.pthread_kill(main_thread, signal.SIGTERM)

    main_thread = threading.get_ident()
    for number in _STOP_SIGNALS:
        signal.signal(number, cancel)
    if "NIGHTRIG_LIFELINE" in os.environ:
        threading.Thread(target=watch, args=[int(os.environ["NIGHTRIG_LIFELINE"])], daemon=True).start()


def _ignore_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)


_LARGEST = 16 << 20


def write_tables(job: AttemptContext) -> None:
    for path in sorted(job.artifacts.glob("*.table.json")):
        try:
            table = _read(path)
        except (OSError, ValueError, RecursionError) as error:
            job.output.say(f"--- {path.name} is left out of the summary: {error}")
        else:
            job.events.write("table", **table)


def _read(path: Path) -> dict[str, object]:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST:
        raise ValueError(f"it must be a plain file of at most {_LARGEST >> 20} MiB")
    table = json.loads(path.read_bytes())
    if not isinstance(table, dict) or not isinstance(table.get("rows"), list):
        raise ValueError("it must be an object with `title`, `columns` and `rows`")
    title, columns, rows = table.get("title"), table.get("columns"), table["rows"]
    for cells in ([title], columns, *rows):
        if not isinstance(cells, list) or not all(isinstance(cell, str) for cell in cells):
            raise ValueError("its title and every cell must be strings")
    return {"title": title, "columns": columns, "rows": rows}
