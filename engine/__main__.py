"""`python -m oodlake`."""

import sys

from oodlake.cli import main

if __name__ == "__main__":
    sys.exit(main())
