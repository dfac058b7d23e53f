"""A backfill beside the first load of the same table."""

import os
import shutil
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.bench import COLUMNS, FINGERPRINT, NAMES
from tests.log.follower import drop_slots
from tests.rig import Rig
from tests.servers import until

ROWS = 2_000_000


def _load_and_backfill(bench, source, kind):
    """The seconds of each. The backfill's are those of the whole command, its start and its counting included."""
    target = bench.target(f"create table second ({COLUMNS})", server=bench.logical)
    rig = Rig(Path(tempfile.mkdtemp(prefix="ismstream-benchmark-")), bench.kafka)
    rig.environment, rig.forks = dict(os.environ), False
    rig.systems(source=source, target=target)
    own = {"key": "seq"} if kind == "serial with a key" else {}
    configure, first = rig.log_service if kind == "log" else rig.service, {"copy": {"table": "copy", **own}}
    configure(sinks=first)
    rig.operate(lambda operator: operator.pause(5))
    run = rig.start()
    try:
        run.logged("started the sink")
        time.sleep(4)
        started = time.monotonic()
        rig.operate(lambda operator: operator.resume())
        until(lambda: target.column("select max(seq) from copy") == [ROWS], 300)
        loaded = time.monotonic() - started
        configure(sinks=first | {"second": {"table": "second", **own}})
        run.logged("the new sink second")
        target.run("checkpoint")
        started = time.monotonic()
        rig.cli("backfill", "orders")
        filled = time.monotonic() - started
    finally:
        run.kill()
        drop_slots(source)
        shutil.rmtree(rig.folder)
    names = ", ".join(NAMES)
    assert target.run(FINGERPRINT.format(names, "second")) == source.run(FINGERPRINT.format(names, "orders"))
    bench.drop(target)
    return loaded, filled


def backfill(bench):
    """Two million rows into a sink that was added to a running service, beside that service's first load"""
    source = bench.orders(ROWS, server=bench.logical)
    for kind in ("serial", "serial with a key", "log"):
        rounds = [_load_and_backfill(bench, source, kind) for _ in range(int(os.environ.get("ISMSTREAM_ROUNDS", 3)))]
        loaded, filled = map(median, zip(*rounds, strict=True))
        print(f"  {kind}: {ROWS / filled:,.0f} rows/s, {loaded / filled:.2f} of the first load", flush=True)
