"""Writes the scripts for the samples that crashed: `python -m nightrig.parity.checks ARTIFACTS_FOLDER`.

A job and `parity check` run this by themselves.
"""

import os
import sys

from nightrig.parity.checks.sweep import write_crash_scripts

if __name__ == "__main__":
    if len(sys.argv) != 2 or not os.path.isdir(sys.argv[1]):
        sys.exit("give the folder that holds the files parity-crash-*.table.json")
    os.environ["NIGHTRIG_ARTIFACTS"] = sys.argv[1]
    write_crash_scripts()
