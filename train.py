"""`python train.py …` is `xlm train …`."""

import sys

from xlm.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
