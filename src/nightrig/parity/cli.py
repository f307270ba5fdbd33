"""The `parity` commands: check, record, replay and speed. Importing this needs only the standard library."""

import argparse
import importlib.metadata
import importlib.util
import math
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nightrig.parity import settings
from nightrig.parity.exits import (
    CannotCheckError,
    ParityError,
    ParityExitCode,
    UsageError,
    describe_exit,
    say,
)

if TYPE_CHECKING:
    import pytest

EXAMPLES = """
nightrig parity check --device npu --ops 'nn.functional.conv*'
nightrig parity record --out step -- python train.py
nightrig parity replay step --device npu --device-ids 0,1
nightrig parity speed --device npu --mode compile --against eager
"""

MAX_CHIPS = 256
CANCEL_SECONDS = 5
_FINISHED = 64
"""The checks' process adds this to its exit code, so that a backend's own call of `exit(0)` is not a pass."""
SELECTIONS = {
    "ops": "operators, as globs",
    "dtypes": "such as float32,bfloat16",
    "modes": "eager, compile or compile:BACKEND",
}
SPEED_SETTINGS = {
    "against": ("WHAT", "cpu (default), last, or a mode"),
    "mode": ("MODE", "eager (default), compile or compile:BACKEND"),
    "dtype": ("DTYPE", "float32 (default), float16 or bfloat16"),
    "only": ("GLOBS", "workloads to time"),
    "file": ("FILE", "a Python file of your own workloads"),
    "max-slowdown": ("PERCENT", "fail if a workload is this much slower, beyond noise"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    for summary, arguments, action in (
        ("check operators and modules against the CPU", check_arguments, check),
        ("record each distinct operator call of a program", record_arguments, record),
        ("check a recording, or msprobe's dump.json, on a device", replay_arguments, replay),
        ("time models and operators, and compare with a reference", speed_arguments, speed),
    ):
        subparser = actions.add_parser(action.__name__, help=summary, description=summary, allow_abbrev=False)
        subparser.set_defaults(action=action)
        if action is not record:
            subparser.add_argument("--device", type=device_name, help="such as npu (default: this host's)")
        arguments(subparser)


def main(args: argparse.Namespace) -> int:
    """Runs the action that the parsed arguments name, and returns its exit code."""
    try:
        return int(args.action(args))
    except ParityError as error:
        say(str(error))
        return error.exit_code


def run(argv: Sequence[str] | None = None) -> int:
    """Parses `argv` and runs the action. This is the entry point of `python -m nightrig.parity`."""
    parser = argparse.ArgumentParser(
        prog="python -m nightrig.parity",
        description="Checks that a torch device computes what the CPU does.",
        epilog="examples:"
        + EXAMPLES.replace("nightrig", "  python -m nightrig.parity").replace(" parity", ""),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_arguments(parser)
    try:
        return main(parser.parse_args(argv))
    except KeyboardInterrupt:
        say("cancelled")
        return ParityExitCode.CANCELLED
    except OSError as error:
        say(str(error))
    except Exception:  # Python would exit with 1, which here means that an operator is wrong.
        traceback.print_exc()
    return ParityExitCode.INFRASTRUCTURE


def check_arguments(parser: argparse.ArgumentParser) -> None:
    for name, meaning in SELECTIONS.items():
        parser.add_argument(f"--{name}", metavar="LIST", help=meaning)
    parser.add_argument("--out", metavar="DIR", type=Path, help="for the support table and reproducers")
    parser.add_argument("pytest", nargs="*", metavar="-- PYTEST_ARGS", help="passed to pytest")


def check(args: argparse.Namespace) -> ParityExitCode:
    require("torch", "numpy", "pytest", "expecttest", "hypothesis")
    if importlib.metadata.version("torch").startswith(("2.9.", "2.10.")):
        require("setuptools")  # OpInfo imports it in these versions.
    export({f"PARITY_{name.upper()}": getattr(args, name) for name in SELECTIONS} | {"ARTIFACTS": args.out})
    # The checks get a process of their own, so that this one can explain a crash.
    process = multiprocessing.get_context("spawn").Process(
        target=_check_and_exit, args=(args.device, args.pytest)
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        process.start()
        process.join()
    except KeyboardInterrupt:
        process.join(CANCEL_SECONDS)  # The terminal has sent it Ctrl-C too, and pytest prints its summary.
        process.kill()
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    status = process.exitcode or 0
    if status >= _FINISHED and status - _FINISHED in list(ParityExitCode):
        return ParityExitCode(status - _FINISHED)
    say(f"the checks' process {describe_exit(status)}, so the remaining checks did not run")
    subprocess.run([sys.executable, "-m", CHECKS, settings.artifacts()], check=False)
    return ParityExitCode.FAILED


def _check_and_exit(device: str | None, arguments: list[str]) -> None:
    try:
        use_device(device)
        code = run_checks(arguments)
    except ParityError as error:
        say(str(error))
        code = error.exit_code
    except KeyboardInterrupt:
        code = ParityExitCode.CANCELLED
    except Exception:
        traceback.print_exc()
        code = ParityExitCode.INFRASTRUCTURE
    sys.exit(_FINISHED + code)


def record_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--out DIR] [--tensors SIZE] -- COMMAND..."
    parser.add_argument(
        "--out", metavar="DIR", type=Path, default=Path("recording"), help="default: recording"
    )
    parser.add_argument(
        "--tensors",
        metavar="SIZE",
        type=size,
        default=0,
        help="keep real tensors up to this total, such as 2G (default: statistics only)",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def record(args: argparse.Namespace) -> ParityExitCode:
    from nightrig.parity.recording.record import record

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise UsageError("name the program to record, as in: parity record -- python train.py")
    return record(command, args.out, args.tensors)


def replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recording", type=Path, help="a folder from `record`, or msprobe's dump.json")
    parser.add_argument("--device-ids", metavar="IDS", type=ids, help="such as 0,1 or 0-7; default 0")
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--out", metavar="DIR", type=Path, help="default: runs/replay-TIME")
    place.add_argument("--resume", metavar="DIR", type=Path, help="continue the replay in this folder")
    parser.add_argument(
        "--timeout", type=duration, default=600.0, help="for one call, such as 30s; default 10m"
    )
    for name in ("--rtol", "--atol"):
        parser.add_argument(name, type=tolerance, help="replace the comparison rule by a fixed tolerance")


def replay(args: argparse.Namespace) -> ParityExitCode:
    from nightrig.parity.recording.formats import read_recording
    from nightrig.parity.recording.journal import ReplaySettings
    from nightrig.parity.recording.replay import replay
    from nightrig.parity.recording.workers import chips_of

    require("torch", "numpy")
    recording = read_recording(args.recording)
    device, _, index = (args.device or use_device(None)).partition(":")
    if index and args.device_ids:
        raise UsageError(
            f"{device}:{index} already selects a chip. To use --device-ids, write --device {device}"
        )
    chips = chips_of(device, args.device_ids or [int(index or 0)])
    fixed = args.rtol is not None or args.atol is not None
    options = ReplaySettings(
        device=device,
        out=args.resume or args.out or Path("runs", time.strftime("replay-%Y%m%d-%H%M%S", time.gmtime())),
        timeout=args.timeout,
        tolerance=(args.rtol or 0.0, args.atol or 0.0) if fixed else None,
        mixed=recording.mixed,
    )
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return replay(recording, options, chips, resume=bool(args.resume))
    finally:
        signal.signal(signal.SIGTERM, previous)


def speed_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (metavar, meaning) in SPEED_SETTINGS.items():
        parser.add_argument(f"--{name}", metavar=metavar, help=meaning)
    parser.add_argument("--out", metavar="DIR", type=Path, help="write speed.table.json here")
    parser.add_argument(
        "--previous", metavar="DIR", type=Path, help="an earlier --out; implies --against last"
    )


def speed(args: argparse.Namespace) -> ParityExitCode:
    require("torch", "numpy")
    if args.previous and args.against not in (None, "last"):
        raise UsageError(
            f"--previous compares with the last run, so it cannot be used with --against {args.against}"
        )
    if args.previous and not any(args.previous.glob("*.table.json")):
        raise UsageError(
            f"{args.previous} holds no table of timings; give the --out folder of an earlier run"
        )
    if args.against == "last" and not (args.previous or os.environ.get("NIGHTRIG_PREVIOUS")):
        raise UsageError("--against last needs --previous DIR")
    args.against = "last" if args.previous else args.against
    names = (name.replace("-", "_") for name in SPEED_SETTINGS)
    export({f"SPEED_{name.upper()}": getattr(args, name) for name in names})
    export({"ARTIFACTS": args.out, "PREVIOUS": args.previous})
    use_device(args.device)
    from nightrig.parity.speed.measure import SpeedOptions, run_speed

    return run_speed(SpeedOptions.from_environment())


def export(variables: dict[str, object]) -> None:
    """Sets `NIGHTRIG_<name>` for each value that is not None, since the checks read variables."""
    os.environ.update(
        {f"NIGHTRIG_{name}": str(value) for name, value in variables.items() if value is not None}
    )


def require(*modules: str) -> None:
    """Raises CannotCheckError unless all the modules are installed."""
    if missing := [name for name in modules if importlib.util.find_spec(name) is None]:
        raise CannotCheckError(
            f"{sys.executable} lacks {', '.join(missing)}. Install what is missing in the environment "
            "that has the torch and the backend to be checked, and run the command there."
        )


def use_device(name: str | None) -> str:
    """Selects the named device, or the default one, and returns its name once it can hold a tensor."""
    export({"DEVICE": name})
    import torch

    try:
        device = settings.device()
        torch.ones(1).to(device).cpu()
    except Exception as error:
        raise CannotCheckError(f"the device cannot be used: {error}") from None
    return device


def device_name(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z_]*(:[0-9]{1,3})?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a device such as npu or cuda:1")
    return text


def ids(text: str) -> list[int]:
    """Parses chip numbers such as `0,1` or `0-7`."""
    found: list[int] = []
    for part in text.replace(",", " ").split() or [""]:
        match = re.fullmatch(r"([0-9]{1,3})(?:-([0-9]{1,3}))?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not span or span[-1] >= MAX_CHIPS:
            raise argparse.ArgumentTypeError(
                f"write numbers below {MAX_CHIPS}, such as 0,1 or 0-7, not {text!r}"
            )
        found += span
    return list(dict.fromkeys(found))


def size(text: str) -> int:
    """Parses a size such as `500M` into bytes."""
    match = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([KMGT])(?:I?B)?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"write a size with its unit, such as 500M or 2G, not {text!r}")
    return int(float(match[1]) * {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}[match[2]])


def duration(text: str) -> float:
    """Parses a time such as `30s` or `5m` into seconds."""
    match = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([smh]?)", text.strip())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"write a time such as 30s, 5m or 2h, not {text!r}")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more")
    return float(text)


CHECKS = "nightrig.parity.checks"


class _OutcomePlugin:
    """Records what pytest's exit code does not tell.

    pytest exits 0 when every test is skipped, and 2 both for Ctrl-C and for a collection error.
    """

    passed = skipped = cancelled = False

    def pytest_runtest_logreport(self, report: "pytest.TestReport") -> None:
        self.passed |= report.when == "call" and report.passed
        self.skipped |= report.skipped

    def pytest_keyboard_interrupt(self, excinfo: "pytest.ExceptionInfo[BaseException]") -> None:
        self.cancelled = excinfo.type is KeyboardInterrupt


def run_checks(arguments: list[str]) -> ParityExitCode:
    """Runs the parity suite under pytest in this process, and returns one of nightrig's exit codes."""
    import pytest

    outcome = _OutcomePlugin()
    code = pytest.main(["-q", "-p", "no:cacheprovider", "--pyargs", CHECKS, *arguments], plugins=[outcome])
    if outcome.cancelled:
        return ParityExitCode.CANCELLED
    if code == pytest.ExitCode.OK and outcome.skipped and not outcome.passed:
        say("every check was skipped, so nothing is known about the device")
        return ParityExitCode.INFRASTRUCTURE
    codes: dict[int, ParityExitCode] = {
        pytest.ExitCode.OK: ParityExitCode.PASS,
        pytest.ExitCode.TESTS_FAILED: ParityExitCode.FAILED,
        pytest.ExitCode.INTERNAL_ERROR: ParityExitCode.INFRASTRUCTURE,
    }
    return codes.get(code, ParityExitCode.USAGE)
