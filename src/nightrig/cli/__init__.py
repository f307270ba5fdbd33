"""Parses the command line. Each command is a module here, which is imported only when it is used."""

import argparse
import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from nightrig import __version__
from nightrig.errors import ExitCode, NightrigError

COMMANDS = {
    "run": "run the matrix's jobs for this host's device",
    "plan": "list the jobs; resolve and save them for `run --plan`",
    "build": "build a plan's wheels once, and put them in the store",
    "report": "merge, judge and publish run folders and JUnit files",
    "open": "show the site or a report in a browser, also from a private bucket",
    "diff": "compare two runs or two jobs; exit 1 if the second is worse",
    "name": "keep a run under a name, such as a release's",
    "repro": "run a recorded job or test again, exactly",
    "explain": "find the faulty operator, or another cause, of a failed test",
    "bisect": "find the nightly, dependency or commit that broke a test",
    "debug": "open a crash's core in gdb, in its job's environment",
    "baseline": "update, check, import and export lists of known failures",
    "history": "show a job's nights, or a test's first bad night and flake rate",
    "parity": "check operators against the CPU; record and replay a model",
    "init": "write a matrix, a suite and a workflow to start from",
    "doctor": "check this host, and say how to fix what is missing",
    "clean": "remove orphans, and old images, environments and runs; or a store's old runs",
}

_EPILOG = """\
examples:
  nightrig init && nightrig run
  nightrig COMMAND --help

exit codes: 0 pass, 1 tests failed, 2 bad usage or configuration, 3 infrastructure, 130 cancelled"""


def build_parser(command: str | None) -> argparse.ArgumentParser:
    """Returns the parser. Only `command` gets its arguments, so that no other module is imported."""
    plain = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="nightrig",
        description="Runs PyTorch ecosystem test suites on an accelerator, and says what broke.",
        epilog=_EPILOG,
        formatter_class=plain,
    )
    parser.add_argument("--version", action="version", version=f"nightrig {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        # No abbreviations: a script that used one would break when a flag is added.
        own = commands.add_parser(
            name, help=summary, description=summary, formatter_class=plain, allow_abbrev=False
        )
        if name == command:
            module = importlib.import_module(f"nightrig.cli.{name}")
            lines = module.EXAMPLES.strip().removeprefix("examples:").strip().splitlines()
            own.epilog = "examples:\n" + "\n".join(f"  {line.strip()}" for line in lines)
            own.set_defaults(main=module.main)
            module.add_arguments(own)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    _collect_garbage_less_often()
    words = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    args = build_parser(words[0]).parse_args(words)
    code = _run(args)
    if code == ExitCode.CANCELLED:
        os._exit(code)  # An orderly exit would wait for the threads of abandoned downloads and uploads.
    return code


def _collect_garbage_less_often() -> None:
    """Saves about a tenth of a short command's time. Few of nightrig's objects form cycles."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # Python would search all objects for cycles as it exits.


def _run(args: argparse.Namespace) -> int:
    try:
        code = int(args.main(args))
        sys.stdout.flush()
        return code
    except NightrigError as error:
        return _fail(str(error), error.exit_code)
    except KeyboardInterrupt:
        return _fail("cancelled", ExitCode.CANCELLED)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # As if by SIGPIPE.
    except OSError as error:
        return _fail(str(error), ExitCode.INFRASTRUCTURE)
    except Exception:  # Python's own exit code for this, 1, would read as failed tests.
        import traceback

        return _fail(f"a bug in nightrig:\n{traceback.format_exc()}", ExitCode.INFRASTRUCTURE)


def _fail(message: str, code: ExitCode) -> int:
    from nightrig.report.text import plain

    print(f"nightrig: {plain(message)}", file=sys.stderr)
    return int(code)
