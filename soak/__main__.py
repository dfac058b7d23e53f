"""A storm of faults on loopback, and a count of what it has cost. Exits 1 unless that is nothing."""

import argparse
import sys
from functools import partial

from soak.bank import bank
from soak.feed import feed
from soak.fuzz import fuzz
from soak.run import soak
from soak.transfers import SOURCES, transfers

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--without", choices=["guard", "checkpoint"], help="switch this off, to see the checker fail")
    parser.add_argument("--follow", choices=["serial", "log", *SOURCES], default="serial", help="log is PostgreSQL's")
    parser.add_argument("--files", type=int, help="send this many files to a watched directory instead")
    parser.add_argument("--fuzz", type=int, help="give each parser this many damaged inputs instead")
    given = parser.parse_args()
    if given.fuzz:
        sys.exit(bool(fuzz(given.fuzz, given.seed)))
    if given.files:
        sys.exit(bool(feed(given.files, given.seed)))
    if given.follow in SOURCES:
        sys.exit(bool(transfers(given.follow, given.faults, given.seed, say=partial(print, flush=True))))
    if given.follow == "log":
        sys.exit(bool(bank(given.faults, given.seed, say=partial(print, flush=True))))
    sys.exit(not soak(given.faults, given.seed, without=given.without, say=partial(print, flush=True)).is_clean)
