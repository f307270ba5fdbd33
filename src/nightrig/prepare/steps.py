"""Defines the bash steps that make and enter a job's root folder, on the host and in a container.

A root holds `env` (the tested packages), `tools` (stack readers) and `bin` (uv, and a pip that calls uv).
"""

import platform
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nightrig.cache.builds import BuildFolders
from nightrig.errors import InfrastructureError
from nightrig.masking import Mask
from nightrig.prepare.variables import secret_values
from nightrig.values.host import Host
from nightrig.values.suite import Env

UNFIT = 97
"""The exit status of a step that finds that the host or the image cannot run the job."""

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

# CANN's image and scripts leave an empty entry in these variables. It stands for the current folder, so a
# suite's source would hide the installed package.
_DROP_EMPTY_ENTRIES = """\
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

# Standard input is a pipe from the orchestrator. It closes when that dies, and the step is then killed.
_END_WITH_ORCHESTRATOR = """\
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

IMPORTED_TORCH = "imported-torch"
"""A build leaves a file of this name in its work folder if it imported torch."""

_BEFORE_BUILD = f"""\
nightrig_work=$1 nightrig_command=$3 nightrig_version=$4
export NIGHTRIG_BUILD_CACHE=$2 CCACHE_DIR=$2/ccache CCACHE_BASEDIR=${{1%/*}}
shift 4
sdists=()
wheels=()
for file; do case $file in *.whl) wheels+=("$file") ;; *) sdists+=("$file") ;; esac; done
if ((${{#wheels[@]}})); then {INSTALL} "${{wheels[@]}}"; fi
if ((${{#sdists[@]}})); then {INSTALL} --no-build-isolation "${{sdists[@]}}"; fi
cd "$nightrig_work/source"
export GIT_CEILING_DIRECTORIES=$nightrig_work
[ -e PKG-INFO ] || export SETUPTOOLS_SCM_PRETEND_VERSION=$nightrig_version
"""

# The ccache packages of Debian and Red Hat put links with the compilers' names in these folders.
# Nothing has run in the environment before, so torch has bytecode only if this build imported it.
_BUILD = f"""\
for folder in /usr/lib/ccache /usr/lib64/ccache; do
    if [ -e "$folder/gcc" ] || [ -e "$folder/clang" ]; then PATH=$folder:$PATH; fi
done
if [ -n "$nightrig_command" ]; then
    rm -rf dist
    bash -e -c "$nightrig_command"
    for file in dist/*.whl; do [ ! -e "$file" ] || mv "$file" "$nightrig_work/built"; done
else
    uv build --no-config --no-index --no-sources --no-build-isolation --wheel \\
        --python "$VIRTUAL_ENV/bin/python" --out-dir "$nightrig_work/built" .
fi
for folder in "$VIRTUAL_ENV"/lib/python*/site-packages/torch/__pycache__; do
    [ ! -e "$folder" ] || : >"$nightrig_work/{IMPORTED_TORCH}"
done
"""

_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")

_INSTALL = f'if (($#)); then {INSTALL} "$@"; fi\n'

RECIPE = _ENTER + _CREATE + _INSTALL
"""These scripts are part of every image's and environment's hash, so that a change rebuilds them."""


@dataclass(frozen=True)
class Step:
    script: str
    arguments: Sequence[str | Path] = ()
    """Paths are the host's. A container gets them read-only, except for those in `writable`."""
    writable: Sequence[Path] = ()
    root: Path | None = None
    """Where on the host its temporary environment should be. A container has its own."""

    def command(self, activate: Sequence[str], path_inside: Callable[[Path], str] = str) -> list[str]:
        arguments = [path_inside(each) if isinstance(each, Path) else each for each in self.arguments]
        return [
            "bash",
            "-c",
            _END_WITH_ORCHESTRATOR + preamble(activate) + self.script,
            "nightrig",
            *arguments,
        ]


@dataclass(frozen=True)
class StepResult:
    status: int
    log: str
    out_of_memory: bool = False

    def tail(self) -> str:
        return "\n".join(self.log.strip().splitlines()[-15:])[-4000:]

    def masked(self, host: Host) -> "StepResult":
        return replace(self, log=Mask(secret_values(host)).text(self.log))

    def require(self, what: str) -> None:
        """Raises InfrastructureError, which names the step as `what`, if the step failed."""
        if self.status:
            raise InfrastructureError(f"{what} failed with status {self.status}:\n{self.tail()}")


def require_arch(arch: str) -> None:
    if arch != platform.machine():
        raise InfrastructureError(
            f"the job is for {arch}, and this host is {platform.machine()}: "
            "run it on such a host, or change its arch axis"
        )


def preamble(activate: Sequence[str]) -> str:
    """Returns bash that sources the toolkit's scripts, and then puts the environment first on PATH."""
    calls = "".join(f"activate {shlex.quote(script)}\n" for script in activate)
    return (_ACTIVATE + calls if calls else "") + _DROP_EMPTY_ENTRIES + _ENTER


def create(python: str, interpreter: str, tools: Sequence[Path]) -> Step:
    """Returns the step that makes a root with an empty environment."""
    import uv

    return Step(_CREATE, [python, interpreter, Path(uv.find_uv_bin()).resolve(), *tools])


def install(wheels: Sequence[Path]) -> Step:
    return Step(_INSTALL, wheels)


def build(folders: BuildFolders, command: str, version: str, env: Env, requirements: Sequence[Path]) -> Step:
    """Returns the step that builds `work/source` into a wheel in `work/built`.

    `version` is given to a project that would read its version from .git, which the copy lacks.
    """
    writable = folders.work, folders.cache
    script = _BEFORE_BUILD + _exports(env) + _BUILD
    return Step(script, [*writable, command, version or "0.0.0", *requirements], writable, folders.root)


def toolkit_version(command: str, env: Env) -> Step:
    """Returns the step whose last line of output is the toolkit's version. It fails if `command` does."""
    return Step(_exports(env) + 'echo\ntimeout 60 bash -c "$1" 2>/dev/null\n', [command])


def _exports(env: Env) -> str:
    """Returns bash that sets the variables as a job's tests get them: a search path gets a first entry."""
    lines = []
    for name, value in env.items():
        if value is None:
            lines.append(f"unset {name}\n")
        else:
            rest = f'"${{{name}:+:${name}}}"' if name in _SEARCH_PATHS else ""
            lines.append(f"export {name}={shlex.quote(value)}{rest}\n")
    return "".join(lines)
