"""Shows how a job's image is made and its container run, before anything is resolved."""

import os
import shlex
from pathlib import Path

from nightrig.paths import cache_folder
from nightrig.prepare import steps
from nightrig.runtime import launch
from nightrig.runtime.docker.containers import ROOT, Container, for_attempt, inherited
from nightrig.runtime.docker.layers import system_dockerfile
from nightrig.templates import suite_for
from nightrig.values.attempt import Attempt, Order
from nightrig.values.host import Host
from nightrig.values.job import Job
from nightrig.values.lock import Lock


def describe(job: Job, host: Host) -> str:
    """Returns the job's Dockerfile and container settings. It needs no engine, index or device."""
    lock = Lock(
        job=job.id,
        axes=job.axes,
        settings=job.settings,
        suite=job.suite,
        device=job.device,
        template=job.template,
    )
    base = host.base_images.get(job.settings["device"]) or job.device.base_image
    count = 0 if job.device.type == "cpu" else job.suite.devices
    attempt = Attempt("RUN", lock, Order(attempt="1"), job.device.host, tuple(map(str, range(count))), count)
    container = for_attempt(
        attempt,
        host,
        image="IMAGE",
        user=f"{os.getuid()}:{os.getgid()}",
        inbox=Path("IN"),
        outbox=Path("OUT"),
        models=launch.model_cache(host, cache_folder()),
        bytecode=Path("BYTECODE"),
    )
    leased = f", if it leases chip {', '.join(attempt.chips)}" if count else ""
    return "\n".join(
        [
            f"# The image of {job.id}",
            system_dockerfile(lock, base).strip(),
            "",
            *_layers(job),
            "",
            f"# Its container{leased}",
            _command(container, set(inherited(host))),
            "",
        ]
    )


def _layers(job: Job) -> list[str]:
    suite = suite_for(job.suite, job.device.type, job.settings)
    backend = job.device.backend
    torch = [] if job.axes["torch"] == "none" else [f"torch {job.axes['torch']}"]
    built = ""
    if backend and torch and job.builds_backend:
        origin = f"{backend.git} {backend.ref}".strip() or backend.path
        command = backend.build.strip().rpartition("\n")[2] or "uv build --wheel"
        built = f"{backend.package}, built from {origin} by: {command}"
    elif backend and torch:
        torch.append(f"{backend.package} {job.backend_version or job.backend_wheel}".strip())
    source = suite.source and (suite.source.git or suite.source.pypi or suite.source.path)
    contents = {
        "tools": f"uv, stack readers, and {ROOT}/env for Python {job.settings['python']}",
        "dependencies": ", ".join(["pytest", *job.device.install, *suite.install]),
        "torch": ", ".join(torch),
        "backend": built,
        "suite": source,
    }
    return [
        f"# Then a layer each, by `{steps.INSTALL}` from the cache:",
        *(f"#   {kind}: {' '.join(text.split())}" for kind, text in contents.items() if text),
        *(f"# Every step and test first sources {script}" for script in job.device.activate),
    ]


def _command(container: Container, by_name: set[str]) -> str:
    """Returns the container as a `docker run` command, without the values of the variables in `by_name`."""
    variables = container.variables
    options = {
        "--user": [container.user],
        "--group-add": container.groups,
        "--network": [container.network],
        "--shm-size": [str(container.shm_size)],
        "--memory": [str(container.memory or "")],
        "--ulimit": ["core=-1"],
        "--cap-add": container.capabilities,
        "--security-opt": ["no-new-privileges", *container.security],
        "--device": container.nodes,
        "--gpus": [f'"device={",".join(container.gpus)}"'] if container.gpus else [],
        "--mount": [
            f"type=bind,src={m.source},dst={m.target}{'' if m.writable else ',ro'}" for m in container.mounts
        ],
        "--env": [name if name in by_name else f"{name}={variables[name]}" for name in sorted(variables)],
        "--label": [f"{name}={value}" for name, value in container.labels.items()],
    }
    lines = [f"{flag} {shlex.quote(value)}" for flag, values in options.items() for value in values if value]
    return " \\\n    ".join(["docker run --init", *lines, container.image])
