"""`python run.py ...` is `minrank train ...`."""

import sys

try:
    from minrank.cli.main import run
except ModuleNotFoundError as error:
    sys.exit(f"error: {error.name} is not installed. Run `pip install -e .` in this folder.")

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
