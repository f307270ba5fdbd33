"""The bash steps that make and enter a job's root, on the host and in a container alike.

A root holds `env` (the tested packages), `tools` (stack readers) and `bin` (uv, and pip by way of uv).
"""

import platform
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from nightrig.errors import InfrastructureError

UNFIT = 97
"""The exit status of a step that found the host or the image unfit for the job."""

LOG_LIMIT = 1 << 20
"""How many bytes are kept, from the end, of a step's output."""

INSTALL = "uv pip install -q --no-config --no-index --no-deps --no-installer-metadata"

# Vendors' scripts are not written for `set -e`, and parse the caller's arguments if there are any.
_ACTIVATE = f"""\
activate() {{
    local nightrig_script=$1
    shift
    if [ ! -r "$nightrig_script" ]; then
        echo "$nightrig_script is missing: install the toolkit, or fix activate in the device's profile" >&2
        exit {UNFIT}
    fi
    . "$nightrig_script" </dev/null
}}
"""

# CANN's image and scripts leave an empty entry in these. It stands for the current folder, so a suite's
# source would hide the installed package.
_TIDY = """\
tidy() {
    local list=:${!1-}:
    while [[ $list == *::* ]]; do list=${list//::/:}; done
    list=${list#:}
    if [ -n "$list" ]; then export "$1=${list%:}"; else unset "$1"; fi
}
tidy PYTHONPATH
tidy LD_LIBRARY_PATH
"""

_ENTER = """\
set -e +u
export VIRTUAL_ENV=$NIGHTRIG_ROOT/env PATH=$NIGHTRIG_ROOT/env/bin:$NIGHTRIG_ROOT/bin:$PATH
unset PYTHONHOME PYTHONDONTWRITEBYTECODE
"""

# Standard input is a pipe from the orchestrator, so a step ends with it, however it dies.
_LIFELINE = """\
exec 9<&0 </dev/null
{ read -r -u 9 _; kill -KILL 0; } >/dev/null 2>&1 &
exec 9<&-
"""

_CREATE = f"""\
python=$1 interpreter=$2 uv=$3
shift 3
mkdir -p "$NIGHTRIG_ROOT/bin"
ln "$uv" "$NIGHTRIG_ROOT/bin/uv" 2>/dev/null || cp "$uv" "$NIGHTRIG_ROOT/bin/uv"
cat >"$NIGHTRIG_ROOT/bin/pip" <<'END'
#!/bin/sh
if [ "$1" = install ] && [ -n "$PIP_NO_INDEX" ]; then
    case " $* " in *" --no-index "*) ;; *) set -- "$@" --no-index ;; esac
fi
exec uv pip "$@"
END
chmod +x "$NIGHTRIG_ROOT/bin/pip"
for name in pip3 "pip$python"; do ln -s pip "$NIGHTRIG_ROOT/bin/$name"; done
if ! uv venv -q --no-config --no-project --no-python-downloads --python "$interpreter" "$VIRTUAL_ENV"; then
    echo "the job needs Python $python, and found $(python3 --version 2>/dev/null || echo none):" \\
        "change the python axis, or the base image" >&2
    exit {UNFIT}
fi
if (($#)); then {INSTALL} --target "$NIGHTRIG_ROOT/tools" "$@"; fi
"""

_BUILD = f"""\
work=$1 command=$2 version=$3
shift 3
sdists=()
wheels=()
for file; do case $file in *.whl) wheels+=("$file") ;; *) sdists+=("$file") ;; esac; done
if ((${{#wheels[@]}})); then {INSTALL} "${{wheels[@]}}"; fi
if ((${{#sdists[@]}})); then {INSTALL} --no-build-isolation "${{sdists[@]}}"; fi
cd "$work/source"
export GIT_CEILING_DIRECTORIES=$work
if [ -n "$command" ]; then
    rm -rf dist
    bash -e -c "$command"
    for file in dist/*.whl; do [ ! -e "$file" ] || mv "$file" "$work/built"; done
else
    [ -e PKG-INFO ] || export SETUPTOOLS_SCM_PRETEND_VERSION=$version
    uv build --no-config --no-index --no-sources --no-build-isolation --wheel \\
        --python "$VIRTUAL_ENV/bin/python" --out-dir "$work/built" .
fi
"""

_INSTALL = f'if (($#)); then {INSTALL} "$@"; fi\n'

RECIPE = _ENTER + _CREATE + _INSTALL
"""Part of every image's and environment's hash, so that a change here makes new ones."""


@dataclass(frozen=True)
class Step:
    script: str
    arguments: Sequence[str | Path] = ()
    """A path is the host's. A container is given it read-only, unless it is `writable`."""
    writable: Path | None = None

    def command(self, activate: Sequence[str], locate: Callable[[Path], str] = str) -> list[str]:
        arguments = [locate(each) if isinstance(each, Path) else each for each in self.arguments]
        return ["bash", "-c", _LIFELINE + preamble(activate) + self.script, "nightrig", *arguments]


@dataclass(frozen=True)
class StepResult:
    status: int
    log: str
    out_of_memory: bool = False

    def tail(self, lines: int = 15) -> str:
        return "\n".join(self.log.strip().splitlines()[-lines:])[-4000:]

    def require(self, what: str) -> None:
        if self.status:
            raise InfrastructureError(f"{what} failed with status {self.status}:\n{self.tail()}")


def require_arch(arch: str) -> None:
    if arch != platform.machine():
        raise InfrastructureError(
            f"the job is for {arch}, and this host is {platform.machine()}: "
            "run it on such a host, or change its arch axis"
        )


def preamble(activate: Sequence[str]) -> str:
    """Sources the toolkit's scripts, then puts the environment ahead of whatever they added to PATH."""
    calls = "".join(f"activate {shlex.quote(script)}\n" for script in activate)
    return (_ACTIVATE + calls if calls else "") + _TIDY + _ENTER


def create(python: str, interpreter: str, tools: Sequence[Path]) -> Step:
    import uv

    return Step(_CREATE, [python, interpreter, Path(uv.find_uv_bin()).resolve(), *tools])


def install(wheels: Sequence[Path]) -> Step:
    return Step(_INSTALL, wheels)


def build(work: Path, command: str, version: str, requirements: Sequence[Path]) -> Step:
    """From `work/source` to `work/built`. `version` is for a project that would ask the absent .git."""
    return Step(_BUILD, [work, command, version, *requirements], writable=work)
