"""The `explain` command: explains one failed test of a recorded run."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from nightrig.concurrency import on_signals, unless_cancelled
from nightrig.config.project import Project
from nightrig.errors import Cancelled, ConfigError, NightrigError
from nightrig.explain.explainer import Explainer
from nightrig.flow.run_folder import RUNS, RunFolder
from nightrig.flow.stored_run import job_key
from nightrig.report.progress import Progress, StepsOnly
from nightrig.repro import trust
from nightrig.repro.lock_changes import with_own_base_image
from nightrig.repro.recorded import RecordedJob, has_tests
from nightrig.repro.session import RecordedRequest, Session
from nightrig.repro.tries import failures
from nightrig.values.base import digest
from nightrig.values.explanation import Explanation
from nightrig.values.result import CHECK_PREFIX


@dataclass(frozen=True, kw_only=True)
class ExplainRequest(RecordedRequest):
    """The arguments of `explain`."""

    test: str
    out: Path | None = None


def explain_test(project: Project, request: ExplainRequest) -> Explanation:
    """Returns the explanation. If the run is a folder of this user's, the explanation is also kept there."""
    progress = StepsOnly(Progress(()))
    session = Session(project, request, has_tests([request.test]), progress.say)
    recorded, test = session.recorded, request.test
    recorded.require_tests([test])
    if test not in failures(recorded.result):
        raise ConfigError(f"{test} did not fail in run {recorded.plan.id}, so there is nothing to explain")
    if test.startswith(CHECK_PREFIX):
        raise ConfigError(f"{test} is a set-up check, which runs no test: try `nightrig repro` or `bisect`")
    folder = RunFolder(
        request.out or RUNS / f"{recorded.plan.id}-explain-{digest([recorded.lock.job, test])[:8]}"
    )
    lock = with_own_base_image(recorded.lock, project.host())
    session.open_runtime(lock)
    with on_signals() as cancel, folder.held():
        work = folder.path / "explaining" / lock.job
        explainer = Explainer(
            session.executor(progress, cancel), recorded, lock, work, folder.path, progress.say
        )
        progress.say(f"explaining {test}; the logs of its runs are in {work}")
        found = unless_cancelled(lambda: explainer.explain(test), cancel)
        if cancel.is_set():
            raise Cancelled
    if Path(recorded.run.url).is_dir() and not trust.is_foreign(request.run, project.host()):
        # A run that is read-only or in use stays as it is.
        with contextlib.suppress(NightrigError, OSError), RunFolder(Path(recorded.run.url)).held():
            keep_in_run(recorded, [found])
    return found


def keep_in_run(recorded: RecordedJob, explanations: Sequence[Explanation]) -> None:
    """Saves the explanations, with copies of their scripts. Paths become relative to the run's folder."""

    def kept(path: str) -> str:
        key = job_key(recorded.lock.job, f"reproducers/{Path(path).name}") if path else ""
        if key:
            recorded.run.store.upload(key, Path(path))
        return key

    stored = []
    for each in explanations:
        evidence = tuple(replace(part, reproducer=kept(part.reproducer)) for part in each.evidence)
        stored.append(replace(each, evidence=evidence, reproducer=evidence[0].reproducer if evidence else ""))
    recorded.run.save_explanations(recorded.lock.job, stored)
