"""Settings, rights, locks, and servers that are promoted, purged or restored."""

import json
import os
import shutil
import threading
import time
from bisect import bisect_right
from contextlib import ExitStack, closing, suppress
from copy import copy

import pymysql
import pytest

from ismstream.config.project import System
from ismstream.databases.mysql.log.server import FILE_SHIFT, BinaryLog
from ismstream.databases.mysql.log.snapshot import MySqlSnapshot
from ismstream.databases.pool import Database
from ismstream.model.errors import Diverged, Misconfigured, Superseded, Unavailable
from tests.log.mysql.servers import followed, on, replicate, take_address
from tests.log.mysql.test_mirror import ROWS, TABLE
from tests.scratch import Scratch
from tests.servers import MariaDb, MySql, until

KINDS = pytest.mark.parametrize("kind", [MariaDb, MySql])


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda kind, **settings: stack.enter_context(followed(kind, **settings))


def errors_of(service):
    return "\n".join(
        text for _, notes in service.source.check(service.task.position) for level, text in notes if level == "error"
    )


def many(first, count):
    return "insert into t values " + ", ".join(f"({first + at}, 0, 'some')" for at in range(count))


@KINDS
def test_a_promoted_replica_is_followed_on_in_the_middle_of_a_transaction(start, scratch, follow, kind):
    primary, replica = start(kind, server_id=1), start(kind, server_id=2, binlog_row_event_max_size=1024)
    replicate(replica, primary)
    (origin := Scratch(primary)).run(TABLE, ROWS)
    service = follow(origin, scratch(), source={"max_transaction_size": "64kB"})
    service.after("update t set n = 4", "flush local binary logs")
    if kind is MySql:
        service.after(f"set gtid_next = 'automatic:{origin.name}'", "delete from t where id = 1")
    origin.run(many(10, 20_000), "update t set n = 5 where id < 20")

    def has_all():
        with suppress(pymysql.Error):
            return on(replica, origin).count("t where n = 5")

    until(has_all)
    entry = service.state.ledger.get(service.task.id, service.next_block().number)
    take_address(replica, primary)
    with pytest.raises((Unavailable, Superseded)):
        service.drain()
    service.restart()
    assert service.recorder.reread(entry)[0] == entry
    assert service.source._playback.lsn == 0  # A place in the other server's log would hold every snapshot off.
    service.after("update t set n = 6 where id < 15")
    inserted = [change["id"] for change in service.changes("t") if change["#operation"] == "insert"]
    assert inserted == list(range(10, 20_010))


@KINDS
def test_a_server_that_lacks_what_was_read_or_what_comes_next_stops_the_service(start, scratch, follow, kind, tmp_path):
    server, other = start(kind, server_id=1), start(kind, server_id=2)
    (origin := Scratch(server)).run(TABLE, ROWS)
    purged, restored, moved = (follow(origin, scratch()) for _ in range(3))

    def stops(service, why):
        service.restart()
        with pytest.raises(Diverged, match=f"no longer has the changes after .*{why}.*ismstream backfill"):
            service.drain()

    purged.after()
    origin.run("flush binary logs", "update t set n = 1", "flush binary logs")
    until(
        lambda: (
            origin.run(f"purge binary logs to '{origin.run('show binary logs')[-1][0]}'", "show binary logs")[1:] == []
        )
    )
    stops(purged, "it answers")

    server.crash()
    shutil.copytree(data := server.host.folder / "data", tmp_path / "backup")
    server.start()
    for service in (restored, moved):
        service.after()
        service.after("update t set n = n + 1")
    server.crash()
    shutil.rmtree(data)
    shutil.copytree(tmp_path / "backup", data)
    for path in (data, *data.rglob("*")) if server.host.user else ():
        shutil.chown(path, server.host.user)
    server.start()
    time.sleep(1)  # A transaction is known by its place and its second, and no real restore is that quick.
    origin.run(*["update t set n = n + 10"] * 5)  # It has written past the position.
    stops(restored, "gone back")

    take_address(other, server)
    with closing(other.connect()) as connection:
        connection.cursor().execute(f"create database {origin.name}")
    stops(moved, "another server now, which lacks")


def test_without_gtids_the_log_is_followed_by_file_and_only_on_its_own_server(start, scratch, follow):
    server = start(MySql, gtid_mode="OFF", enforce_gtid_consistency="OFF", binlog_checksum="NONE")
    (origin := Scratch(server)).run(TABLE, ROWS, "create table other (n int) engine = MyISAM")
    service = follow(origin, scratch(), source={"tables": "t"})
    service.after()
    service.after("flush binary logs", "update t set n = 1")
    undone = ["savepoint a", "delete from t", "create temporary table x (n int)", "insert into other values (1)"]
    origin.run("begin", "update t set n = 2", *undone, "rollback to a", "commit")
    server.crash()
    server.start()
    service.restart()
    service.after("update t set n = n + 1")
    assert len(service.changes("t")) == 11
    server.crash()
    (server.host.folder / "data/auto.cnf").unlink()
    server.start()
    service.restart()
    with pytest.raises(Diverged, match="another server now, and without GTIDs"):
        service.drain()


def test_each_setting_that_hides_changes_is_named(start, scratch, follow):
    hiding = {"binlog_format": "MIXED", "binlog_row_image": "MINIMAL", "binlog_row_metadata": "NO_LOG"}
    (origin := Scratch(start(MariaDb, **hiding, binlog_do_db="else"))).run(TABLE)
    service = follow(origin, scratch())
    assert all(f"{name} = {value}" in errors_of(service) for name, value in hiding.items())
    with pytest.raises(Misconfigured, match="names 2 more"):
        service.drain()
    origin.run(*(line for line in service.rig.cli("ddl").splitlines() if line.startswith("set ")))
    service.restart()
    assert "binlog_do_db = else" in errors_of(service)


def test_the_grants_that_ddl_prints_are_enough(origin, scratch, follow):
    user = f"{origin.name}@localhost"
    origin.run(TABLE, ROWS, f"create user {user}", f"grant select (id) on t to {user}")
    origin.run("create table c (id int primary key, j json, foreign key (id) references t (id) on delete cascade)")
    origin.run("insert into c values (1, '{}')", "create table old (n int) engine = MyISAM")
    (limited := copy(origin)).url = origin.url_at(origin.server.port, origin.name)
    service = follow(limited, scratch())
    assert "grant replication slave" in errors_of(service) and "may not read it" in errors_of(service)
    origin.run(*(line for line in service.rig.cli("ddl").splitlines() if line.startswith("grant")))
    service.readers.close()
    service.restart()
    assert errors_of(service).endswith("engine = InnoDB; Or list old under source.exclude.")
    service.after("drop table old", tables="tc")
    service.after("delete from t where id = 1", tables="tc")


@pytest.mark.parametrize("pauses", [True, False])
def test_a_snapshot_meets_the_log_while_others_commit(origin, scratch, follow, monkeypatch, pauses):
    origin.run("create table t (n int)")
    done = threading.Event()
    if not pauses:
        monkeypatch.setattr(MySqlSnapshot, "_in_a_pause", lambda _: None)

    def write():
        with closing(origin.connect()) as connection:
            while not done.wait(0.002):
                connection.cursor().execute("insert into t values (1)")

    threads = [threading.Thread(target=write) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for service in (services := [follow(origin, scratch()) for _ in range(4)]):
            service.drain()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    for service in services:
        service.after()


def test_a_snapshot_has_every_xa_commit_before_its_place(origin):
    origin.run("flush binary logs", "create table t (n int)")
    done, seen = threading.Event(), []

    def write(writer):
        with closing(origin.connect()) as connection:
            while not done.wait(0.002):
                xid = f"'{origin.name}{writer}'"
                for statement in (
                    f"xa start {xid}",
                    "insert into t values (1)",
                    f"xa end {xid}",
                    f"xa prepare {xid}",
                    f"xa commit {xid}",
                ):
                    connection.cursor().execute(statement)

    threads = [threading.Thread(target=write, args=[writer]) for writer in range(4)]
    with closing(Database("source", System.model_validate(origin.url))) as database, database.session() as session:
        for thread in threads:
            thread.start()
        try:
            with closing(MySqlSnapshot(log := BinaryLog(session), log.timeline, list)) as snapshot:
                for _ in range(int(os.environ.get("ISMSTREAM_SEEDS", 15))):
                    snapshot.lsn = 0
                    until(lambda: snapshot.is_ready(0))
                    seen.append((snapshot.lsn % 2**FILE_SHIFT, snapshot.reader.session.value("select count(*) from t")))
        finally:
            done.set()
            for thread in threads:
                thread.join()
    events = origin.run(f"show binlog events in '{origin.run('show binary logs')[-1][0]}'")
    ends = [end for *_, end, text in events if text.startswith("XA COMMIT")]
    assert [count for _, count in seen] == [bisect_right(ends, offset) for offset, _ in seen]


@pytest.mark.parametrize("origin", ["mysql8"], indirect=True)
def test_no_lock_is_asked_for_beside_a_long_statement(origin, scratch, follow, monkeypatch):
    origin.run(TABLE, ROWS)
    monkeypatch.setattr(MySqlSnapshot, "_in_a_pause", lambda _: None)
    service, flushes = follow(origin, scratch()), "show global status like 'Com_flush'"

    def read():
        with suppress(pymysql.OperationalError):
            origin.run("select sleep(100) from t limit 1")

    (reader := threading.Thread(target=read)).start()
    sleeping = "select id from information_schema.processlist where state = 'User sleep' and time > 1"
    [thread] = until(lambda: origin.column(sleeping))
    before = origin.run(flushes)
    assert "its long statements" in until(lambda: service.poll().waiting)
    assert origin.run(flushes) == before
    origin.run(f"kill query {thread}")
    reader.join()
    service.after()


def test_a_load_lets_go_for_ddl(origin, scratch, follow):
    origin.run(TABLE, many(0, 40_000))
    service = follow(origin, scratch(), source={"fetch_count": 10}, topic={"config": {"max.message.bytes": 65536}})
    until(lambda: service.poll() and service.changes("t"))
    (altering := threading.Thread(target=origin.run, args=["alter table t add extra int"])).start()
    until(lambda: service.source.report(service.recorder.position) and not altering.is_alive())
    service.rig.log_service()
    service.restart()
    service.after()


def test_the_commands_and_debeziums_format(origin, scratch, rig, kafka):
    origin.run(
        "create table t (id bigint unsigned primary key, flag boolean, at datetime(3), took time, bits bit(9), "
        "tags set('a', 'b'), y year)",
        "insert into t values (18446744073709551615, 2, '1970-01-01 00:00:01.5', '-01:00:01', 257, 'a,b', 2024)",
    )
    target, topic = scratch("postgresql"), f"{rig.prefix}.t"
    rig.cli("init", origin.url, target.url, "--follow", "log")
    assert "follow: log" in (rig.folder / f"topics/{origin.name}.yaml").read_text()
    (rig.folder / f"topics/{origin.name}.yaml").unlink()
    rig.systems(source=origin, target=target)
    rig.log_service(sinks={"copy": {"create": True}, "events": {"topic": topic, "format": "debezium"}})
    assert "the binary log, by GTIDs; tables: 1" in rig.cli("check") and "a,b" in rig.cli("preview", "orders")
    rig.deliver()
    rig.start()
    rig.reaches("running")  # Else `verify` has no service to wait for.
    origin.run("update t set y = 2025")
    assert "t: equal; 1 row" in rig.cli("verify", "orders", "--sink", "copy")
    until(lambda: "0.0 MB of the log are unread" in rig.cli("status"))
    payload = json.loads(kafka.records(topic)[-1][1])["payload"]
    row = {"id": "AP//////////", "flag": 2, "at": 1500, "took": -3601 * 10**6, "bits": "AQE=", "tags": "a,b"}
    assert (payload["before"], payload["after"]) == (row | {"y": 2024}, row | {"y": 2025})
    assert (payload["source"]["connector"], payload["source"]["db"]) == ("mysql", origin.name)
    rig.runs[0].stop()
    assert "deleted its task" in rig.cli("service", "remove", "orders", "--yes")
