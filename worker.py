"""`python worker.py` is `chainstay worker`."""

import sys

from chainstay.cli.main import main

if __name__ == "__main__":
    main(["worker", *sys.argv[1:]])
