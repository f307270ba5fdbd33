"""`parity speed`: the suite's measurements without pytest, and the table on stdout."""

from itertools import product

from nightrig.parity.check import describe_error
from nightrig.parity.exits import CommandError, ExitCode, say
from nightrig.parity.speed import table
from nightrig.parity.speed.measure import DIRECTIONS, NoGradient, complaint, measure
from nightrig.parity.speed.options import Options


def run_speed(options: Options) -> ExitCode:
    rows, problems = [], []
    for name, direction in product(options.workloads, DIRECTIONS):
        say(f"timing {name} {direction}")
        try:
            row = measure(name, direction, options)
        except NoGradient as reason:
            say(str(reason))
        except (CommandError, OSError):
            raise
        except Exception as error:
            problems.append(f"{name} {direction} failed: {describe_error(error)}")
        else:
            rows.append(row.cells())
            problems += filter(None, [complaint(row, options)])
    print(table.as_text(rows), flush=True)
    for problem in problems:
        say(problem)
    return ExitCode.FAILED if problems else ExitCode.PASS
