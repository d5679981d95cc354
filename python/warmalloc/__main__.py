"""`python -m warmalloc`."""

import sys

from warmalloc.cli import main

if __name__ == "__main__":
    sys.exit(main())
