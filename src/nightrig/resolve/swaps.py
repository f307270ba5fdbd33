"""Puts the code of `--source`, `--patch` and `--backend` into another run's locks, for `--against`.

All else in a lock stays. The one exception is a package that the new code requires and the old code did not.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from nightrig.cache import Cache
from nightrig.errors import ConfigError, NightrigError
from nightrig.resolve.backend_wheels import backend_wheel
from nightrig.resolve.memo import Memo, for_each_job
from nightrig.resolve.packages import PackageResolver
from nightrig.resolve.relock import with_requirements
from nightrig.resolve.requirements import PyProject
from nightrig.resolve.solver import Solver
from nightrig.resolve.sources import SourceResolver
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TORCH_AND_SIBLINGS, TorchWheels, accepts
from nightrig.templates import suite_for
from nightrig.values.base import Say
from nightrig.values.job import Job
from nightrig.values.lock import Layer, Lock, Tree
from nightrig.values.suite import Source


class CodeSwap(NamedTuple):
    """A lock, and a job from `config.jobs.job_of_lock` that names the code to put into it."""

    lock: Lock
    job: Job
    source: bool
    backend: bool
    """Whether the job's source, and its backend, replace those of the lock. Its patches are always added."""


def swap_code(
    swaps: Sequence[CodeSwap], cache: Cache, say: Say, refresh: bool
) -> dict[str, Lock | NightrigError]:
    """Returns each job's lock with the new code in it, or the error that stopped that job."""
    memo = Memo(cache, say, refresh)
    return for_each_job(lambda swap: _Swapper(memo, swap).lock(), {swap.job.id: swap for swap in swaps})


class _Swapper:
    def __init__(self, memo: Memo, swap: CodeSwap) -> None:
        self._memo = memo
        self._swap = swap
        self._job = swap.job
        self._notes: list[str] = []
        self._solver = Solver(memo, Target.of(swap.lock.settings), swap.lock.indexes.default)
        self._sources = SourceResolver(memo, swap.job.root, self._notes)

    def lock(self) -> Lock:
        old = self._swap.lock
        lock = self._with_source(self._with_backend(old))
        if lock == old:
            return replace(old, notes=(*old.notes, "This job tests the same code as the other run."))
        lock = self._with_needed(lock, self._requirements(lock) - self._requirements(old), "dependencies")
        for_building = self._build_requirements(lock) - self._build_requirements(old)
        lock = self._with_needed(lock, for_building, "build")
        return replace(lock, image="", notes=tuple(dict.fromkeys((*old.notes, *self._notes))))

    def _with_backend(self, lock: Lock) -> Lock:
        backend, public = self._job.device.backend, self._sources.public
        if not (backend and self._swap.backend):
            return lock
        name = canonicalize_name(backend.package)
        kept = tuple(wheel for wheel in lock.wheels if not wheel.built and wheel.name != name)
        shown = replace(backend, git=public(backend.git), path=public(backend.path))
        lock = replace(lock, wheels=kept, device=replace(lock.device, backend=shown), backend_source=None)
        wheel = backend_wheel(self._solver, self._job, self._notes)
        if wheel is None:
            return replace(lock, backend_source=self._sources.of_backend(backend))
        needs = {
            str(line) for each, line in wheel.requirements(self._solver.target).items() if each != "torch"
        }
        lock = replace(lock, wheels=(*kept, self._solver.lock(wheel.link, "torch")))
        return self._with_needed(lock, needs, "dependencies")

    def _with_source(self, lock: Lock) -> Lock:
        """Returns the lock with the new source. The lock's own patches stay, and new ones follow them."""
        source, tree, public = self._job.suite.source, lock.source, self._sources.public
        if source is None:
            return lock
        shown = lock.suite.source or replace(source, patches=())
        if tree is None or self._swap.source or (self._swap.backend and source.ref == "backend"):
            tree = replace(
                self._unpatched_tree(lock, replace(source, patches=())), patches=tree.patches if tree else ()
            )
            shown = replace(source, git=public(source.git), path=public(source.path), patches=shown.patches)
        elif not source.patches:
            return lock
        tree = self._sources.patched(tree, source)
        shown = replace(shown, patches=(*shown.patches, *map(public, source.patches)))
        return replace(lock, source=tree, suite=replace(lock.suite, source=shown))

    def _unpatched_tree(self, lock: Lock, source: Source) -> Tree:
        wheels, backend = {w.name: w for w in lock.wheels if w.layer == "torch"}, self._job.device.backend
        if source.ref == "backend":
            wheel = wheels.get(canonicalize_name(backend.package)) if backend else None
            tree = self._sources.at_backend(source, backend, lock.backend_source or wheel)
        else:
            tree = self._sources.of_suite(source, self._solver, wheels.get("torch"))
        return (
            self._sources.with_tag_version(tree, source.git, "The source") if lock.installs_source else tree
        )

    def _requirements(self, lock: Lock) -> set[str]:
        """Returns what the suite and the sources of this lock require directly."""
        suite, trees = (
            suite_for(lock.suite, lock.device.type, lock.settings),
            (lock.source, lock.backend_source),
        )
        return PackageResolver(
            self._solver, self._job, suite, TorchWheels(), *trees, None
        ).requirement_texts()

    def _build_requirements(self, lock: Lock) -> set[str]:
        cache, lines = self._memo.cache, set[str]()
        if lock.source and lock.installs_source:
            lines.update(PyProject(cache.unpacked(lock.source), "the source").build_requires())
        if lock.backend_source and (backend := lock.device.backend):
            project = PyProject(cache.unpacked(lock.backend_source), "the backend")
            lines.update(backend.build_requires or project.build_requires())
        return lines

    def _with_needed(self, lock: Lock, lines: set[str], layer: Layer) -> Lock:
        """Adds what these requirements need, and replaces a package whose version they rule out."""
        layers = ("build",) if layer == "build" else ("dependencies", "suite", "torch")
        present = {wheel.name: wheel for wheel in lock.wheels if wheel.layer in layers}
        unmet = []
        for requirement in filter(self._solver.target.applies, map(Requirement, sorted(lines))):
            name = canonicalize_name(requirement.name)
            wheel = present.get(name)
            fits = wheel is not None and accepts(requirement, Version(wheel.version))
            if name in TORCH_AND_SIBLINGS and (fits or layer == "build"):
                continue
            if name in TORCH_AND_SIBLINGS:
                raise ConfigError(
                    f"the change requires {requirement}, which the other run's lock does not meet. "
                    "A gate keeps that run's torch: test this change without --against"
                )
            if wheel and not fits:
                lock = replace(lock, wheels=tuple(each for each in lock.wheels if each is not wheel))
            if not fits or requirement.extras:
                unmet.append(str(requirement))
        return with_requirements(lock, unmet, self._memo.cache, self._memo.say, layer) if unmet else lock
