import sys

from nightrig.parity.cli import run

if __name__ == "__main__":
    sys.exit(run())
