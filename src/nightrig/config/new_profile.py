"""Writes a first device profile and matrix for a backend, from what its installed module shows."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from nightrig import paths
from nightrig.errors import ConfigError
from nightrig.templates import render
from nightrig.values.base import Say, Value

_IMPORT_SECONDS = 300

_PROFILE = """\
# `nightrig doctor --device {{ type }} --contract` tries each line. The manual's page is docs/backends.md.
type: {{ type }}  # as in torch.ones(1, device="{{ type }}")
variant: cpu  # the build of torch that the backend needs
default_index: "*"
base_image: python:{{ '{{' }} python }}-slim  # an image with your toolkit, if the backend needs one
install: {{ undeclared | list | tojson }}  # packages that the backend imports and does not declare
env: {}
backend:
  package: {{ package }}
  module: {{ module }}
{% if folder %}
  path: {{ folder | tojson }}
{% else %}
  # path: .  # build it from this folder; or give `git` and `ref`
{% endif %}
{% if version and not folder %}
releases:  # for each torch release, the backend version that fits
  - when: {}
    torch: {"{{ torch }}": "{{ version }}"}
{% endif %}
contract:
{% if has_entry_point %}
  load: ""  # `import torch` loads the backend through its entry point
{% else %}
  load: import {{ module }}  # add any call that the backend needs, after a semicolon
{% endif %}
  # synchronize: {{ module }}.wait()  # if there is no torch.{{ type }}.synchronize
  # use_counter: {{ module }}.launch_count()  # if there is no torch.{{ type }}.memory_stats; or:
  # use_function: {{ module }}.Tensor.__init__
  # fallback_warning: The operator '(.+?)' runs on the host
  # fallback_counts: {{ module }}.fallbacks_by_operator()
  # unsupported: has no kernel
host:
  chip_count: 1  # for a device with nodes, write `node: /dev/NAME{chip}` in its place
  runner_labels: [self-hosted, {{ type }}]
"""
_MATRIX = """\
matrix:
  {{ type }}:
    torch: {{ torch }}
    suite: [smoke, parity-smoke]
"""


class BackendFacts(Value, frozen=True):
    """What `agent/inspect_backend.py` found. An empty text is unknown."""

    torch: str = "2.13.0"
    has_entry_point: bool = False
    type: str = ""
    package: str = ""
    version: str = ""
    folder: str = ""
    undeclared: tuple[str, ...] = ()


def backend_files(module: str, root: Path, say: Say) -> tuple[str, dict[str, bytes]]:
    """Returns the profile's name, and the files of a project in `root` that tests the backend."""
    if not re.fullmatch(r"[A-Za-z_]\w*(\.[A-Za-z_]\w*)*", module, re.ASCII):
        raise ConfigError(f"--backend {module!r} is not a module's name: give what you import, as torch_npu")
    facts = _inspect(module, say)
    top = module.partition(".")[0].lower()
    values = msgspec.structs.asdict(facts) | {
        "module": module,
        "type": facts.type or re.sub(r"^(py)?torch_(?=[a-z])", "", top),
        "package": facts.package or top.replace("_", "-"),
        "folder": facts.folder and os.path.relpath(facts.folder, root),
    }
    if guessed := [key for key in ("type", "package") if not getattr(facts, key)]:
        say("guessed from the module's name: " + ", ".join(f"`{key}: {values[key]}`" for key in guessed))
    texts = {f"images/{values['type']}.yaml": _PROFILE, "matrix.yaml": _MATRIX}
    return values["type"], {name: render(text, values).encode() for name, text in texts.items()}


def _inspect(module: str, say: Say) -> BackendFacts:
    """Imports the backend in the `python` on PATH, which is the user's active environment."""
    python = shutil.which("python") or sys.executable
    say(f"importing {module} with {python}")
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch, "answer.json")
        command = [python, str(paths.PACKAGE / "agent" / "inspect_backend.py"), module, str(answer)]
        try:
            done = subprocess.run(
                command, capture_output=True, stdin=subprocess.DEVNULL, timeout=_IMPORT_SECONDS
            )
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            reason = lines[-1] if lines else f"exit status {done.returncode}"
        except subprocess.TimeoutExpired:
            reason = f"it took over {_IMPORT_SECONDS} s"
        if answer.exists():
            return msgspec.json.decode(answer.read_bytes(), type=BackendFacts)
    say(f"{module} cannot be imported there ({reason}), so check each line of the profile")
    return BackendFacts()
