"""The layers of a job's image, from the one that changes least. Each is named by all that it holds."""

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from nightrig.prepare import dockerfile, steps, variables
from nightrig.prepare.bases import Bases
from nightrig.prepare.container import CA_BUNDLE, ROOT, Container, Mount
from nightrig.prepare.engine import Engine
from nightrig.prepare.wheels import Supply, Workshop, hashes, published, sdists
from nightrig.values.base import digest
from nightrig.values.host import Host

REPOSITORY = "nightrig"
BACKEND_LABEL = "nightrig.backend"
"""The built backend's wheel, as the lock records it."""

# Jobs run as whoever calls nightrig. They may install packages, and they add themselves to these files.
_OPEN = "umask 000\n"
_USERS = "chmod a+w /etc/passwd /etc/group\n"
_SOURCE = 'cp -R "$1" "$NIGHTRIG_ROOT/source"\nchmod -R a+rX "$NIGHTRIG_ROOT/source"\nshift\n'


@dataclass(frozen=True)
class Layer:
    kind: str
    name: str
    make: Callable[[], None]
    """Needs the layer below."""


def image_name(kind: str, *contents: object) -> str:
    return f"{REPOSITORY}:{kind}-{digest(contents)[:24]}"


def from_dockerfile(engine: Engine, host: Host, name: str, text: str, cancel: threading.Event) -> None:
    bundle = variables.ca_bundle(host)
    files = {"Dockerfile": text.encode(), "ca.pem": Path(bundle).read_bytes() if bundle else b""}
    known = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
    proxies = {key: value for key, value in variables.proxies(host).items() if key.lower() in known}
    outcome = engine.build(name, files, host.network, proxies, cancel)
    steps.StepResult(outcome.status, variables.masked(outcome.log, host)).require(
        "installing the image's system packages (behind a proxy, set network and ca_bundle in nightrig.yaml)"
    )


@dataclass
class Layers:
    """Above the template's layer, each is one step in a container that has the cache's files mounted.

    The classic builder could only COPY wheels, which would store each of them twice.
    """

    engine: Engine
    bases: Bases
    host: Host
    supply: Supply

    def plan(self, backend_hash: str = "") -> list[Layer]:
        """`backend_hash` asks for one recorded build of the backend, rather than any of those commits."""
        lock = self.supply.lock
        lowest = image_name("system", lock.base_digest, dockerfile.for_system(lock, lock.base_digest))
        layers = [Layer("system", lowest, functools.partial(self._system, lowest))]

        def add(kind: str, make: Callable[[str, str], None], *contents: object) -> None:
            below = layers[-1].name
            name = image_name(kind, below, contents)
            layers.append(Layer(kind, name, functools.partial(make, below, name)))

        recipe = _OPEN, _USERS, _SOURCE, steps.RECIPE, lock.device.activate
        machine = lock.settings["python"], lock.settings["arch"]
        add("tools", self._tools, recipe, machine, hashes(published(lock, "tools")))
        for kind in ("dependencies", "torch"):
            if wheels := published(lock, kind):
                add(kind, functools.partial(self._wheels, kind), hashes(wheels))
        if backend := self.supply.backend_recipe():
            add("backend", self._backend, backend, backend_hash)
        source = self.supply.cache.tree_key(lock.source) if lock.source else ""
        wheels, installed = published(lock, "suite") + sdists(lock), lock.installs_source
        if source or wheels:
            requirements = self.supply.requirements() if installed or sdists(lock) else []
            add("suite", self._suite, source, installed, hashes(wheels), hashes(requirements))
        return layers

    def _system(self, name: str) -> None:
        supply = self.supply
        base = self.bases.image(supply.lock, supply.say, supply.cancel)
        from_dockerfile(
            self.engine, self.host, name, dockerfile.for_system(supply.lock, base.id), supply.cancel
        )

    def _tools(self, below: str, name: str) -> None:
        lock = self.supply.lock
        steps.require_arch(lock.settings["arch"])  # The image gets this host's uv.
        python = lock.settings["python"]
        step = steps.create(python, python, self.supply.files(published(lock, "tools")))
        self._save(below, name, steps.Step(_USERS + step.script, step.arguments))

    def _wheels(self, kind: str, below: str, name: str) -> None:
        self._save(below, name, steps.install(self.supply.files(published(self.supply.lock, kind))))

    def _backend(self, below: str, name: str) -> None:
        wheel = self.supply.backend(self._workshop(below))
        assert wheel
        label = {BACKEND_LABEL: msgspec.json.encode(wheel).decode()}
        self._save(below, name, steps.install(self.supply.files([wheel])), label)

    def _suite(self, below: str, name: str) -> None:
        supply = self.supply
        step = steps.install(
            supply.files(published(supply.lock, "suite") + supply.suite(self._workshop(below)))
        )
        if source := supply.source():
            step = steps.Step(_SOURCE + step.script, [source, *step.arguments])
        self._save(below, name, step)

    def _save(self, below: str, name: str, step: steps.Step, labels: Mapping[str, str] | None = None) -> None:
        """With no network and none of the host's variables, so no secret can end up in the layer."""
        command, mounts = self._command(steps.Step(_OPEN + step.script, step.arguments))
        container = Container(image=below, command=command, user="0:0", mounts=mounts, network="none")
        outcome = self.engine.run(
            container, self.supply.cancel, lambda done: self.engine.commit(done, name, labels or {})
        )
        outcome.require(f"building {name} on {self.supply.lock.base_image}")

    def _workshop(self, image: str) -> Workshop:
        def run(step: steps.Step) -> steps.StepResult:
            command, mounts = self._command(step)
            bundle = variables.ca_bundle(self.host)
            container = Container(
                image=image,
                command=command,
                user=self.engine.user,
                variables={
                    **variables.for_build(self.host, bundle and CA_BUNDLE),
                    "HOME": "/tmp",
                    "USER": "build",
                },
                mounts=mounts + [Mount(bundle, CA_BUNDLE)] * bool(bundle),
                network=self.host.network,
            )
            outcome = self.engine.run(container, self.supply.cancel)
            return steps.StepResult(
                outcome.status, variables.masked(outcome.log, self.host), outcome.out_of_memory
            )

        return run

    def _command(self, step: steps.Step) -> tuple[list[str], list[Mount]]:
        """Variables go to the entry point, `env`, since a container's own would stay in the image."""
        mounts: list[Mount] = []

        def locate(path: Path) -> str:
            mounts.append(Mount(str(path), f"/run/nightrig/{len(mounts)}/{path.name}", path == step.writable))
            return mounts[-1].target

        command = step.command(self.supply.lock.device.activate, locate)
        return [f"NIGHTRIG_ROOT={ROOT}", "UV_NO_CACHE=1", "UV_LINK_MODE=hardlink", *command], mounts
