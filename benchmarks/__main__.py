"""python -m benchmarks [peers|cold|scale|webhooks|console|batches]... [--only TEXT] [--rounds N]"""

import argparse
from importlib import import_module

import uvloop

from benchmarks.stage import machine, stage

PARTS = ("peers", "cold", "scale", "webhooks", "console", "batches")

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; by default all")
parser.add_argument("--only", default="", help="only the work whose name has this text")
parser.add_argument("--rounds", type=int, default=3, help="figures are the median of this many")
options = parser.parse_args()

print(machine(), end="\n\n")
for part in options.parts or PARTS:
    with stage() as set_up:
        uvloop.run(import_module(f"benchmarks.{part}").run(set_up, options.rounds, options.only))
