"""The steps before the tests: the suite's set-up commands, and proof that the device works."""

from __future__ import annotations

from nightrig.agent import process_tree
from nightrig.agent.context import AttemptContext, CheckFailed, DeviceLost
from nightrig.agent.process import Message, ProcessExit
from nightrig.agent.text import last_line

_TOOLKIT_LIMIT = 60
_DEVICE_LIMIT = 300


def run_setup(context: AttemptContext) -> None:
    for script in context.order.setup:
        context.output.say(f"--- setup: {script}")
        with context.shell(script) as process:
            ending = process.wait(context.deadline)
            if ending.timed_out or ending.signal:
                death = context.crashes.examine(process, ending, "")
                raise CheckFailed("setup", f"`{script}` ended with {death.cause}", death.output, death.crash)
            output = context.output.cut()
            if ending.code:
                raise CheckFailed(
                    "setup", f"`{script}` exited with {ending.code}: {last_line(output)}", output
                )
            context.services = process_tree.descendants()


def toolkit_version(context: AttemptContext) -> str:
    if not context.order.toolkit:
        return ""
    with context.shell(context.order.toolkit) as process:
        ending = process.wait(context.limit(_TOOLKIT_LIMIT))
        version = last_line(context.output.cut())
    return version if ending.clean else ""


def require_device(context: AttemptContext) -> None:
    """Proves that a fresh process can load the backend and compute a right value on the device.

    Raises `CheckFailed` if the backend does not load, and `DeviceLost` if the device does not work.
    """
    order = context.order
    if not context.device.expected or context.out_of_time():
        return
    context.output.say(f"--- checking {order.device} in a fresh process")
    last: Message = {"kind": "started", "problem": ""}
    with context.runner("check") as process:
        deadline = context.limit(order.timeout["startup"])
        while not isinstance(step := process.next(deadline), ProcessExit):
            last = step
            deadline = context.limit(min(order.timeout["startup"], _DEVICE_LIMIT))
        problem = last["problem"]
        if problem or (last["kind"] == "checked" and step.clean):
            output, crash = context.output.cut(), ""
        else:
            found = context.crashes.examine(process, step, "")
            problem, output, crash = f"the check ended with {found.cause}", found.output, found.crash
    if not problem:
        context.device_works(last["name"], last["observable"])
    elif last["kind"] == ("checked" if last["problem"] else "loaded"):
        raise DeviceLost(f"{order.device} does not work in a fresh process: {problem}")
    else:
        message = f"{order.backend or 'torch'} does not load: {problem}"
        raise CheckFailed("backend-import", message, output, crash)
