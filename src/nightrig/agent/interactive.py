"""Hands the terminal to the user, inside the job: a shell, pdb or gdb."""

from __future__ import annotations

import shlex
import shutil
import signal
import subprocess
import sys

from nightrig.agent.commands import command_of
from nightrig.agent.context import AttemptContext, CheckFailed


def hand_over(context: AttemptContext) -> None:
    """Runs the program that the order asks for on the user's terminal, and waits until it ends."""
    mode = context.order.interactive
    if mode in ("gdb", "core") and not shutil.which("gdb", path=context.env.get("PATH")):
        raise CheckFailed("gdb", "gdb is not installed here: install it, or add gdb to the suite's `system`")
    if mode == "core":
        command = ["gdb", "-q", sys.executable, str(context.inbox / "core")]
    elif mode == "shell":
        command = _shell(context)
    elif mode == "gdb":
        follow = ["-ex", "set follow-fork-mode child"] if context.order.commands is not None else []
        command = ["gdb", "-q", *follow, "-ex", "run", "--args", *_test_command(context)]
    else:
        command = _test_command(context)
    # Ctrl-C is for the debugger. Unlike SIG_IGN, a handler is not inherited.
    signal.signal(signal.SIGINT, lambda *_: None)
    subprocess.run(command, cwd=context.cwd, env=context.env)


def _test_command(context: AttemptContext) -> list[str]:
    """Returns the command that runs the selected tests without a supervisor."""
    order, only = context.order, context.order.selection["only"]
    if order.commands is not None:
        names = order.commands if only is None else dict.fromkeys(command_of(t, order.commands) for t in only)
        scripts = [order.commands[name]["run"] for name in names if name in order.commands]
        script = scripts[0] if len(scripts) == 1 else "\n".join(f"({script}\n)" for script in scripts)
        return ["bash", "-e", "-o", "pipefail", "-c", script]
    task, arguments = ("pytest", order.pytest) if order.pytest is not None else ("unittest", order.unittest)
    files = None if only is None else [test.partition("::")[0] for test in only]
    runner = context.runner_command(task, files=files, excluded=[], selection=order.selection)
    if order.interactive == "pdb":
        runner.append("--pdb")
    return [*runner, *(arguments or ())]


def _shell(context: AttemptContext) -> list[str]:
    command = shlex.join(_test_command(context))
    startup = context.scratch / "bashrc"
    startup.write_text(f"PS1='nightrig:\\W\\$ '\nunset HISTFILE\nhistory -s {shlex.quote(command)}\n")
    print(f"You are in the job. This runs its selected tests (press Up for it):\n\n  {command}\n", flush=True)
    return ["bash", "--rcfile", str(startup), "-i"]
