"""Writes the two files of a store's site: `index.html` for people, and `latest.json` for scripts."""

import functools
from collections import defaultdict
from datetime import date
from urllib.parse import quote, urlencode

import jinja2

from nightrig.report import html_pages
from nightrig.report.text import label, tally
from nightrig.values.base import FORMAT, encode
from nightrig.values.result import Cause
from nightrig.values.site import OLD_NIGHT, JobNight, ListedRun, Overview

INDEX, LATEST = "index.html", "latest.json"

MARKS = {INDEX: b'<meta name="generator" content="nightrig">', LATEST: b'"generator": "nightrig"'}
"""Each file of the site has this text. A file without it belongs to someone else."""


def site_files(overview: Overview) -> dict[str, bytes]:
    """Returns the files by name. There is no `latest.json` before the first night."""
    files = {INDEX: _index(overview)}
    if overview.newest:
        files[LATEST] = _latest(overview, overview.newest)
    return files


def _latest(overview: Overview, newest: ListedRun) -> bytes:
    jobs = [
        {"id": job, "verdict": night.job.verdict, "run": night.run.id, "started": night.run.started}
        for job, night in overview.current.items()
    ]
    return encode(
        {
            "format": FORMAT,
            "generator": "nightrig",
            "id": newest.id,
            "started": newest.started,
            "verdict": newest.verdict,
            "folder": newest.folder,
            "report": _address(newest),
            "overall": overview.verdict,
            "jobs": jobs,
        }
    )


def _index(overview: Overview) -> bytes:
    style, script = html_pages.assets("report.css", "site.css"), html_pages.assets("site.js")
    jobs_by_run, names, months = defaultdict(list), defaultdict(list), defaultdict(list)
    for job, night in overview.current.items():
        jobs_by_run[night.run.folder].append(job)
    for name, folder in overview.names.items():
        names[folder].append(name)
    for run in overview.runs:
        months[f"{run.folder[:4]}-{run.folder[4:6]}"].append(run)
    earlier_jobs = {job for night in overview.nights for job in night} - overview.current.keys()
    page = _template().render(
        site=overview,
        newest=overview.newest,
        runs={run.folder: run for run in overview.runs},
        jobs=[*overview.current, *sorted(earlier_jobs)],
        days=[date.fromisoformat(next(iter(night.values())).run.started[:10]) for night in overview.nights],
        jobs_by_run=jobs_by_run,
        stopped=_stopped_runs(overview),
        names=names,
        months=months,
        age=functools.partial(_age, overview),
        last_seen=functools.partial(_last_seen, overview),
        overdue_hours=round(OLD_NIGHT.total_seconds() / 3600),
        style=style,
        script=script,
        policy=html_pages.policy(style, script),
    )
    return page.encode()


@functools.cache
def _template() -> jinja2.Template:
    environment = html_pages.environment()
    environment.globals |= {"address": _address, "state": _state, "cell": _cell}
    return environment.get_template("site.html.j2")


def _address(run: ListedRun, **place: str) -> str:
    """Returns the address of the run's report, from the store's root. `place` leads to a part of it."""
    page = "/".join(quote(name, safe="") for name in (run.folder, run.page))
    return f"{page}#{urlencode(place)}" if place else page


def _stopped_runs(overview: Overview) -> list[ListedRun]:
    """Returns the stopped runs that are newer than the night which the site shows for one of their jobs."""

    def is_newer(run: ListedRun) -> bool:
        shown = [overview.current[job].run for job in run.jobs if job in overview.current]
        if shown:
            return any(night.order < run.order for night in shown)
        return overview.newest is None or overview.newest.order < run.order

    return [run for run in overview.runs if run.kind == "stopped" and is_newer(run)]


def _state(night: JobNight) -> str:
    """Returns a job's result in a few words."""
    if not night.job.answered and night.job.verdict != "pass":
        return "no answer"
    new = sum(night.job.causes.values())
    return f"{new:,} new" if new and night.job.verdict == "fail" else night.job.verdict


def _cell(night: JobNight) -> tuple[str, str]:
    """Returns the mark in a cell of the matrix, and the text that explains it."""
    job, new = night.job, sum(night.job.causes.values())
    mark = "" if job.verdict == "pass" else "?" if not job.answered else str(new) if 0 < new < 100 else "!"
    facts = (job.problem, tally(job.counts), job.torch and f"torch {job.torch}")
    return mark, label(" · ".join([f"{night.run.started[:10]}: {job.verdict}", *filter(None, facts)]), 600)


def _last_seen(overview: Overview, cause: Cause) -> ListedRun:
    """Returns the last run whose report shows the cause."""
    results = (result for night in (*overview.nights, overview.current) for result in night.values())
    return max(
        (each.run for each in results if cause.id in each.job.causes),
        key=lambda run: run.order,
        default=overview.runs[0],
    )


def _age(overview: Overview, cause: Cause) -> int | None:
    """Returns the days from the cause's first bad night to the newest night."""
    if not (cause.first_bad and cause.first_bad.date and overview.newest):
        return None
    return max(
        0, (date.fromisoformat(overview.newest.started[:10]) - date.fromisoformat(cause.first_bad.date)).days
    )
