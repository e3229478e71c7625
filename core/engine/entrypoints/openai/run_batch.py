"""`python -m engine.entrypoints.openai.run_batch` is `engine run-batch`."""

import sys

from engine.cli.main import main

if __name__ == "__main__":
    main(["run-batch", *sys.argv[1:]])
