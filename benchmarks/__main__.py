"""python -m benchmarks [PART]... [--only TEXT] [--among NAMES] [--size SHARE] [--rounds N]"""

import argparse
from importlib import import_module

import uvloop

from benchmarks.stage import machine, stage

PARTS = ("peers", "cold", "scale", "agents", "sql", "nodes", "webhooks", "console", "batches", "load")

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; by default all")
parser.add_argument("--only", default="", help="only the work whose name has this text")
parser.add_argument("--among", default="", help="only these, with commas: contenders, or ways and stores in `nodes`")
parser.add_argument("--size", type=float, default=1, help="this share of the rows, runs and steps, for a quick look")
parser.add_argument("--rounds", type=int, default=3, help="figures are the median of this many")
options = parser.parse_args()

print(machine(), end="\n\n")
for part in options.parts or PARTS:
    with stage(options.size, options.among) as set_up:
        uvloop.run(import_module(f"benchmarks.{part}").run(set_up, options.rounds, options.only))
