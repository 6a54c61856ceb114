"""`python train.py ...` is `classlab train ...`."""

import sys

from classlab.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
