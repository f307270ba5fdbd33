"""Thin entry points. Those that run `nightrig` become the command itself, so they must come last."""

import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import nox

ROOT = Path(__file__).resolve().parent
# Many tests wait for a server or a time limit, so one worker more than cores keeps the cores busy.
WORKERS = str(min(8, (os.cpu_count() or 1) + 1))
PYTEST = ("-m", "pytest", "-n", WORKERS, "--dist", "loadgroup")

# The environments are installed without bytecode, so Python must be allowed to write it.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "typecheck", "tests"]


def environment(session, extra):
    """The `bin` of an environment that is installed again only when pyproject.toml changes."""
    home = ROOT / ".nox" / (extra or "plain")
    wanted = hashlib.sha256(f"{ROOT}{sys.version}".encode() + (ROOT / "pyproject.toml").read_bytes())
    stamp = home / wanted.hexdigest()
    home.parent.mkdir(exist_ok=True)
    with open(f"{home}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two jobs may start in one checkout at the same moment.
        if not stamp.exists():
            session.log(f"installing nightrig into {home}")
            install(home, f"{ROOT}[{extra}]" if extra else ROOT)
            stamp.touch()
    return home / "bin"


def install(home, target):
    """Makes a virtual environment. Python compiles the modules that are used, which are a small part."""
    pip = [home / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile", "--editable", target]
    for command in ([sys.executable, "-m", "venv", "--clear", home], pip):
        if subprocess.call(command, stdout=sys.stderr):
            sys.exit(3)


def become(session, command):
    """`session.run` would turn every exit code into 1, and cut clean-up short after Ctrl-C."""
    on_cluster = any(word.endswith("kubernetes") for word in session.posargs)
    python = environment(session, "kubernetes" if on_cluster else "") / "python"
    os.chdir(session.invoked_from)
    os.execv(python, [python, "-P", "-m", "nightrig", *command, *session.posargs])


def develop(session, *command):
    tools = environment(session, "dev")
    session.run(tools / "python", *command, env={"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"})


@nox.session
def integration(session):
    """The main job: `nightrig run`."""
    become(session, ["run"])


@nox.session
def repro(session):
    """Run a recorded job again: `nightrig repro`."""
    become(session, ["repro"])


@nox.session
def xla(session):
    """The small suites on PyTorch/XLA. It installs 7 GB, so CI leaves it out."""
    become(session, ["run", "--device", "xla", "--torch", "2.9.0", "--suite", "smoke,parity-smoke"])


@nox.session
def cli(session):
    """Any other command: `nox -s cli -- plan`."""
    become(session, [])


@nox.session
def tests(session):
    """The tests that the arguments choose. With none: all but the slow ones, and their branch coverage."""
    if session.posargs:
        develop(session, *PYTEST, *session.posargs)
        return
    develop(session, "-m", "coverage", "erase")
    develop(session, "-m", "coverage", "run", *PYTEST, "-m", "not slow")
    develop(session, "-m", "coverage", "combine", "--quiet")
    develop(session, "-m", "coverage", "report")


@nox.session
def lint(session):
    """ruff, on all code."""
    develop(session, "-m", "ruff", "check", ".")
    develop(session, "-m", "ruff", "format", "--check", ".")


@nox.session
def typecheck(session):
    """mypy --strict, on the source."""
    develop(session, "-m", "mypy", "--strict")


@nox.session
def bench(session):
    """Every benchmark, or the named ones, each beside its peer."""
    develop(session, "scripts/bench", *session.posargs)
