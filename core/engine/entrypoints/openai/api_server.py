"""`python -m engine.entrypoints.openai.api_server` is `engine serve`."""

import sys

from engine.cli.main import main

if __name__ == "__main__":
    main(["serve", *sys.argv[1:]])
