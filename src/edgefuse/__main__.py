"""`python -m edgefuse` is the `edgefuse` command."""

import sys

from edgefuse.cli import main

if __name__ == "__main__":
    sys.exit(main())
