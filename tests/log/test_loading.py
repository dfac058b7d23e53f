"""The first load, which meets the log exactly and goes on after a kill."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from ismstream.model.block import digest
from ismstream.model.errors import Diverged, Superseded
from ismstream.producers.publisher import make_block
from tests.log.test_mirror import LARGE
from tests.servers import until

SMALL = {"fetch_count": 10}


def reads(service, table, column="id"):
    return [row[column] for row in service.changes(table) if row["#operation"] == "read"]


def load_until(service, table):
    until(lambda: service.next_block() and reads(service, table))


def test_a_load_goes_on_after_its_last_key_and_no_finished_table_is_read_again(origin, scratch, follow):
    for table in "atz":
        origin.run(f"create table {table} (id int primary key, n int)")
        origin.run(f"insert into {table} select n * 10, 0 from generate_series(1, {5 if table == 'a' else 40}) n")
    service = follow(origin, scratch("postgresql"), source=SMALL)
    load_until(service, "t")
    assert reads(service, "t") == [10, 20, 30, 40, 50] and not reads(service, "z")
    origin.run(*(f"update {table} set n = 1" for table in "atz"))
    service.next_block()  # It is of the old snapshot.
    service.restart()
    origin.run(
        "insert into t values (15, 2), (395, 2)",
        "delete from t where id in (20, 390)",
        "update t set id = 385 where id = 30",
        "update t set id = 35 where id = 380",
        "update z set n = 2",
    )
    service.after(tables="atz")
    service.after("update t set n = 3", tables="atz")
    for table in "atz":
        assert sorted(reads(service, table)) == sorted(set(reads(service, table)))
    in_t = [(row["#operation"], row["id"]) for row in service.changes("t") if row["#operation"] in ("insert", "delete")]
    assert in_t == [("insert", 15), ("delete", 20), ("delete", 30), ("insert", 35)]
    assert {row["#operation"] for row in service.changes("z")} == {"read"}


def test_a_load_goes_on_in_the_server_s_order_of_a_key_with_several_parts(origins, scratch, follow):
    (origin := origins()).run(
        "create type mood as enum ('low', 'high')",
        "create table t (m mood, id bytea, at timestamptz, n int, body text, primary key (m, id, at))",
        "insert into t select m, int4send(n), '2020-01-01', 0 "
        "from unnest(enum_range(null::mood)) m, generate_series(1, 15) n",
    )
    service = follow(origin, scratch("postgresql"), source=SMALL)
    for _ in range(2):
        service.next_block()
        service.restart()
        origin.run("update t set n = n + 1")
    service.after()
    assert len(reads(service, "t")) == 30


def test_a_row_with_a_large_value_that_moves_into_the_loaded_part_arrives_whole(origins, scratch, follow):
    (origin := origins()).run(
        "create table t (id int primary key, body text)", "insert into t select generate_series(1, 30)"
    )
    origin.run(f"update t set body = {LARGE} where id = 30")
    (service := follow(origin, scratch(), source=SMALL)).next_block()
    service.restart()
    service.after("update t set id = 0 where id = 30")


@pytest.mark.parametrize("on_another_host", [False, True])
def test_a_table_without_a_key_is_staged_whole_and_so_survives_a_kill(origin, scratch, follow, on_another_host):
    origin.run("create table t (id int, pad text)", "alter table t replica identity full")
    origin.run("insert into t select n % 50, repeat('x', 1000) from generate_series(1, 9000) n")
    service = follow(origin, scratch("postgresql"), source={"fetch_count": 3000})
    load_until(service, "t")
    assert len(reads(service, "t")) == 3000
    if on_another_host:
        shutil.rmtree(service.project.home / "loads")
    service.restart()
    service.after("delete from t where id = 7", "insert into t values (1, 'new')")
    assert len(reads(service, "t")) == (3000 + 8821 if on_another_host else 9000)
    service.after()
    assert not list(service.project.home.glob("loads/*/*"))


@pytest.mark.parametrize("change", ["truncate z; insert into z values (9)", "alter table z alter id type bigint"])
def test_a_table_that_is_rewritten_after_the_snapshot_is_not_read_as_empty(origins, scratch, follow, change):
    origin = origins()
    for table in "tz":
        origin.run(f"create table {table} (id int primary key)", f"insert into {table} select generate_series(1, 15)")
    (service := follow(origin, scratch(), source=SMALL)).next_block()
    origin.run(change)
    with pytest.raises(Superseded, match="has been altered since the snapshot"):
        service.drain()
    service.restart()
    service.after(tables="tz")


def test_an_open_transaction_delays_a_load_but_neither_the_application_nor_the_other_tables(origin, scratch, follow):
    origin.run("create table t (id int primary key)")
    (service := follow(origin, scratch())).after()
    origin.run("create table late (id int primary key)")
    waiting = origin.begin("insert into late values (1)")
    service.source.is_awaited, service.source._halt_seconds = False, 0.1
    until(lambda: service.poll().waiting)
    origin.run("insert into t values (1)", "insert into late values (2)")
    until(lambda: service.poll() and service.changes("t"))
    waiting.execute("commit")
    service.after("insert into late values (3)", tables=["t", "late"])


def test_a_run_that_is_to_end_loads_a_new_table_although_its_first_snapshot_comes_too_late(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key)")
    (service := follow(origin, scratch())).after()
    origin.run("create table late (id int primary key)", "insert into late values (1)")
    waiting = origin.begin("insert into t values (1)")
    service.restart()
    service.source.is_awaited, service.source._halt_seconds = True, 0
    until(lambda: service.poll().waiting)
    service.source._end_snapshot()  # As when the log has been played past it.
    waiting.execute("commit")
    until(lambda: not ((outcome := service.poll()).again or outcome.held or outcome.entry))
    assert reads(service, "late") == [1]


def test_a_rename_that_the_log_shows_only_beyond_the_loaded_key_is_followed(origins, scratch, follow):
    (origin := origins()).run(
        "create table t (id int primary key, a int)", "insert into t select n, n from generate_series(1, 30) n"
    )
    (service := follow(origin, scratch(), source=SMALL)).next_block()
    service.restart()
    service.after("alter table t rename a to b", "update t set b = 0 where id = 29")


def test_a_load_lets_go_of_its_table_for_the_application_s_ddl(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key, pad text)")
    origin.run("insert into t select n, repeat('x', 1000) from generate_series(1, 9000) n")
    (service := follow(origin, scratch(), source={"fetch_count": 3000})).next_block()
    with ThreadPoolExecutor(1) as thread:
        altered = thread.submit(origin.run, "set lock_timeout = '20s'", "alter table t add n int")
        until(lambda: service.source.report(service.recorder.position) and altered.done())
        altered.result()
    service.after()
    assert len(reads(service, "t")) == 9000


def test_without_a_first_load_only_later_changes_come(origin, scratch, follow):
    origin.run("create table t (id int primary key, n int)", "insert into t values (1, 0), (2, 0), (3, 0)")
    (service := follow(origin, scratch(), source={"initial_load": False})).copy()
    assert service.target.count("t") == 0
    service.after("update t set n = 1 where id = 2", "delete from t where id = 3", tables=())
    assert service.target.run("select * from t") == [(2, 1)]


def test_a_block_ends_between_transactions_and_only_a_very_large_one_is_split(origin, scratch, follow):
    origin.run("create table t (id int primary key, pad text)")
    service = follow(origin, scratch("postgresql"), source=SMALL | {"max_transaction_size": "9MB"})
    service.after()
    fill = "insert into t select n, repeat('x', {2}) from generate_series({0}, {1}) n"
    service.after(fill.format(1, 7, 1), fill.format(8, 100, 1), fill.format(101, 102, 1))
    assert [block.row_count for block in service.blocks[1:]] == [100, 2]
    with origin.connect() as link, link.cursor().copy("copy t from stdin") as copy:  # Its rows share records.
        copy.write("".join(f"{n}\t{'x' * 1000}\n" for n in range(1001, 21001)))
    service.next_block()
    service.restart()
    service.after(fill.format(103, 104, 1))
    assert len(service.blocks) > 5 and len(service.changes("t")) == 20104
    assert service.source.report(service.recorder.position).split_transactions == 1


def test_a_block_of_the_log_is_read_again_until_it_is_released_and_one_of_a_load_never(origin, scratch, follow):
    origin.run("create table t (id int primary key, pad text)", "insert into t values (0)")
    service = follow(origin, scratch(), source=SMALL | {"max_transaction_size": "1KB"})
    service.drain()
    for first in (1, 100):
        origin.run(f"insert into t select n, repeat('x', 1000) from generate_series({first}00000, {first}09000) n")
        origin.run(f"alter table t add c{first} int", "update t set pad = 'y' where id = 0")
        service.drain()
    service.restart()
    load, *entries = service.state.ledger.entries(service.task.id, 1, service.task.last_block)
    of_log = [entry for entry in entries if entry.offsets[1]]
    for entry in [*of_log, *of_log[::-2]]:
        again, first = make_block(service.task, *service.recorder.reread(entry), 0), service.blocks[entry.number - 1]
        assert digest(again.rows()) == digest(first.rows())
    with pytest.raises(Diverged, match="cannot read it again"):
        service.recorder.reread(load)
    service.after("insert into t values (1)")
    service.restart()
    with pytest.raises(Diverged, match="cannot read it again"):
        service.recorder.reread(of_log[0])
