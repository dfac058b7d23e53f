"""Latency under a steady load, and what many idle services cost."""

import os
import statistics
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psutil

from tests.rig import TOKEN, Rig
from tests.scratch import Scratch
from tests.servers import Kafka, until

_RATE, _COMMITS, _SECONDS = 1000, 100, 40
_SERVICES = 200


@contextmanager
def project(bench, source, target, kafka=None):
    with tempfile.TemporaryDirectory(prefix="ismstream-benchmark-") as folder:
        rig = Rig(Path(folder), kafka or bench.kafka)
        rig.environment, rig.forks = dict(os.environ), False
        rig.systems(source=source, target=target)
        try:
            yield rig
        finally:
            for run in rig.runs:
                run.kill()


def latency(bench):
    """From commit to visible, at 1,000 rows a second with interval: 50ms, beside an idle service and a slow one"""
    alone, beside = _latency(bench, is_slow=False), _latency(bench, is_slow=True)
    print(f"  beside a handler that sleeps for 10 s a block, the 99th percentile is {beside / alone:.2f} times as long")


def _latency(bench, is_slow):
    source, target, committed, delays = Scratch(bench.postgres).make_orders(1), Scratch(bench.postgres), {}, []
    target.run("create table copy (seq bigint primary key, region text, amount numeric(12, 2), qty integer)")
    statement = "insert into orders (region, amount, qty) select 'eu', n, n from generate_series(1, %s) n returning seq"

    def write():
        with closing(source.connect()) as link:
            started = time.monotonic()
            for turn in range(_COMMITS * _SECONDS):
                time.sleep(max(0, started + turn / _COMMITS - time.monotonic()))
                before = time.monotonic()  # Before the commit, which errs against us.
                committed[link.execute(statement, [_RATE // _COMMITS]).fetchall()[-1][0]] = before

    with project(bench, source, target) as rig, closing(target.connect()) as link:
        rig.service(source={"interval": "50ms"})
        source.make_orders(50_000 if is_slow else 1, "other")
        (rig.folder / "slow.py").write_text("import time\ndef rows(block):\n    time.sleep(10)\n    return block\n")
        sink = {"table": "other", "create": True} | ({"handler": "slow:rows"} if is_slow else {})
        rig.service("other", {"table": "other", "interval": "30s"}, {"copy": sink})
        rig.start()
        until(lambda: target.count("copy"), 90)
        (writer := threading.Thread(target=write)).start()
        started, seen = time.monotonic(), []
        while writer.is_alive() or seen[-1][1] < max(committed):
            [highest] = link.execute("select max(seq) from copy").fetchone()
            seen.append((time.monotonic(), highest))
            time.sleep(0.005)
    looks = iter(seen)
    at, highest = next(looks)
    for serial, moment in committed.items():
        while highest < serial:
            at, highest = next(looks)
        delays.append(1000 * (at - moment))
    assert target.orders("copy") == source.orders()
    marks, rate = statistics.quantiles(delays, n=100), _RATE * _SECONDS / (seen[-1][0] - started)
    print(
        f"  {rate:,.0f} rows/s; ms: median {marks[49]:.0f}, 99th percentile {marks[98]:.0f}, longest {max(delays):.0f}"
    )
    return marks[98]


def _many(rig, source):
    for n in range(_SERVICES):
        source.make_orders(10, f"orders{n}")
        rig.service(
            f"s{n}", {"table": f"orders{n}", "interval": "30s"}, {"copy": {"table": f"copy{n}", "create": True}}
        )


def start(bench):
    """200 new services from the start until all have delivered, beside ISMSTREAM_BASELINE if that is set"""

    def seconds(code=None):
        source, target = Scratch(bench.postgres), Scratch(bench.postgres)
        with Kafka() as kafka, project(bench, source, target, kafka) as rig:
            _many(rig, source)
            rig.environment |= {"PYTHONPATH": code, "PYTHONSAFEPATH": "1"} if code else {}
            started, _ = time.monotonic(), rig.start()
            done = "select count(*) from ismstream_checkpoint where last_serial = '10'"
            until(
                lambda: (
                    time.sleep(0.3)
                    or (
                        target.column("select to_regclass('ismstream_checkpoint')")[0]
                        and target.column(done) == [_SERVICES]
                    )
                ),
                300,
            )
            print(f"  {'the baseline' if code else 'this'}: {(taken := time.monotonic() - started):.1f} s", flush=True)
        return taken

    now = seconds()
    if code := os.environ.get("ISMSTREAM_BASELINE"):
        print(f"  {now / seconds(code):.2f} of the baseline's time")


def idle(bench):
    """200 idle services at the default interval, with the console: processor time, connections, and the overview"""
    source, target = Scratch(bench.postgres), Scratch(bench.postgres)
    with project(bench, source, target) as rig:
        _many(rig, source)
        http = httpx.Client(
            base_url=rig.open_console(), headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120, trust_env=False
        )
        run, started = rig.start(), time.monotonic()
        run.logged("started the console")
        while any(one["serial"] != 10 for one in http.get("/api/services").json()["services"]):
            time.sleep(2)
        print(f"  all have delivered {time.monotonic() - started:.0f} s after the start")
        time.sleep(65)
        family = [psutil.Process(run.process.pid), *run.children()]
        before, started = [sum(one.cpu_times()[:2]) for one in family], time.monotonic()
        time.sleep(60)
        shares = [
            (sum(one.cpu_times()[:2]) - used) / (time.monotonic() - started)
            for one, used in zip(family, before, strict=True)
        ]
        parts = ", ".join(
            f"{one.name().removeprefix('ismstream ')} {share:.1%}" for one, share in zip(family, shares, strict=True)
        )
        ports = [link.raddr.port for one in family for link in one.net_connections() if link.raddr]
        memory = sum(one.memory_full_info().pss for one in family) / 2**20
        print(f"  {sum(shares):.1%} of a core ({parts}); {memory:.0f} MB")
        print(
            f"  connections: {ports.count(bench.postgres.port)} to PostgreSQL, {ports.count(bench.kafka.port)} to Kafka"
        )
        for path in ("/", "/api/services"):
            times = [http.get(path).raise_for_status().elapsed.total_seconds() for _ in range(20)]
            print(f"  GET {path}: median {1000 * statistics.median(times):.0f} ms, longest {1000 * max(times):.0f} ms")
        source.add_orders(1, "orders0")
        until(lambda: target.count("copy0") == 11)
