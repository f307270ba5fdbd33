"""`python __main__.py SETTINGS [ARGUMENT...]` starts one runner."""

import os
import sys


def main() -> int:
    import json

    from nightrig.agent.runners.channel import connect

    with open(sys.argv[1], encoding="utf-8") as file:
        settings = json.load(file)
    sys.argv[:2] = [settings["task"]]
    channel = connect(settings)
    if settings["task"] == "check":
        from nightrig.agent.runners.device import report_check

        return report_check(channel.send)
    if settings["task"] == "pytest":
        from nightrig.agent.runners.pytest_runner import run
    else:
        from nightrig.agent.runners.unittest_runner import run
    return run(settings, channel)


if __name__ == "__main__":
    # As with the `pytest` executable, neither this folder nor the working directory is importable.
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    sys.exit(main())
