"""The source is safe from the service, and a gap in its log never passes in silence."""

import shutil
import signal
import subprocess
from contextlib import suppress
from dataclasses import replace

import httpx
import psycopg
import pytest

from ismstream.model.errors import Diverged, Misconfigured
from ismstream.supervisor.broker import free_port
from tests.rig import READ_TOKEN
from tests.scratch import Scratch
from tests.servers import Postgres, from_conda_forge, until

TABLE = "create table t (id int primary key)"
OWN_SLOT = "from pg_replication_slots where database = current_database() and not temporary"


def get(url):
    return httpx.get(url, headers={"Authorization": f"Bearer {READ_TOKEN}"}).text


def confirmed(origin):
    return origin.column(f"select confirmed_flush_lsn - '0/0' {OWN_SLOT}")[0]


def written(origin):
    return origin.column("select pg_current_wal_lsn() - '0/0'")[0]


def test_a_table_without_a_replica_identity_is_refused_and_its_updates_still_work(origin, scratch, follow):
    origin.run(TABLE, "create table bare (n int)", "insert into bare values (1)")
    service = follow(origin, scratch())
    with pytest.raises(Misconfigured, match=r"bare cannot be followed.*alter table public\.bare replica identity full"):
        service.drain()
    assert not origin.run("select from pg_publication") and not origin.run(f"select {OWN_SLOT}")
    service.after("alter table bare replica identity full", "update bare set n = 2", tables=["bare"])
    origin.run(
        "create table later (n int)", "insert into later values (1)", "alter table bare replica identity default"
    )
    assert "bare cannot be followed" in service.drain().refusal.cause
    service.after("update later set n = 2", "update bare set n = 3", "insert into t values (1)")
    service.after(
        "alter table later add primary key (n)", "alter table bare replica identity full", tables=["later", "bare"]
    )
    assert service.drain().refusal is None


def test_a_table_that_loses_its_key_is_unpublished_while_nothing_is_fetched(origins, scratch, follow):
    (origin := origins()).run(TABLE, "insert into t values (1)")
    (service := follow(origin, scratch())).after()
    service.restart()
    origin.run("alter table t drop constraint t_pkey")
    service.source.report(service.recorder.position)
    assert origin.run("update t set id = 2 returning id") == [(2,)]


def test_a_new_partition_without_a_replica_identity_is_never_published(origin, scratch, follow):
    origin.run("create table t (n int) partition by list (n)", "create table t1 partition of t for values in (1)")
    (service := follow(origin, scratch())).after("alter table t1 replica identity full", "insert into t values (1)")
    origin.run("create table t2 partition of t for values in (2)", "insert into t values (2)")
    assert "t2 cannot be followed" in service.drain().refusal.cause
    service.after("update t set n = n", "alter table t2 replica identity full")


def test_the_slot_is_confirmed_only_as_far_as_the_sinks_are_and_moves_on_while_the_tables_are_quiet(
    origin, scratch, rig
):
    origin.run(TABLE, "create table other (pad text)")
    (target := scratch("postgresql")).run(TABLE)
    origin.run(f"alter database {origin.name} set wal_sender_timeout = '2s'")
    rig.systems(source=origin, target=target)
    rig.log_service(source={"tables": ["t"]}, sinks={"copy": {}})
    url, run = rig.open_console(), rig.start()
    until(lambda: rig.status()["serial"])
    origin.run("insert into other select repeat('x', 1000) from generate_series(1, 3000)")
    quiet = written(origin)
    until(lambda: confirmed(origin) >= quiet)

    lock, before = target.begin("lock table t"), written(origin)
    for id_ in range(12):  # More blocks than may be under way, for longer than the server waits for a sign of life.
        origin.run(f"insert into t values ({id_})", "select pg_sleep(0.1)")
    origin.run("insert into other select repeat('x', 1000) from generate_series(1, 3000)", "select pg_sleep(2)")
    until(lambda: rig.status()["log"]["held_bytes"] > 3_000_000)
    assert confirmed(origin) < before + 100_000 and "MB of WAL" in rig.cli("status")
    assert 'ismstream_log_held_bytes{service="orders"}' in get(f"{url}/metrics") and "WAL held" in get(
        f"{url}/services/orders"
    )
    lock.execute("commit")
    until(lambda: target.count("t") == 12 and confirmed(origin) > before + 3_000_000)
    assert "retrying" not in run.log
    assert origin.column(f"select to_jsonb(s) ->> 'failover' {OWN_SLOT.replace('slots', 'slots s')}") in (
        [None],
        ["true"],
    )


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (["select pg_drop_replication_slot('s')"], "the slot s is gone"),
        (
            ["select pg_drop_replication_slot('s')", "select pg_create_logical_replication_slot('s', 'pgoutput')"],
            "it was made anew",
        ),
        (["drop publication s"], "the publication s is gone"),
    ],
)
def test_a_slot_or_publication_that_is_lost_stops_the_service(origin, scratch, follow, harm, cause):
    origin.run(TABLE)
    (service := follow(origin, scratch(), source={"slot": "s"})).after()
    service.restart()
    origin.run("insert into t values (1)", *harm)
    with pytest.raises(Diverged, match=f"no longer has the changes after .* {cause}"):
        service.drain()


def test_a_table_that_was_out_of_the_publication_is_loaded_anew(origin, scratch, follow):
    origin.run(TABLE, "insert into t values (1)")
    (service := follow(origin, scratch(), source={"slot": "s"})).after()
    service.after("alter publication s drop table t", "delete from t", "alter publication s add table t")


@pytest.mark.parametrize("programs", [None, "postgresql-18"])
def test_a_crash_repeats_nothing_and_a_restore_or_an_invalidated_slot_stops(scratch, follow, programs):
    with Postgres(programs and from_conda_forge(programs), fsync="off", max_slot_wal_keep_size="32MB") as server:
        (origin := Scratch(server)).run("create table t (id int)", "alter table t replica identity full")
        (service := follow(origin, scratch())).after()
        data, backup = server.host.folder / "data", server.host.folder / "backup"

        def crash(meanwhile=lambda: None):
            server.crash()
            meanwhile()
            server.start()
            service.restart()

        service.after("insert into t values (1)")
        crash(lambda: subprocess.run(["cp", "-a", data, backup], check=True))
        assert confirmed(origin) < service.recorder.position.offset["lsn"]
        service.after(
            "insert into t values (2)", "create table other as select generate_series(1, 9000)", "drop table other"
        )
        assert service.target.count("t") == 2

        service.restart()
        origin.run(*["select pg_logical_emit_message(true, '', '')", "select pg_switch_wal()"] * 5, "checkpoint")
        with pytest.raises(Diverged, match="the server has invalidated the slot"):
            service.drain()

        crash(lambda: shutil.rmtree(data) or backup.rename(data))
        for _ in range(2):  # The second time, the restored source has written past the position.
            with pytest.raises(Diverged, match="its log has gone back to"):
                service.drain()
            origin.run("insert into t select generate_series(1, 30000)")
            service.restart()
        service.source.close()


@pytest.mark.parametrize("lost", ["insert into t values (2)", "insert into other values (1)"])
def test_a_restored_source_is_noticed_although_it_has_written_past_the_position(scratch, follow, lost):
    with Postgres(fsync="off") as server:
        (origin := Scratch(server)).run(TABLE, "create table other (n int)")
        (service := follow(origin, scratch(), source={"tables": ["t"]})).after()
        service.after("insert into t values (1)")
        data, backup = server.host.folder / "data", server.host.folder / "backup"
        steps = (
            lambda: subprocess.run(["cp", "-a", data, backup], check=True),
            lambda: shutil.rmtree(data) or backup.rename(data),
        )
        for step in steps:
            server.crash()
            step()
            server.start()
            service.restart()
            if step is steps[0]:
                service.after(lost, "insert into other select generate_series(1, 500)")
        origin.run("insert into t values (3)", "insert into other select generate_series(1, 5000)")
        with pytest.raises(Diverged, match="as after a restore"):
            service.drain()
        service.source.close()


def test_the_service_goes_on_at_a_promoted_standby(scratch, follow):
    programs = from_conda_forge("postgresql-18")
    with Postgres(programs, fsync="off") as server:
        (origin := Scratch(server)).run(TABLE)
        (service := follow(origin, scratch())).after()
        host, port = server.host, free_port()
        link = f"--dbname=host=127.0.0.1 port={server.port} user=postgres dbname=postgres"
        host.set_up(programs / "pg_basebackup", link, "-RCS", "standby", "-D", "standby", "-c", "fast", "--no-sync")
        command = [programs / "postgres", "-D", "standby", *host.command[3:], "--hot_standby_feedback=on"]
        standby = host.run(*command, f"--port={port}", "--sync_replication_slots=on")
        try:

            def is_synchronized():
                service.after("select pg_log_standby_snapshot()")
                with suppress(psycopg.OperationalError), psycopg.connect(origin.url_at(port)) as link:
                    return link.execute("select 1 from pg_replication_slots where synced and not temporary").fetchall()

            until(is_synchronized)
            service.after("insert into t values (1)")
            until(
                lambda: origin.run(
                    "select 1 from pg_stat_replication where application_name = 'walreceiver' "
                    "and replay_lsn = pg_current_wal_lsn()"
                )
            )
            server.crash()
            with psycopg.connect(origin.url_at(port)) as link:
                link.execute("select pg_promote()")
        finally:
            standby.send_signal(signal.SIGINT)
            standby.wait()
        host.command = command
        server.start()
        service.restart()
        last = service.state.ledger.get(service.task.id, service.task.last_block)
        before, after = last.offsets
        with pytest.raises(Diverged):  # as for a block whose WAL has not reached the standby
            service.recorder.reread(replace(last, offsets=[before, after | {"lsn": after["lsn"] + 2**32}]))
        service.after("insert into t values (2)")
        assert [row["id"] for row in service.changes("t")] == [1, 2]
        service.source.close()


def test_check_names_what_is_missing_and_ddl_prints_what_mends_it(origin, scratch, rig):
    user = origin.name
    origin.run(TABLE, "insert into t values (1)", "create table bare (n int)", f"create role {user} login")
    rig.systems(source=origin.url_at(origin.server.port, user), target=(target := scratch()))
    rig.log_service(source={"tables": ["t", "bare", "new"]})
    said = rig.cli("check", status=1)
    assert f"alter role {user} replication;" in said and "there is no publication" in said
    assert f"alter table public.bare replica identity full; grant select on bare to {user}; alter publication" in said
    origin.run(*(line for line in rig.cli("ddl").splitlines() if not line.startswith("--")))
    assert "no table matches new" in rig.cli("check")
    rig.deliver()
    assert target.count("t") == 1
    origin.run("create table new (id int primary key)", f"grant select on new to {user}", "insert into t values (2)")
    assert "add table only public.new;" in rig.deliver(status=1) and target.count("t") == 2
    origin.run("alter table bare replica identity default")
    assert "the application's updates of it can fail" in rig.cli("check", status=1)
    assert "cannot be followed; no difference in the others' 2 rows" in rig.cli("verify", "orders", status=1)
    said = rig.cli("service", "remove", "orders", "--yes")
    assert (
        "dropped the slot" in said
        and "drop publication" in said
        and not origin.run(f"select {OWN_SLOT}")
        and origin.run("select 1 from pg_publication")
    )


def test_check_names_each_setting_of_the_server(local_rig):
    settings = {"wal_level": "replica", "max_replication_slots": 1, "synchronous_standby_names": "*"}
    with Postgres(fsync="off", synchronous_commit="local", **settings) as server:
        (origin := Scratch(server)).run(TABLE)
        local_rig.systems(source=origin, target="sqlite:///copy.db")
        local_rig.log_service()
        said = local_rig.cli("check", status=1)
    assert (
        "set wal_level = logical;" in said and "set max_replication_slots = " in said and "synchronous_standby" in said
    )
