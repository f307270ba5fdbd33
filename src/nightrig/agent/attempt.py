"""Runs one attempt from start to end: set-up, the tests, and the closing events."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from nightrig.agent import preflight, process_tree
from nightrig.agent.commands import run_commands
from nightrig.agent.context import AttemptContext, CheckFailed, DeviceLost
from nightrig.agent.events import Events
from nightrig.agent.supervisor import run_suite

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CANCELLED = 130
_INFRASTRUCTURE = 3
_LARGEST_TABLE = 16 << 20
_CRASH_SCRIPT_SECONDS = 300


class _Cancelled(BaseException):
    """The agent was asked to stop."""


def main(inbox: Path, outbox: Path) -> int:
    """Runs the attempt. Returns 0 if the agent got to its end, whatever became of the tests."""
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


def _attempt(context: AttemptContext) -> None:
    try:
        _prepare(context)
        if context.order.interactive:
            from nightrig.agent.interactive import hand_over

            hand_over(context)
        else:
            context.output.searches.append(context.expected)
            _run_tests(context)
            preflight.require_torch(context, "after the tests")
            _write_crash_scripts(context)
            if context.device.after_last_use:
                # A chip can vanish without a crash. Suites then skip, or fall back to the CPU and pass.
                preflight.require_device(context)
    except CheckFailed as failure:
        context.record_check(failure)
    except DeviceLost as failure:
        context.events.write("infrastructure", message=str(failure), tests=context.device.after_last_use)
        context.tell(failure)
    process_tree.kill()
    context.output.cut()
    _write_tables(context)
    context.events.write("end", faults=context.events.faults, **context.met())


def _prepare(context: AttemptContext) -> None:
    order = context.order
    if order.interactive == "core":
        return
    facts = {"python": sys.version.split()[0]}
    try:
        if not context.cwd.is_dir():
            raise CheckFailed("cwd", f"the source has no folder {order.cwd}: correct the suite's `cwd`")
        preflight.require_torch(context, "before the tests")
        if order.setup:
            preflight.run_setup(context)
            preflight.require_torch(context, "after set-up")
        facts["toolkit"] = preflight.toolkit_version(context)
    except CheckFailed as failure:
        if order.interactive != "shell" or not context.cwd.is_dir():
            raise
        context.tell(failure)  # The shell still opens, so that the user can find the cause.
    finally:
        installed = preflight.installed_packages(context)
        facts["torch"] = installed.get("torch", "")
        known = {name: fact for name, fact in facts.items() if fact}
        context.events.write("facts", facts=known, packages=installed)


def _run_tests(context: AttemptContext) -> None:
    order = context.order
    if order.commands is not None:
        preflight.require_device(context)
        run_commands(context, order.commands)
    elif order.unittest is not None:
        run_suite(context, "unittest", order.unittest)
    else:
        run_suite(context, "pytest", order.pytest or [])


def _write_crash_scripts(context: AttemptContext) -> None:
    """Has the parity checks make a script from each note that a dying process of theirs left behind."""
    if context.out_of_time() or not any(context.artifacts.glob("parity-crash-*.table.json")):
        return
    context.output.say("--- writing scripts for the parity samples that crashed")
    command = shlex.join([sys.executable, "-m", "nightrig.parity.checks", str(context.artifacts)])
    with context.shell(command) as process:
        process.wait(context.limit(_CRASH_SCRIPT_SECONDS))


def _stop_when_asked() -> None:
    """Cancels the attempt on a signal, or when the orchestrator closes the pipe NIGHTRIG_LIFELINE."""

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


def _write_tables(context: AttemptContext) -> None:
    """Writes an event for each `*.table.json` among the artifacts."""
    for path in sorted(context.artifacts.glob("*.table.json")):
        try:
            table = _read_table(path)
        except (OSError, ValueError, RecursionError) as error:
            context.output.say(f"--- {path.name} is left out of the summary: {error}")
        else:
            context.events.write("table", **table)


def _read_table(path: Path) -> dict[str, object]:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > _LARGEST_TABLE:
        raise ValueError(f"it must be a plain file of at most {_LARGEST_TABLE >> 20} MiB")
    table = json.loads(path.read_bytes())
    if not isinstance(table, dict) or not isinstance(table.get("rows"), list):
        raise ValueError("it must be an object with `title`, `columns` and `rows`")
    title, columns, rows = table.get("title"), table.get("columns"), table["rows"]
    for cells in ([title], columns, *rows):
        if not isinstance(cells, list) or not all(isinstance(cell, str) for cell in cells):
            raise ValueError("its title and every cell must be strings")
    return {"title": title, "columns": columns, "rows": rows}
