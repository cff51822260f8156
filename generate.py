"""`python generate.py …` is `xlm generate …`."""

import sys

from xlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["generate", *sys.argv[1:]]))
