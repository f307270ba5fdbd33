"""Plans and builds the layers of a job's image. Each layer's name is a hash of all that it holds."""

import functools
import json
import shlex
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nightrig.concurrency import cancellable
from nightrig.paths import builtin_folder
from nightrig.prepare import steps, system, variables
from nightrig.prepare.wheel_builds import (
    WheelBuilder,
    build_requirements,
    hashes,
    published,
    sdists,
    suite_variables,
)
from nightrig.runtime.docker.base_images import BaseImages
from nightrig.runtime.docker.containers import CA_BUNDLE, ROOT, Container, Mount, ca_mounts
from nightrig.runtime.docker.engine import Engine
from nightrig.templates import render
from nightrig.values.base import digest
from nightrig.values.host import Host
from nightrig.values.lock import Lock

REPOSITORY = "nightrig"
BACKEND_LABEL = "nightrig.backend"
"""The image label that holds the lock's entry for a backend that was built from source."""

# Jobs run as whoever calls nightrig. They may install packages, and they add themselves to these files.
_WRITABLE_BY_ALL = "umask 000\n"
_ALLOW_NEW_USERS = "chmod a+w /etc/passwd /etc/group\n"
_COPY_SOURCE = 'cp -R "$1" "$NIGHTRIG_ROOT/source"\nchmod -R a+rX "$NIGHTRIG_ROOT/source"\nshift\n'


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    build: Callable[[], None]
    """Builds the layer. The one below it must exist."""


def image_name(kind: str, *contents: object) -> str:
    return f"{REPOSITORY}:{kind}-{digest(contents)[:24]}"


def system_dockerfile(lock: Lock, base: str) -> str:
    """Returns the Dockerfile of the lowest layer, which installs the job's system packages."""
    return dockerfile(lock, base, system.wanted(lock), lock.template)


def dockerfile(lock: Lock, base: str, packages: Sequence[str], template: str = "") -> str:
    """Returns a Dockerfile that adds system packages to `base`, from `template` or the built-in one."""
    # A script may be missing at this point, since the template may be what installs the toolkit.
    scripts = map(shlex.quote, lock.device.activate)
    activate = "".join(f"if [ -r {script} ]; then . {script}; fi; " for script in scripts)
    values = {
        **lock.settings,
        "profile": lock.settings["device"],
        "device": lock.device.type,
        "base": base,
        "shell": json.dumps(["bash", "-c", activate + 'eval "$0"'] if activate else ["bash", "-c"]),
        "package_manager": lock.device.package_manager,
        "packages": system.packages(packages, lock.device.package_manager),
    }
    return render(template or (builtin_folder() / "images/Dockerfile.j2").read_text("utf-8"), values)


def build_dockerfile(engine: Engine, host: Host, name: str, text: str, cancel: threading.Event) -> None:
    bundle = variables.ca_bundle(host)
    files = {"Dockerfile": text.encode(), "ca.pem": Path(bundle).read_bytes() if bundle else b""}
    known = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
    proxies = {key: value for key, value in variables.proxies(host).items() if key.lower() in known}
    engine.build(name, files, host.network, proxies, cancel).masked(host).require(
        "installing the image's system packages (behind a proxy, set network and ca_bundle in nightrig.yaml)"
    )


@dataclass
class LayerPlanner:
    """Lists the layers of one lock, from the one that changes least often.

    Above the lowest, each layer is one step in a container that has the cache's files mounted. A Dockerfile
    could only COPY the wheels, which would store each of them twice.
    """

    engine: Engine
    bases: BaseImages
    host: Host
    builder: WheelBuilder

    @property
    def lock(self) -> Lock:
        return self.builder.lock

    def plan(self, backend_hash: str = "") -> list[Layer]:
        """Returns the layers. With `backend_hash`, they hold exactly that build of the backend."""
        lock = self.lock
        lowest = image_name("system", lock.base_digest, system_dockerfile(lock, lock.base_digest))
        layers = [Layer("system", lowest, functools.partial(self._system, lowest))]

        def add(kind: str, build: Callable[[str, str], None], *contents: object) -> None:
            below = layers[-1].name
            name = image_name(kind, below, contents)
            layers.append(Layer(kind, name, functools.partial(build, below, name)))

        scripts = _WRITABLE_BY_ALL, _ALLOW_NEW_USERS, _COPY_SOURCE, steps.RECIPE, lock.device.activate
        machine = lock.settings["python"], lock.settings["arch"]
        add("tools", self._tools, scripts, machine, hashes(published(lock, "tools")))
        for kind in ("dependencies", "torch"):
            if wheels := published(lock, kind):
                add(kind, functools.partial(self._wheels, kind), hashes(wheels))
        if backend := self.builder.backend_inputs():
            add("backend", self._backend, backend, backend_hash)
        source = self.builder.cache.tree_key(lock.source) if lock.source else ""
        wheels = published(lock, "suite") + sdists(lock)
        if source or wheels:
            contents: list[object] = [source, lock.installs_source, hashes(wheels)]
            if lock.installs_source or sdists(lock):
                versions = [each.version for each in (lock.source, *sdists(lock)) if each]
                contents += [hashes(build_requirements(lock)), suite_variables(lock), versions]
            add("suite", self._suite, *contents)
        return layers

    def _system(self, name: str) -> None:
        cancel = self.builder.cancel
        base = self.bases.image(self.lock, self.builder.say, cancel)
        build_dockerfile(self.engine, self.host, name, system_dockerfile(self.lock, base.id), cancel)

    def _tools(self, below: str, name: str) -> None:
        steps.require_arch(self.lock.settings["arch"])  # The image gets this host's uv.
        python = self.lock.settings["python"]
        step = steps.create(python, python, self.builder.files(published(self.lock, "tools")))
        self._save(below, name, steps.Step(_ALLOW_NEW_USERS + step.script, step.arguments))

    def _wheels(self, kind: str, below: str, name: str) -> None:
        self._save(below, name, steps.install(self.builder.files(published(self.lock, kind))))

    def _backend(self, below: str, name: str) -> None:
        wheel = self.builder.backend(functools.partial(self.run_build, below))
        assert wheel
        label = {BACKEND_LABEL: msgspec.json.encode(wheel).decode()}
        self._save(below, name, steps.install(self.builder.files([wheel])), label)

    def _suite(self, below: str, name: str) -> None:
        built = self.builder.suite(functools.partial(self.run_build, below))
        step = steps.install(self.builder.files(published(self.lock, "suite") + built))
        if tree := self.lock.source:
            source = cancellable(lambda: self.builder.cache.unpacked(tree), self.builder.cancel)
            step = steps.Step(_COPY_SOURCE + step.script, [source, *step.arguments])
        self._save(below, name, step)

    def _save(self, below: str, name: str, step: steps.Step, labels: Mapping[str, str] | None = None) -> None:
        """Saves a step's result as a layer. It gets no network and no variables, and so no secret."""
        command, mounts = self._command(steps.Step(_WRITABLE_BY_ALL + step.script, step.arguments))
        container = Container(image=below, command=command, user="0:0", mounts=mounts, network="none")
        commit = functools.partial(self.engine.commit, container.name, name, labels or {})
        result = self.engine.run(container, self.builder.cancel, on_success=commit)
        result.require(f"building {name} on {self.lock.base_image}")

    def run_build(self, image: str, step: steps.Step) -> steps.StepResult:
        """Runs a step of a build in a container that is not saved."""
        command, mounts = self._command(step)
        certificates = ca_mounts(self.host)
        env = variables.for_build(self.host, CA_BUNDLE if certificates else "")
        container = Container(
            image=image,
            command=command,
            user=self.engine.user,
            variables={**env, "HOME": "/tmp", "USER": "build"},
            mounts=mounts + certificates,
            network=self.host.network,
        )
        return self.engine.run(container, self.builder.cancel).masked(self.host)

    def _command(self, step: steps.Step) -> tuple[list[str], list[Mount]]:
        """Returns the step's command, and a mount for each path in it.

        Variables are arguments of the entry point, `env`, because a container's own would stay in the image.
        """
        mounts: list[Mount] = []

        def mount(path: Path) -> str:
            mounts.append(Mount(str(path), f"/run/nightrig/{len(mounts)}/{path.name}", path in step.writable))
            return mounts[-1].target

        command = step.command(self.lock.device.activate, mount)
        return [f"NIGHTRIG_ROOT={ROOT}", "UV_NO_CACHE=1", "UV_LINK_MODE=hardlink", *command], mounts
