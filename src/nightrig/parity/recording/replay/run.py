"""A whole replay: what is left to do, the workers, the files and the verdict."""

from contextlib import closing

from nightrig.parity.exits import ExitCode, InfrastructureError, say
from nightrig.parity.recording.calls import Recording
from nightrig.parity.recording.replay import report
from nightrig.parity.recording.replay.chips import Chip
from nightrig.parity.recording.replay.journal import Journal, open_journal
from nightrig.parity.recording.replay.pool import Pool
from nightrig.parity.recording.replay.progress import Progress
from nightrig.parity.recording.replay.results import FAILURES, NOT_RUN, PASSED, SKIPPED, Result, Settings


def replay(recording: Recording, settings: Settings, chips: list[Chip], *, resume: bool) -> ExitCode:
    if not recording.calls:
        raise InfrastructureError("the recording holds no call, so nothing was compared")
    with open_journal(recording, settings, resume=resume) as journal:
        try:
            check_remaining(recording, settings, chips, journal)
        except KeyboardInterrupt:
            say(f"to continue, repeat the command with --resume {settings.out}")
            raise
        finally:
            rows = [
                (call, journal.results.get(at, Result(NOT_RUN))) for at, call in enumerate(recording.calls)
            ]
            report.write_tables(rows, settings.out)
    print("\n".join(report.summary(rows)))
    say(f"wrote {settings.out / 'results.csv'} and details.csv")
    if recording.truncated:
        say("the recording reached its limit, so the program's later calls are not in it")
    return verdict({result.status for _, result in rows}, settings)


def check_remaining(recording: Recording, settings: Settings, chips: list[Chip], journal: Journal) -> None:
    mixed, remaining = recording.mixed, {}
    for index, call in enumerate(recording.calls):
        if index in journal.results:
            continue
        if call.devices() - ({"cpu"} if mixed else set()):
            remaining[index] = call
        else:
            journal.add(index, Result(SKIPPED, "the program ran it on the CPU"))
    failed = sum(result.status in FAILURES for result in journal.results.values())
    progress = Progress(len(recording.calls), len(journal.results), failed)
    try:
        with closing(Pool(chips, settings, mixed, progress.warn).run(remaining)) as results:
            for index, result in results:
                journal.add(index, result)
                progress.advance(result.status in FAILURES)
    finally:
        progress.clear()


def verdict(statuses: set[str], settings: Settings) -> ExitCode:
    if statuses.intersection(FAILURES):
        return ExitCode.FAILED
    if NOT_RUN in statuses:
        raise InfrastructureError(f"no chip is usable; once one is, continue with --resume {settings.out}")
    if PASSED not in statuses:
        raise InfrastructureError("no call could be compared, so nothing is known about the device")
    return ExitCode.PASS
