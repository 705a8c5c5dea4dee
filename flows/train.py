"""`python -m flows.train +model=NAME OVERRIDES`: run or resume the pipeline."""

import sys

from flows.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
