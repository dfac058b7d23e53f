"""Following MySQL's log, beside its own replica and Debezium."""

import itertools
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from benchmarks.bench import compare, peak, rounds_of
from benchmarks.peers import followers
from benchmarks.peers.others import connect_command, connect_files
from ismstream.kafka.topics import Topics
from tests.log.mysql.servers import on, replicate
from tests.scratch import Scratch
from tests.servers import MySql, until

TRANSACTIONS, ROWS, BULK, ACCOUNTS = 100_000, 1_000_000, 10_000, 100_000
ROUNDS = int(os.environ.get("ISMSTREAM_ROUNDS", 3))
_REPLICAS = itertools.count(2)
_SIZES = {"accounts": ACCOUNTS, "tellers": 100, "branches": 10}
_TABLES = {
    **dict.fromkeys(_SIZES, "id int primary key, balance int, filler varchar(84)"),
    "history": "id int primary key, account int, delta int",
    "orders": "id bigint primary key, customer_id int, product_id int, qty int, amount decimal(12, 2), "
    "region varchar(9), note varchar(50), ordered_at timestamp(3)",
}
_UPDATE = "update {} set balance = balance + n % 999 + 1 where id = n * 7919 % {};"
_TRANSACT = f"""
create procedure transact(count int) begin
    declare n int default 1;
    while n <= count do
        start transaction;
        {" ".join(itertools.starmap(_UPDATE.format, _SIZES.items()))}
        insert into history values (n, n * 7919 % {ACCOUNTS}, n % 999 + 1);
        commit;
        set n = n + 1;
    end while;
end
"""
_SUMS = "select " + ", ".join(f"(select sum(balance) from {table})" for table in _SIZES)
_SUMS += ", (select count(*) from history), (select sum(amount * qty) from orders)"


def _server(**settings):
    """It is unsynced, so that neither writing the backlog nor the replica waits for the disk."""
    unsynced = {"innodb_flush_log_at_trx_commit": 2, "sync_binlog": 0, "innodb_buffer_pool_size": "1G"}
    return MySql(**MySql.FOLLOWED, **unsynced, default_time_zone="+00:00", **settings)


def _filled(database):
    for table, columns in _TABLES.items():
        zoned = columns.replace("timestamp", "timestamptz") if database.dialect == "postgresql" else columns
        database.run(f"create table {table} ({zoned})")
    for table, size in _SIZES.items():
        database.insert(table, [(id_, 0, "") for id_ in range(size)])
    return database


def _add_orders(source, count, each):
    source.run(
        *(
            f"insert into orders select n, n % 50000, n % 997, 1 + n % 9, n % 99999 / 100, elt(1 + n % 3, 'eu', 'us', "
            f"'asia'), concat('order ', md5(n)), from_unixtime(1704067200 + n * 1.234) from (select {first} + a.id + "
            f"b.id * {BULK} n from accounts a, accounts b where a.id < {BULK} and b.id < {each // BULK}) numbers"
            for first in range(1, count, each)
        )
    )


# Each of these three takes its position in the log and stops. It gives its target, and a context in which it runs.


def ismstream(stack, bench, source):
    target = _filled(Scratch(bench.postgres))
    rig = stack.enter_context(
        followers.project(bench, source, target, source={"initial_load": False}, sinks={"copy": {}})
    )
    rig.deliver()

    @contextmanager
    def running():
        yield rig.start()
        rig.runs[-1].stop()

    return target, running


def replica(stack, _bench, source):
    replicate(server := stack.enter_context(_server(server_id=next(_REPLICAS))), source.server)
    until(lambda: _has_all(server, source), 180)
    target = on(server, source)
    target.run("stop replica")

    @contextmanager
    def running():
        yield target.run("start replica")
        target.run("stop replica")

    return target, running


def debezium(stack, bench, source):
    target, folder = _filled(Scratch(bench.postgres)), Path(stack.enter_context(tempfile.TemporaryDirectory()))
    name, files = target.name, connect_files(bench, source, target, target.name, 10_000)
    topics = [f"{name}.{source.name}.{table}" for table in _TABLES]
    for topic in topics:
        Topics(bench.kafka.cluster).create(topic, 1, 1, {})
    stack.callback(Topics(bench.kafka.cluster).delete, topics, [f"connect-{name}-sink"])
    own = {key: value for key, value in files["source"].items() if key.startswith(("name", "max.", "poll.", "topic."))}
    own |= {key: files["source"][key] for key in ("database.hostname", "database.port", "database.user")}
    own |= {
        "connector.class": "io.debezium.connector.mysql.MySqlConnector",
        "database.server.id": int(name[-6:], 16),
        "database.include.list": source.name,
        "include.schema.changes": "false",
        "snapshot.mode": "no_data",
        "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
        "schema.history.internal.file.filename": "history",
    }
    sink = followers.jdbc_sink(files, topics) | {"dialect.postgres.unnest.insert.enabled": "true"}
    worker = files["worker"] | {"offset.flush.interval.ms": 1000}
    command = connect_command(folder, {"worker": worker, "sink": sink, "source": own})

    @contextmanager
    def running():
        with (folder / "log").open("ab") as log:
            process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            yield
        except BaseException:
            print((folder / "log").read_text()[-4000:])
            raise
        finally:
            process.terminate()
            process.wait()

    with running():  # It stores a position only with a change.
        until(lambda: time.sleep(1) or source.run("update branches set filler = now(6)") or _has_filler(target), 120)
        time.sleep(3)
    return target, running


def _has_filler(target):
    return target.count("branches where filler <> ''")


def _has_all(server, source):
    with closing(server.connect()) as connection:
        (cursor := connection.cursor()).execute(
            "select gtid_subset(%s, @@gtid_executed)", source.column("select @@gtid_executed")
        )
        return cursor.fetchone()[0]


def _timed(source, table, count, target, running):
    """The seconds for the whole backlog, at the speed from the first change that shows until the last."""
    wanted, first, deadline = source.run(_SUMS), None, time.monotonic() + 900
    with running() as run, closing(target.connect()) as connection:
        cursor, done = connection.cursor(), 0
        while done < count:
            assert time.monotonic() < deadline
            time.sleep(0.02)
            cursor.execute(f"select coalesce(max(id), 0) from {table}")
            [done], now = cursor.fetchone(), time.monotonic()
            first = first or (done and (now, done))
        while target.run(_SUMS) != wanted:  # Debezium's tables do not keep step.
            now = time.monotonic()
            assert now < deadline
        peaks = run and {role: peak(run.child(role).pid) for role in ("producer", "processor", "sink")}
    return (now - first[0]) * count / max(1, count - first[1]), peaks


def mysql_backlog(bench):
    """A backlog of small transactions and one of bulk inserts, beside MySQL's own replica and Debezium"""
    without = os.environ.get("ISMSTREAM_WITHOUT", "").split()
    kinds = [kind for kind in (ismstream, replica, debezium) if kind.__name__ not in without]
    cases = {
        "transactions": (
            "history",
            TRANSACTIONS,
            4,
            lambda source: source.run(_TRANSACT, f"call transact({TRANSACTIONS})"),
        ),
        "bulk": ("orders", ROWS, 1, lambda source: _add_orders(source, ROWS, BULK)),
    }
    for title, (table, count, each, write) in (case for case in cases.items() if case[0] not in without):
        with ExitStack() as stack:
            source = _filled(Scratch(stack.enter_context(_server())))
            waiting = {
                kind.__name__: [kind(stack, bench, source) for _ in range(rounds_of(kind.__name__, ROUNDS))]
                for kind in kinds
            }
            write(source)
            timed = partial(_timed, source, table, count)
            runs = {name: lambda own=own, timed=timed: timed(*own.pop())[0] for name, own in waiting.items()}
            ours, *others = compare(count * each, ROUNDS, **runs)
        ratios = (
            f"{ours / other:.2f} times the {kind.__name__}" for kind, other in zip(kinds[1:], others, strict=True)
        )
        print(f"  {title}: {', '.join(ratios)}", flush=True)


def mysql_memory(bench):
    """Peak memory for one transaction of one million rows, and for one of five million"""
    totals = []
    for rows in (ROWS, 5 * ROWS):
        with ExitStack() as stack:
            source = _filled(Scratch(stack.enter_context(_server())))
            follower = ismstream(stack, bench, source)
            _add_orders(source, rows, rows)
            peaks = _timed(source, "orders", rows, *follower)[1]
        totals.append(sum(peaks.values()))
        print(f"  {rows:,} rows, MB: {', '.join(f'{role} {size:.0f}' for role, size in peaks.items())}", flush=True)
    print(f"  {totals[1] / totals[0]:.2f} times the memory")
