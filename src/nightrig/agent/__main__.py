"""`python __main__.py IN OUT`: runs the attempt that IN/order.json describes, and writes to OUT."""

import os
import sys

if __name__ == "__main__":
    # Python put this folder first on the path, where its modules would hide others of the same name.
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    sys.path.insert(0, os.path.dirname(os.path.dirname(here)))

    from pathlib import Path

    from nightrig.agent.attempt import main

    sys.exit(main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute()))
