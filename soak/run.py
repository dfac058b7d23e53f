"""One soak run: bursts of faults, between which the rows must flow again."""

import random
import time
from collections import Counter
from contextlib import closing
from statistics import median

from soak import checker
from soak.shop import Shop
from soak.site import BLOCK_ROWS, Site
from soak.storm import Storm

_RECOVERY_SECONDS = 240


def _await_rows(site, enough):
    """Returns for how long it waited, or None if they have not come."""
    started = time.monotonic()
    while not enough(site.mariadb.count("copy")):
        if time.monotonic() > started + _RECOVERY_SECONDS or site.rig.status()["state"] == "failed":
            return None
        time.sleep(0.3)
    return time.monotonic() - started


def soak(faults, seed, *, brokers=3, without=None, day_seconds=20, say=print):
    """`without` switches the `guard` or the `checkpoint` off, to show that the checker then fails."""
    with Site() as site:
        site.build(brokers, without)
        shop, done, torn, waits = Shop(site.source, seed, day_seconds), Counter(), 0, []
        shop.start()
        storm = Storm(site, random.Random(seed))

        def flows():
            before = site.mariadb.count("copy")
            waits.append(_await_rows(site, lambda count: count > before + BLOCK_ROWS))
            return waits[-1] is not None

        while flows() and done.total() < faults:
            done.update(names := storm.burst(faults - done.total()))
            with closing(site.postgres.connect()) as decider, closing(site.mariadb.connect()) as branch:
                torn = max(torn, checker.torn(decider, branch, BLOCK_ROWS))
            say(f"{done.total():4} faults, after {waits[-1]:.0f} s without any: {', '.join(names)}")
        rows, status = shop.close(), site.rig.status
        _await_rows(
            site, lambda count: count >= len(rows) or (without and status()["lag_rows"] == 0) or waits[-1] is None
        )
        if error := status()["error"]:
            say(f"the service says: {error}")
        for run in storm.runs:
            run.stop()
        with closing(site.postgres.connect()) as postgres, closing(site.mariadb.connect()) as mariadb:
            verdict = checker.check(rows, postgres, mariadb, site.files.folder, torn)
        tracebacks = [run.log for run in site.rig.runs if "Traceback" in run.log]
        for log in tracebacks or ([] if verdict.is_clean or without else [run.log for run in storm.runs]):
            say(log[max(0, log.find("Traceback") - 500) :][:5000] if tracebacks else log[-5000:])
        recoveries = sorted(filter(None, waits[1:])) or [0]
        say(", ".join(f"{name}: {count}" for name, count in done.most_common()))
        say(f"resets: {shop.day}; seconds until rows flow: median {median(recoveries):.0f}, most {max(recoveries):.0f}")
        say(f"{done.total()} faults: {verdict}")
        assert without or (done.total() == faults and not tracebacks), "the run did not get through"
        return verdict
