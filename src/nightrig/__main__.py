import sys

from nightrig.cli import main

sys.exit(main())
