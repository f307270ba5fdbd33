"""`nightrig open` shows the site or a run's report in a browser, also from a private bucket."""

import argparse
import os
import sys

from nightrig.cli import arguments
from nightrig.errors import ExitCode

EXAMPLES = """
nightrig open
nightrig open latest --store s3://ci/nightly
nightrig open artifact.zip --port 8000 --no-browser
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", nargs="?", default="", metavar="RUN", help=f"{arguments.RUN_HELP}; default: the store's site")
    add("--port", type=_port, default=0, metavar="N", help="on 127.0.0.1; default: any free one")
    add("--no-browser", action="store_true", help="only print the address")
    arguments.add_matrix(parser)
    arguments.add_store(parser)


def main(args: argparse.Namespace) -> int:
    import webbrowser

    from nightrig.concurrency import in_background, on_signals
    from nightrig.config.project import Project
    from nightrig.flow.viewer import Viewer, find_shown

    shown = find_shown(args.run, Project.find(args.matrix).host(), args.store, arguments.say)
    with Viewer(shown, args.port) as viewer, on_signals() as stop:
        in_background(viewer.serve_forever)
        arguments.say(f"showing {shown.store.url} until Ctrl-C, at this address:")
        print(viewer.url, flush=True)
        if "SSH_CONNECTION" in os.environ:
            port = viewer.server_address[1]
            arguments.say(f"to reach it from your own machine: ssh -N -L {port}:127.0.0.1:{port} HOST")
        if _has_browser() and not args.no_browser:
            in_background(lambda: webbrowser.open(viewer.url))
        stop.wait()
        viewer.shutdown()
    return ExitCode.PASS


def _has_browser() -> bool:
    """Returns False on a host with no screen, where a text browser would take over the terminal."""
    return sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, which is a number up to 65535")
    return int(text)
