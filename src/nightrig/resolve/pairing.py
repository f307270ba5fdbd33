"""Finds only a job's torch and its backend's wheel, which is much quicker than resolving the job."""

from nightrig.cache import Cache
from nightrig.resolve.backend_wheels import backend_wheel
from nightrig.resolve.memo import Memo
from nightrig.resolve.solver import Solver
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TorchIndex
from nightrig.resolve.torch_versions import NightlyCandidates, PinnedTorch
from nightrig.values.job import Job


def torch_and_backend(job: Job, cache: Cache, notes: list[str]) -> tuple[str, str]:
    """Returns the version of torch that the job would get now, and that of its backend's wheel, or "".

    It raises the errors that resolving the job would raise for these two.
    """
    memo, wanted = Memo(cache, refresh=True), job.settings["torch"]
    solver = Solver(memo, Target.of(job.settings), job.indexes.default)
    if wanted == "nightly":
        nightlies = NightlyCandidates(TorchIndex(memo, solver.target, job.indexes.nightly), {})
        torch = nightlies.take(nightlies.newest())
    else:
        torch = PinnedTorch(solver, job.device, job.indexes, wanted).find({}, notes)
    notes += torch.notes
    backend = backend_wheel(solver, job, notes)
    return torch.wheels[0].link.version, backend.link.version if backend else ""
