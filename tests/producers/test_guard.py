"""Rows that commit late."""

import random
import threading
import time
from contextlib import closing, contextmanager

import pytest

from ismstream.producers.sources.serial.exact_guards import choose_guard
from tests.direct import Dial
from tests.scratch import Scratch
from tests.servers import Postgres, until

INSERT = "insert into orders (region, amount, qty) values ('eu', 1, 1)"


def reader_url(db):
    """A user with nothing but SELECT on the one table."""
    user = f"u{db.name}"
    if db.dialect == "postgresql":
        db.run(f"create role {user} login", f"grant select on orders to {user}")
    else:
        db.run(f"create user {user}@'127.0.0.1'", f"grant select on orders to {user}@'127.0.0.1'")
    return db.url_at(db.server.port, user)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(("end", "expected"), [("commit", [1, 2, 3]), ("rollback", [1, 3])])
def test_a_gap_is_held_exactly_as_long_as_its_transaction_is_open(direct, server_db, end, expected, restart):
    run = direct(reader_url(server_db.make_orders(1)))
    late = server_db.begin(INSERT)
    server_db.run(INSERT)
    for _ in range(3):
        waiting = run.drain()
        if restart:
            run.restart()
    assert run.serials() == [1]
    assert waiting.held and "open transaction" in waiting.waiting and "serial 2" in waiting.waiting
    late.execute(end)
    assert not run.drain().held
    assert run.serials() == expected


@pytest.mark.parametrize(
    "source",
    [
        {"query": "select o.seq, r.name from orders o join regions r on r.name = o.region"},
        {"query": "select seq + 0 as seq from orders", "guard": {"table": "orders"}},
        {
            "query": "select id + 0 as seq from (select seq as id from orders) o",
            "guard": {"table": "orders", "column": "seq"},
        },
    ],
)
def test_a_query_is_guarded_by_the_table_behind_its_serial(direct, server_db, source):
    server_db.make_orders().run("create table regions (name varchar(2))", "insert into regions values ('eu')")
    run = direct(server_db, source=source)
    late = server_db.begin(INSERT)
    server_db.run(INSERT)
    assert run.drain().held and run.source.guard.guarantee.startswith("exact")
    late.execute("commit")
    run.drain()
    assert run.serials() == [1, 2]


def test_writers_that_always_overlap_do_not_starve_the_guard(direct, server_db):
    run = direct(server_db.make_orders())
    server_db.begin(INSERT).execute("rollback")
    older = server_db.begin(INSERT)
    for _ in range(5):
        newer = server_db.begin(INSERT)
        older.execute("commit")
        older = newer
        run.drain()
    assert run.serials() == [2, 3, 4, 5, 6]
    older.execute("rollback")


@pytest.mark.parametrize("guard", ["auto", "timed"])
def test_a_backlog_full_of_gaps_is_read_in_full_blocks_after_one_wait(direct, server_db, guard):
    server_db.make_orders(3000).run("delete from orders where seq % 3 <> 0")
    clock = Dial("2024-01-01T00:00Z")
    run = direct(server_db, clock=clock, source={"fetch_count": 100, "guard": guard})
    assert run.drain().held == (guard == "timed")
    clock.now += 5
    assert not run.drain().held
    assert [len(block) for block in run.read()] == [100] * 10


def test_an_identity_column_and_a_prepared_writer_across_a_server_crash(direct, scratch):
    source = scratch("postgresql")
    source.run("create table orders (seq int generated always as identity, region text, amount int, qty int)")
    run = direct(source)
    source.begin(INSERT, "prepare transaction 'late'")
    source.run(INSERT)
    assert "a prepared transaction" in run.drain().waiting
    source.server.crash(), source.server.start()
    assert run.drain().held
    source.run("commit prepared 'late'")
    run.drain()
    assert run.serials() == [1, 2]


def test_mariadb_waits_for_a_statement_that_has_drawn_numbers_and_not_inserted_them(direct, scratch):
    source = scratch("mysql").make_orders()
    source.run("set global innodb_lock_wait_timeout = 50", "create unique index one_each on orders (qty)")
    run = direct(reader_url(source))
    blocker = source.begin("insert into orders (qty) values (7)")
    # It draws 2 and 3 at once, and waits for the blocker before it has written 3.
    stuck = threading.Thread(target=source.run, args=["insert into orders (qty) values (7), (8)"])
    stuck.start()
    until(lambda: source.run("select 1 from information_schema.processlist where info like 'insert%(7), (8)'"))
    source.run("insert into orders (qty) values (9)")
    assert "statements that are running" in run.drain().waiting
    blocker.execute("rollback")
    stuck.join()
    run.drain()
    assert run.serials() == [2, 3, 4]


def test_a_long_select_does_not_stall_mariadb_where_metadata_locks_are_shown(direct, scratch):
    source = scratch("mysql").make_orders(3)
    source.run("delete from orders where seq = 2", "select get_lock('slow', 0)")
    with closing(source.connect()) as holder:
        holder.cursor().execute("select get_lock('slow', 5)")
        reader = threading.Thread(target=source.run, args=["select get_lock('slow', 60) from orders"])
        reader.start()
        until(lambda: source.run("select 1 from information_schema.processlist where state = 'User lock'"))
        run = direct(source)
        run.drain()
    reader.join()
    assert run.serials() == [1, 3]


@pytest.mark.parametrize(
    ("dialect", "definition", "reason"),
    [
        ("postgresql", "seq int generated by default as identity (cache 20)", "CACHE 20"),
        ("postgresql", "seq int", "from the application"),
        ("mysql", "seq int", "not AUTO_INCREMENT"),
    ],
)
def test_the_guarantee_says_why_it_is_only_timed(direct, scratch, dialect, definition, reason):
    source = scratch(dialect)
    source.run(f"create table orders ({definition})")
    guarantee = direct(source).source.guard.guarantee
    assert guarantee.startswith("timed") and reason in guarantee


def test_a_standby_is_only_timed(direct):
    with Postgres(fsync="off") as server:
        source = Scratch(server).make_orders(1)
        source.run("checkpoint", "copy (select 1 where false) to program 'touch standby.signal'")
        server.crash(), server.start()
        run = direct(source)
        assert "standby" in choose_guard(run.source.reader, run.source.view, time.time).guarantee


def test_a_row_that_turns_up_in_a_passed_gap_is_delivered_once_and_counted(direct, db):
    db.run("create table orders (seq integer)")
    db.insert("orders", [(1,), (2,), (6,), (9,)])
    clock = Dial("2024-01-01T00:00Z")
    run = direct(db, clock=clock, source={"guard": {"method": "timed", "hold": "30s", "recheck": "1h"}})
    assert "hold of 30 s" in run.drain().waiting
    clock.now += 29
    db.insert("orders", [(3,)])
    run.drain()
    assert run.serials() == [1, 2, 3]
    clock.now += 1
    run.drain()
    for serials, wait in (((8, 4), 10), ((5,), 3000), ((), 1000), ((7,), 10)):
        for serial in serials:
            db.insert("orders", [(serial,)])
        clock.now += wait
        run.drain(), run.restart(), run.drain()
    assert run.read() == [[1, 2], [3], [6, 9], [4, 8], [5]], "7 came after the stated period"
    assert run.task.source.late_rows == 3
    for block in run.blocks:
        entry = run.state.ledger.get(block.task, block.number)
        assert run.recorder.reread(entry)[1].table()["seq"].to_pylist() == run.read()[block.number - 1]


def test_without_the_guard_a_late_row_does_not_change_a_block_that_is_read_again(direct, db):
    db.run("create table orders (seq integer)")
    db.insert("orders", [(1,), (3,)])
    run = direct(db, source={"guard": False})
    run.drain()
    db.insert("orders", [(2,)])
    assert run.recorder.reread(run.state.ledger.get(run.task.id, 1))[1].serials == [1, 3]


@contextmanager
def writers(source, count=8):
    stop = threading.Event()

    def write(seed):
        chance = random.Random(seed)
        with closing(source.connect()) as connection:
            cursor = connection.cursor()
            while not stop.is_set():
                cursor.execute("begin")
                for _ in range(chance.randint(1, 3)):
                    cursor.execute(INSERT)
                time.sleep(chance.choice([0, 0.01, 0.05, 0.3]) * chance.random())
                cursor.execute("rollback" if chance.random() < 0.15 else "commit")

    threads = [threading.Thread(target=write, args=[seed]) for seed in range(count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_eight_writers_lose_no_row_with_the_guard_and_do_without_it(rig, server_db, scratch):
    source, target = server_db.make_orders(), scratch().make_copy().make_copy("unguarded")
    rig.systems(source=reader_url(source), target=target)
    rig.service(source={"guard": {"recheck": "0s"}})  # No second look, so the guard alone must be right.
    rig.service("unguarded", source={"guard": False}, sinks={"copy": {"table": "unguarded"}})
    run = rig.start()
    with writers(source):
        until(lambda: target.count("copy") > 800)
        held = source.begin(INSERT, "select max(seq) from orders")
        until(lambda: (rig.status()["waiting_seconds"] or 0) > 1.5)
        run.kill()
        rig.start()
        until(lambda: target.count("unguarded") > target.count("copy") + 1500)
        status = rig.status()
        assert "transaction" in status["waiting"] and status["lag_seconds"] > 1
        held.execute("commit")
        caught_up = source.count("orders") + 800
        until(lambda: target.count("copy") > caught_up)
    last = source.orders()[-1][0]
    rig.applied(last), rig.applied(last, "unguarded")
    assert target.copied() == source.orders()
    print(f"without the guard: {source.count('orders') - target.count('unguarded')} of {source.count('orders')} lost")
    assert target.count("unguarded") < source.count("orders") - 10
