"""Lets `python -m usertune` run the command line."""

import sys

from usertune.cli import main

if __name__ == "__main__":
    sys.exit(main())
