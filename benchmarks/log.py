"""Following PostgreSQL's log, beside its own subscriber, Debezium and the COPY pipe."""

import os
import statistics
import threading
import time
from contextlib import closing
from functools import partial

from benchmarks.bench import FINGERPRINT, NAMES, Stopwatch, add_orders, compare, peak
from benchmarks.peers import followers
from benchmarks.peers.others import connect_files, pipe
from ismstream.kafka.topics import Topics
from soak.bank import BALANCES, SUMS, make_bank, pgbench
from tests.log.follower import contents
from tests.scratch import Scratch
from tests.servers import until

TRANSACTIONS, ROWS, BULK = 100_000, 1_000_000, 10_000
_ORDERS = FINGERPRINT.format(", ".join(NAMES), "orders")
_BANK = [f"pgbench_{table}" for table in BALANCES]
_UNSYNCED = {**os.environ, "PGOPTIONS": "-c synchronous_commit=off"}


def _banks(bench):
    """The history gets a key, which Debezium's sink needs."""
    pair = make_bank(bench.logical, 10), make_bank(bench.logical, 10)
    for database in pair:
        database.run("alter table pgbench_history add hid serial primary key, replica identity default")
    return pair


def _transact(source, *options, **settings):
    return pgbench(source, "--no-vacuum", "--protocol=prepared", *options, check=True, **settings)


def _level(source, target, last, whole, seconds=0.02):
    """Returns a function that waits until the target is as the source is now. `last` is the cheaper query."""
    wanted = source.run(last), source.run(whole)

    def wait(stopwatch=None):
        with closing(target.connect()) as link:
            deadline = time.monotonic() + 400
            while True:
                if link.execute(last).fetchall() == wanted[0]:
                    result = stopwatch and stopwatch.stop()
                    if link.execute(whole).fetchall() == wanted[1]:
                        return result
                assert time.monotonic() < deadline
                time.sleep(seconds)

    return wait


def _backlog(bench, follower, pair, tables, write, last, whole):
    """The log's sender is stopped while the backlog is written. The clock runs from when it goes on."""
    source, target = pair
    with follower(bench, source, target, tables) as roles:
        sender = followers.sender(source)
        write(source, True)
        _level(source, target, last, whole)()
        sender.suspend()
        try:
            write(source, False)
            source.run("checkpoint")
            wait = _level(source, target, last, whole)
            roles |= {"sender": sender}
            before = {role: sum(process.cpu_times()[:2]) for role, process in roles.items()}
            stopwatch = Stopwatch(os.getpid())
        finally:
            sender.resume()
        result = wait(stopwatch)
        result.role_seconds = {role: sum(one.cpu_times()[:2]) - before[role] for role, one in roles.items()}
        result.megabytes = {role: peak(one.pid) for role, one in roles.items()}
    bench.drop(source, target)
    return result


def _of_pgbench(bench, follower):
    def write(source, is_warm_up):
        _transact(source, "--client=2", f"--transactions={500 if is_warm_up else TRANSACTIONS // 2}", env=_UNSYNCED)

    return _backlog(bench, follower, _banks(bench), _BANK, write, "select max(hid) from pgbench_history", SUMS)


def _of_inserts(bench, follower, rows=ROWS, each=BULK):
    def write(source, is_warm_up):
        bulks = (add_orders(first, first + each - 1) for first in range(BULK + 1, BULK + rows, each))
        source.run(*[add_orders(1, BULK)] if is_warm_up else bulks)

    pair = bench.orders(0, server=bench.logical), bench.orders(0, server=bench.logical)
    return _backlog(bench, follower, pair, ["orders"], write, "select max(seq) from orders", _ORDERS)


def log_backlog(bench):
    """A backlog of pgbench transactions and one of bulk inserts, beside PostgreSQL's subscriber and Debezium"""
    without = os.environ.get("ISMSTREAM_WITHOUT", "").split()
    kinds = [
        kind for kind in (followers.ismstream, followers.subscriber, followers.debezium) if kind.__name__ not in without
    ]
    for title, count, run in (("pgbench", 4 * TRANSACTIONS, _of_pgbench), ("bulk", ROWS, _of_inserts)):
        if title not in without:
            ours, *others = compare(count, 3, **{kind.__name__: partial(run, bench, kind) for kind in kinds})
            ratios = (
                f"{ours / other:.2f} times the {kind.__name__}" for kind, other in zip(kinds[1:], others, strict=True)
            )
            print(f"  {title}: {', '.join(ratios)}", flush=True)


def log_load(bench):
    """The first load of a table, beside the COPY pipe"""
    source = bench.orders(2 * ROWS, server=bench.logical)

    def by_pipe():
        result = pipe(bench, source, target := bench.target(server=bench.logical))
        bench.drop(target)
        return result

    def by_load():
        target = bench.target(server=bench.logical)
        source.run("drop table if exists first", "create table first (id int primary key)")
        sinks = {"copy": {"create": True, "tables": {"orders": {"table": "copy"}}}}
        with followers.project(bench, source, target, source={"tables": ["first", "orders"]}, sinks=sinks) as rig:
            source.run("alter table orders rename to later")  # It comes to match once all roles are up.
            run = rig.start()
            until(lambda: rig.status()["serial"], 120)
            run.child("producer").suspend()
            source.run("alter table later rename to orders")
            time.sleep(1.5)  # Its next look at the catalog is due.
            stopwatch = Stopwatch(run.process.pid)
            run.child("producer").resume()
            with closing(target.connect()) as link:
                while link.execute("select max(seq) from copy").fetchone() != (2 * ROWS,):
                    time.sleep(0.02)
            result = stopwatch.stop()
        assert target.run(_ORDERS.replace("orders", "copy")) == source.run(_ORDERS)
        bench.drop(target)
        return result

    ours, piped = compare(2 * ROWS, 5, load=by_load, pipe=by_pipe)
    print(f"  {ours / piped:.2f} of the pipe")


def log_latency(bench):
    """From the start of a pgbench transaction until it is visible, at 1,000 a second"""
    found = [_latency(bench) for _ in range(int(os.environ.get("ISMSTREAM_ROUNDS", 3)))]
    print(f"  the 99th percentile: {statistics.median(found):.0f} ms in the median round")


def _latency(bench):
    (source, target), seen = _banks(bench), []
    with followers.ismstream(bench, source, target), closing(target.connect()) as link:
        _transact(source, "--transactions=100")
        until(lambda: target.count("pgbench_history") == 100)
        (writer := threading.Thread(target=_transact, args=[source, "--rate=1000", "--time=40", "--client=4"])).start()
        end = None
        while end is None or seen[-1][1] < end:
            end = None if writer.is_alive() else source.count("pgbench_history")
            seen.append(link.execute("select localtimestamp, max(hid) from pgbench_history").fetchone())
            time.sleep(0.005)
    looks, delays = iter(seen), []
    at, highest = next(looks)
    for hid, began in source.run("select hid, mtime from pgbench_history where hid > 100 order by hid"):
        while highest < hid:
            at, highest = next(looks)
        delays.append(1000 * (at - began).total_seconds())
    assert target.run(SUMS) == source.run(SUMS)
    marks = statistics.quantiles(delays, n=100)
    times = f"median {marks[49]:.0f}, 99th percentile {marks[98]:.0f}, longest {max(delays):.0f}"
    print(f"  {len(delays) / 40:,.0f} a second; ms: {times}", flush=True)
    bench.drop(source, target)
    return marks[98]


def log_memory(bench):
    """Peak memory for one transaction of one million rows, and for one of five million"""
    totals = []
    for rows in (ROWS, 5 * ROWS):
        own = _of_inserts(bench, followers.ismstream, rows, rows).megabytes
        totals.append(sum(own.values()) - own.pop("sender"))
        print(f"  {rows:,} rows, MB: {', '.join(f'{role} {size:.0f}' for role, size in own.items())}", flush=True)
    print(f"  {totals[1] / totals[0]:.2f} times the memory")


def debezium_sink(bench):
    """Debezium's own JDBC sink rebuilds a table from a topic in format: debezium"""
    source, target = bench.orders(20_000, server=bench.logical), Scratch(bench.logical)
    more = "a boolean, b smallint, c real, d float8, e date, f time, g timestamp, h uuid, i jsonb, j bytea, k numeric"
    source.run(f"alter table orders {', '.join(f'add {column}' for column in more.split(', '))}")
    topic = f"{source.name}.orders"
    Topics(bench.kafka.cluster).create(topic, 1, 1, {})
    files = connect_files(bench, source, target, source.name, 500)
    sink = followers.jdbc_sink(files, [topic]) | {"schema.evolution": "basic"}
    with (
        followers.project(bench, source, target, sinks={"events": {"topic": topic, "format": "debezium"}}) as rig,
        followers.kafka_connect({"worker": files["worker"], "sink": sink}),
    ):
        rig.deliver()
        source.run(
            "update orders set a = true, b = -2, c = 0.5, d = 0.1, e = '2024-02-29', f = '01:02:03.000004', "
            "g = '2024-02-29 01:02:03.000004', h = gen_random_uuid(), i = '{\"x\": [1]}', j = '\\x00ff', k = 1.25, "
            "amount = -amount where seq % 3 = 0",
            "delete from orders where seq % 7 = 0",
            "update orders set seq = -seq where seq % 11 = 0",
        )
        rig.deliver()
        until(lambda: target.column("select to_regclass('orders')")[0], 180)
        query = "(select to_jsonb(o)::text from orders o) rows"
        until(lambda: time.sleep(1) or contents(target, query) == contents(source, query), 120)
    print(f"  equal: {target.count('orders'):,} rows of 19 columns, after a load, updates, deletes and changed keys")
