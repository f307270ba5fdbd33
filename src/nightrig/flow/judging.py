"""Judges the jobs of a run folder from that folder alone.

The events, the lock, the baseline, the history and the day all travel with the run. A plain run, merged
shards, a resumed run and a zip therefore get the same verdict.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from nightrig.cache import Cache
from nightrig.config.project import Project
from nightrig.errors import NightrigError
from nightrig.flow.executor import effective_suite
from nightrig.flow.run_folder import RunFolder
from nightrig.judge import judge_job
from nightrig.judge.baselines.reading import parse_baseline
from nightrig.judge.diff import JobSide
from nightrig.judge.gate import RerunSeries, Suspects, judge_gate
from nightrig.judge.triage import load_rules
from nightrig.values.baseline import Baseline
from nightrig.values.events import Begin, Check, Event, Exit, Infrastructure
from nightrig.values.history import HistorySummary
from nightrig.values.lock import Lock
from nightrig.values.plan import Plan, Planned
from nightrig.values.result import JobResult

_HISTORY_MISSING = (
    "the job's history could not be read, so a loss of tests would not be seen. "
    "Judge the run again with `nightrig report RUN --store STORE`"
)
_LOCK_CHANGED = (
    "the job's lock.json is missing, or is not the lock that its tests ran with: start a new run of this job"
)


def locked_baseline(lock: Lock, cache: Cache) -> Baseline | None:
    """Returns the job's baseline as it was when the job was locked."""
    if not lock.baseline:
        return None
    return parse_baseline(cache.blob(lock.baseline).read_bytes(), effective_suite(lock).baseline)


def error_text(error: Exception) -> str:
    """Returns the text of an error that stopped one job."""
    if isinstance(error, NightrigError | OSError):
        return str(error)
    import traceback

    return "a bug in nightrig:\n" + "".join(traceback.format_exception(error))


class FolderJudge:
    """Judges a run folder's jobs. A file that cannot be read makes an error of its own job only."""

    def __init__(self, project: Project, folder: RunFolder, plan: Plan, cache: Cache) -> None:
        self._folder = folder
        self._plan = plan
        self._cache = cache
        self._rules = load_rules(project.root)

    def judge(self, job: Planned, error: str = "", events: Iterable[Event] | None = None) -> JobResult:
        """Returns the job's result, and raises nothing.

        `error` is an infrastructure error that is not among the job's events. `events` are judged in place
        of those in the folder.
        """
        try:
            result = self._judge(job, error, self._folder.job(job.id).events() if events is None else events)
            if self._plan.choice.against and result.reproducible:
                result = judge_gate(self._suspects(result), self._rules)
        except Exception as problem:
            reasons = tuple(dict.fromkeys(filter(None, [error, error_text(problem)])))
            result = JobResult(job.id, job.axes, "error", reasons=reasons, interrupted=True)
        return replace(result, notes=(*result.notes, *job.notes))

    def suspects(self, job: Planned) -> Suspects:
        """Returns the tests of a gate's job that look worse so far, with the reruns that they have had."""
        return self._suspects(self._judge(job, "", self._folder.job(job.id).events()))

    def _suspects(self, result: JobResult) -> Suspects:
        suspects = Suspects(self._folder.reference(result.id), JobSide(result, self._folder.lock(result.id)))
        for series in RerunSeries:
            suspects.read_reruns(series, self._folder.reruns(result.id, series).events())
        return suspects

    def _judge(self, job: Planned, error: str, events: Iterable[Event]) -> JobResult:
        lock, history = self._folder.lock(job.id), self._folder.history(job.id)
        errors = [error]
        is_gate = bool(self._plan.choice.against)
        if is_gate:
            history = HistorySummary()  # A gate is compared with one run, and not with earlier nights.
        if job.history and history is None:
            errors.append(_HISTORY_MISSING)
        try:
            baseline = locked_baseline(lock, self._cache) if lock else None
        except NightrigError as problem:
            raise NightrigError(f"the job's baseline cannot be read: {problem}") from None
        return judge_job(
            job.id,
            job.axes,
            lock,
            _with_errors(events, job, lock, errors),
            rules=self._rules,
            today=self._plan.day_of(job),
            baseline=baseline,
            history=history or HistorySummary(),
            part=self._plan.shard,
            rerun_disabled=self._plan.rerun_disabled,
            is_gate=is_gate,
            run=self._plan.id,
        )


def _with_errors(
    events: Iterable[Event], job: Planned, lock: Lock | None, errors: list[str]
) -> Iterator[Event]:
    """Yields the events, and then one more attempt that holds the errors which the events do not show."""
    fingerprints = {"", lock.fingerprint() if lock else ""}
    for event in events:
        if type(event) is Begin and event.fingerprint not in fingerprints:
            errors.append(_LOCK_CHANGED)
        yield event
    if job.check:
        message, _, log = job.error.partition("\n")
        yield from (Begin(attempt="resolve"), Check(job.check, message, log), Exit())
    elif messages := [message for message in dict.fromkeys([job.error, *errors]) if message]:
        yield Begin(attempt="orchestrator")
        yield from map(Infrastructure, messages)
        yield Exit()
