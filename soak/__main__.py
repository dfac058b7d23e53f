"""A storm of faults on loopback, and a count of what it has cost. Exits 1 unless that is nothing."""

import argparse
import signal
import sys
from functools import partial

from soak.bank import bank
from soak.feed import feed
from soak.fuzz import fuzz
from soak.project.run import soak_project
from soak.project.safeguards import OFF
from soak.run import soak
from soak.transfers import SOURCES, transfers

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m soak", description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--without", choices=["guard", "checkpoint", *OFF], help="switch this off, to see the checker fail"
    )
    parser.add_argument(
        "--follow", choices=["all", "serial", "log", *SOURCES], default="all", help="log is PostgreSQL's"
    )
    parser.add_argument("--files", type=int, help="send this many files to a watched directory instead")
    parser.add_argument("--fuzz", type=int, help="give each parser this many damaged inputs instead")
    parser.add_argument("--burst", type=int, default=30, help="the most faults at once, with --follow all")
    parser.add_argument("--round", action="append", help="a first round's events, as in pause:wal,add_a_sink:serial")
    given, say = parser.parse_args(), partial(print, flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its servers end with it.
    if given.fuzz:
        sys.exit(bool(fuzz(given.fuzz, given.seed)))
    if given.files:
        sys.exit(bool(feed(given.files, given.seed)))
    if given.follow == "all" and given.without in (None, *OFF):
        rounds = [[event.split(":") for event in events.split(",")] for events in given.round or ()]
        sys.exit(
            bool(
                soak_project(given.faults, given.seed, rounds=rounds, most=given.burst, without=given.without, say=say)
            )
        )
    if given.follow in SOURCES:
        sys.exit(bool(transfers(given.follow, given.faults, given.seed, say=say)))
    if given.follow == "log":
        sys.exit(bool(bank(given.faults, given.seed, say=say)))
    sys.exit(not soak(given.faults, given.seed, without=given.without, say=say).is_clean)
