"""The steps before the tests: the suite's set-up commands, and proof that the device works."""

from __future__ import annotations

from nightrig.agent import process_tree
from nightrig.agent.context import AttemptContext, CheckFailed, DeviceLost
from nightrig.agent.process import ProcessExit
from nightrig.agent.text import last_line

_TOOLKIT_LIMIT = 60
_DEVICE_LIMIT = 300


def run_setup(job: AttemptContext) -> None:
    for script in job.order.setup:
        job.output.say(f"--- setup: {script}")
        with job.shell(script) as process:
            ending = process.wait(job.deadline)
            if ending.timed_out or ending.signal:
                death = job.crashes.examine(process, ending, "")
                raise CheckFailed("setup", f"`{script}` ended with {death.cause}", death.output, death.crash)
            output = job.output.cut()
            if ending.code:
                raise CheckFailed(
                    "setup", f"`{script}` exited with {ending.code}: {last_line(output)}", output
                )
            job.services = process_tree.descendants()


def toolkit_version(job: AttemptContext) -> str:
    if not job.order.toolkit:
        return ""
    with job.shell(job.order.toolkit) as process:
        ending = process.wait(job.limit(_TOOLKIT_LIMIT))
        version = last_line(job.output.cut())
    return version if ending.clean else ""


def require_device(job: AttemptContext, *, children: bool = False) -> str:
    """A fresh process must load the backend and compute a right value. Gives the device's name."""
    order = job.order
    if order.device == "cpu" or not order.torch:
        return ""
    job.output.say(f"--- checking {order.device} in a fresh process")
    stage, problem, name = "import", "", ""
    with job.runner("preflight", children=children) as process:
        deadline = job.limit(order.timeout["startup"])
        while not isinstance(step := process.next(deadline), ProcessExit):
            stage, problem, name = step["stage"], step["problem"], step["name"]
            deadline = job.limit(min(order.timeout["startup"], _DEVICE_LIMIT))
        if problem or (stage == "done" and step.clean):
            output, crash = job.output.cut(), ""
        else:
            death = job.crashes.examine(process, step, "")
            problem, output, crash = f"the check ended with {death.cause}", death.output, death.crash
    if problem and stage == "device":
        raise DeviceLost(f"{order.device} does not work in a fresh process: {problem}")
    if problem:
        raise CheckFailed(
            "backend-import", f"{order.backend or 'torch'} does not load: {problem}", output, crash
        )
    return name
