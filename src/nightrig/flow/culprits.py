"""`jobs/<job id>/culprits.json`: what bisecting found. Judging the job again keeps it."""

from msgspec.structs import replace

from nightrig.store import Store
from nightrig.values.base import FORMAT, Value, decode, encode
from nightrig.values.result import JobResult

FILE = "culprits.json"


class _Culprits(Value, frozen=True, kw_only=True):
    format: int = FORMAT
    by_signature: dict[str, str] = {}


def read_culprits(run: Store, job: str) -> dict[str, str]:
    key = f"jobs/{job}/{FILE}"
    data = run.get(key)
    return decode(data, _Culprits, f"{run.url}/{key}").by_signature if data else {}


def save_culprit(run: Store, job: str, signature: str, culprit: str) -> None:
    known = read_culprits(run, job) | {signature: culprit}
    run.put(f"jobs/{job}/{FILE}", encode(_Culprits(by_signature=known)))


def with_culprits(job: JobResult, run: Store) -> JobResult:
    known = read_culprits(run, job.id)
    return replace(job, groups=tuple(replace(g, culprit=known.get(g.signature, "")) for g in job.groups))
