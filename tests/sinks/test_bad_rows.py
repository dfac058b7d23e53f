"""`rollback: all` and `failed_rows`, and the life of a dead letter."""

import json
import time

import pytest

from ismstream.model.errors import BadRow, Misconfigured, Unavailable
from ismstream.model.faults import Point
from tests.conftest import DIALECTS
from tests.scratch import Scratch
from tests.servers import Postgres, until

LENIENT = {"rollback": "failed_rows"}
PICKY = "seq bigint check (seq % 10 <> 3), region text, amount decimal(12, 2), qty integer"


def three_rows(scratch, db):
    source = scratch()
    source.run("create table orders (seq integer, v text)", "insert into orders values (1, 'a'), (2, 'long'), (3, 'c')")
    db.run("create table copy (seq integer, v varchar(2) check (length(v) < 3))")
    return source


def serials(db, table="copy"):
    return db.column(f"select seq from {table} order by seq")


def kept(rig):
    return [
        letter["serial"] for letter in json.loads(rig.cli("dead-letters", "list", "orders", "--json"))["dead_letters"]
    ]


def test_under_all_nothing_is_applied_and_serial_and_column_are_named(direct, scratch, db):
    with pytest.raises(BadRow, match=r"serial 2 cannot be written to copy .*(column v: .*too long|length\(v\))"):
        direct(three_rows(scratch, db), db).copy()
    assert serials(db) == []


def test_under_failed_rows_the_others_are_applied_and_the_row_is_kept_with_its_reason(direct, scratch, db):
    run = direct(three_rows(scratch, db), db, commit=LENIENT)
    run.copy()
    [letter] = run.letters()
    assert (serials(db), letter.serial) == ([1, 3], 2)
    assert "too long" in letter.reason or "length(v)" in letter.reason


def test_a_bad_row_is_left_out_of_every_target(direct, scratch):
    source, systems = scratch().make_orders(40), {dialect: scratch(dialect) for dialect in DIALECTS}
    for at, db in enumerate(systems.values()):
        db.make_copy(
            columns=f"seq bigint check (seq % 10 <> {at + 1}), region text, amount decimal(12, 2), qty integer"
        )
    systems["postgresql"].make_copy("second", PICKY.replace("3", "4"))
    sinks = {dialect: {"system": dialect} for dialect in DIALECTS}
    sinks["second"] = {"system": "postgresql", "table": "second", "validate": {"seq": "seq <> 15"}}
    run = direct(source, systems=systems, sinks=sinks, commit=LENIENT)
    run.copy()
    bad = [seq for seq in range(1, 41) if seq % 10 in (1, 2, 3, 4) or seq == 15]
    good = [row for row in source.orders() if row[0] not in bad]
    assert [db.copied() for db in systems.values()] + [systems["postgresql"].copied("second")] == [good] * 4
    assert [letter.serial for letter in run.letters()] == bad
    assert not any(run.verify(sink).differs for sink in sinks)


def test_a_deferred_constraint_refuses_its_row_and_not_the_block(direct, scratch):
    target = scratch("postgresql").make_copy(
        columns=PICKY.replace("qty integer", "qty integer unique initially deferred")
    )
    run = direct(scratch().make_orders(8), target, commit=LENIENT)
    run.copy()
    assert (serials(target), [letter.serial for letter in run.letters()]) == ([1, 2, 4, 5, 6, 7], [3, 8])


@pytest.mark.parametrize("fetch_count", [1, 500])
def test_a_service_that_rejects_everything_stops(direct, scratch, fetch_count):
    target = scratch().make_copy(columns=PICKY.replace("seq % 10 <> 3", "seq < 0"))
    commit = {**LENIENT, "max_failed_share": "10%"}
    run = direct(scratch().make_orders(200), target, source={"fetch_count": fetch_count}, commit=commit)
    with pytest.raises(BadRow, match=r"more than 10% of the rows are bad .*serial \d+"):
        run.copy()
    assert len(run.letters()) == (10 if fetch_count == 1 else 0)


def test_an_error_table_gets_the_letters_in_the_blocks_transaction(direct, scratch, db):
    sinks = {
        "copy": {"errors": {"table": "errors", "create": True}},
        "own": {"where": "false", "errors": {"table": "own", "columns": {"id": "seq * 100", "why": "error_sink"}}},
    }
    db.run("create table own (id integer check (id < 250), why text)")
    source = three_rows(scratch, db)
    run = direct(source, db, sinks=sinks, commit=LENIENT)
    run.copy()
    assert db.run("select error_serial, error_row from errors") == [("2", '{"seq": 2, "v": "long"}')]
    assert db.run("select * from own") == [(200, "copy")]
    source.run("insert into orders values (4, 'd'), (5, 'long')")
    with pytest.raises(Misconfigured, match="the error table own does not take"):
        run.copy()
    assert (serials(db), db.count("errors"), len(run.letters())) == ([1, 3], 1, 1)


def test_sinks_that_share_an_error_table_write_a_letter_once(direct, scratch):
    db, errors = scratch(), {"table": "errors", "create": True}
    sinks = {"copy": {"errors": errors}, "other": {"table": "other", "create": True, "errors": errors}}
    direct(three_rows(scratch, db), db, sinks=sinks, commit=LENIENT).copy()
    assert db.count("errors") == 1


def test_a_block_that_is_applied_again_leaves_a_row_out_only_where_its_letter_says(direct, scratch):
    db = scratch()
    run = direct(three_rows(scratch, db), db, commit=LENIENT)
    run.copy()
    run.rig.service(commit=LENIENT, sinks={"copy": {}, "later": {"table": "later", "create": True}})
    run.restart()
    run.copy()
    db.run("delete from copy", "update ismstream_checkpoint set last_block = 0, bounds = ''")
    run.copy()
    assert (serials(db), db.column("select seq from later")) == ([1, 3], [1, 2, 3])
    assert [letter.sinks for letter in run.letters()] == [["copy"]]


def test_while_the_letters_cannot_be_stored_the_checkpoint_stays(direct, scratch, db):
    state = scratch()
    run = direct(three_rows(scratch, db), db, commit=LENIENT, settings={"state": state.url})
    state.run("create trigger no before insert on ismstream_letters begin select raise(fail, 'disk I/O error'); end")
    with pytest.raises(Unavailable, match="the state database"):
        run.copy()
    assert (serials(db), db.column("select last_block from ismstream_checkpoint")) == ([], [0])
    state.run("drop trigger no")
    run.copy()
    assert (serials(db), len(run.letters())) == ([1, 3], 1)


def test_a_replay_is_a_block_that_can_be_read_again_and_rows_of_one_serial_stay_apart(direct, scratch):
    source, target = scratch(), scratch()
    source.run("create table orders (seq integer, v text)", "insert into orders values (1, 'a'), (1, 'bad'), (1, 'c')")
    target.run("create table copy (seq integer, v text)")
    state = scratch("postgresql").url
    run = direct(
        source, target, commit=LENIENT, sinks={"copy": {"validate": {"v": "v <> 'bad'"}}}, settings={"state": state}
    )
    run.copy()
    assert not run.verify().differs
    for sinks in ({"copy": {"validate": {"v": "v <> 'bad'"}}}, {"renamed": {}}):
        run.rig.service(sinks=sinks)
        run.restart()
        [letter] = run.letters()
        run.state.letters.decide(run.task.id, "wanted", {letter.id: {}})
        run.copy()
    assert (target.column("select v from copy"), run.letters()) == (["a", "c", "bad"], [])
    assert run.recorder.reread(run.state.ledger.get(run.task.id, 3))[1].rows["v"].to_pylist() == ["bad"]
    assert (run.verify("renamed").rows, run.verify("renamed").differs) == (3, False)


@pytest.mark.parametrize("parallel", [False, True], ids=["two-phase", "parallel"])
def test_with_kills_during_halving_and_replay_each_row_is_in_one_place_once(rig, scratch, parallel):
    source, picky, other = scratch().make_orders(), scratch("postgresql"), scratch("mysql").make_copy()
    picky.make_copy(columns=PICKY.replace("check", "constraint picky check"))
    rig.systems(source=source, target=picky, other=other)
    sinks = {"copy": {}} if parallel else {"other": {"system": "other"}, "copy": {}}
    rig.service(source={"fetch_count": 10}, sinks=sinks, commit=LENIENT, parallel=parallel and {"checkpoint": 3})

    def holds(bad):
        good = [row for row in source.orders() if row[0] not in bad]
        assert sorted(kept(rig)) == bad
        assert [db.orders("copy") for db in (picky, other)] == [good, [] if parallel else good]

    rig.start()
    for point in (Point.HALVING, Point.LETTERS_STORED, Point.BEFORE_DECISION, Point.DECIDED):
        rig.arm(point, "kill 1")
        source.add_orders(30)
        rig.fired(point)
        rig.applied(source.count("orders"))
    holds(bad := list(range(3, 120, 10)))
    picky.run("alter table copy drop constraint picky, add check (seq % 20 <> 3)")
    for point in (Point.REPLAY_RECORDED, Point.HALVING, Point.LETTERS_STORED, Point.DECIDED):
        rig.arm(point)
    rig.cli("dead-letters", "replay", "orders")
    rig.fired(Point.DECIDED)
    until(lambda: picky.count("copy") == 114 and rig.status()["lag_rows"] == 0)
    assert len(list(rig.faults.glob("*.fired"))) == 5
    holds(bad[::2])
    assert "equal" in rig.cli("verify", "orders")
    assert picky.prepared() == []


def test_the_commands_for_dead_letters(rig, scratch):
    source, target, other = scratch().make_orders(30), scratch().make_copy(), scratch().make_copy()
    source.run("update orders set qty = -1 where seq % 10 = 3")
    rig.systems(source=source, target=target, other=other)
    sinks = {"copy": {"validate": {"qty": "qty >= 0"}}, "other": {"system": "other"}}
    rig.service(sinks=sinks, commit={**LENIENT, "two_phase": False})
    rig.deliver()
    assert "column qty: the value -1 fails `qty >= 0`" in rig.cli("dead-letters", "list", "orders")
    assert (rig.status()["dead_letters"], rig.status()["sinks"][0]["rows"]) == (3, 27)
    assert "no dead letter with serial 4" in rig.cli("dead-letters", "discard", "orders", "--serial", 4, status=2)
    rig.cli("dead-letters", "discard", "orders", "--serial", 3)
    source.run("update orders set qty = 5 where seq = 13")
    rig.cli("dead-letters", "replay", "orders", "--from-source")
    assert kept(rig) == [13, 23]
    rig.deliver()
    assert (kept(rig), target.copied()[-1], target.count("copy")) == ([23], source.orders()[12], 28)
    assert serials(other) == list(range(1, 31)), "a sink that had the rows does not get them again"


FULL = {
    "postgresql": (
        "create function fill() returns trigger language plpgsql as $$ begin raise disk_full; end $$",
        "create trigger fill before insert on copy for each row execute function fill()",
        "drop trigger fill on copy",
    ),
    "mysql": (
        "create trigger fill before insert on copy for each row "
        "signal sqlstate 'HY000' set mysql_errno = 1114, message_text = 'The table is full'",
        "drop trigger fill",
    ),
}


def test_a_target_that_is_full_makes_no_dead_letters(direct, scratch, server_db):
    """The trigger raises the server's own error for a full disk."""
    *fill, empty = FULL[server_db.dialect]
    server_db.make_copy().run(*fill)
    run = direct(scratch().make_orders(5), server_db, commit=LENIENT)
    with pytest.raises(Unavailable):
        run.copy()
    server_db.run(empty)
    run.copy()
    assert (server_db.count("copy"), run.letters()) == (5, [])


@pytest.fixture
def own_server():
    with Postgres(fsync="off") as server:
        yield server


def test_a_target_that_is_read_only_or_down_for_a_minute_is_waited_for(rig, scratch, own_server):
    source, target = scratch().make_orders(5), Scratch(own_server).make_copy()
    rig.systems(source=source, target=target)
    rig.service(commit=LENIENT)
    rig.start()
    rig.applied(5)

    def read_only(setting):
        target.run(
            "set default_transaction_read_only = off",
            f"alter database {target.name} set default_transaction_read_only = {setting}",
            "select pg_terminate_backend(pid) from pg_stat_activity "
            "where datname = current_database() and pid <> pg_backend_pid()",
        )

    read_only("on")
    source.add_orders(5)
    until(lambda: "read-only" in (rig.status()["error"] or ""))
    read_only("off")
    rig.applied(10)
    own_server.crash()
    source.add_orders(5)
    rig.reaches("retrying")
    time.sleep(60)
    assert rig.status()["state"] == "retrying"
    own_server.start()
    rig.applied(15)
    assert (target.copied(), kept(rig)) == (source.orders(), [])


def test_a_target_column_is_renamed_and_renamed_back(rig, scratch, db):
    source = scratch().make_orders(5)
    rig.systems(source=source, target=db.make_copy())
    rig.service(commit=LENIENT)
    rig.start()
    rig.applied(5)
    db.run("alter table copy rename column qty to pieces")
    source.add_orders(5)
    assert "qty" in rig.reaches("failed")["error"]
    db.run("alter table copy rename column pieces to qty")
    rig.cli("task", "resume", "orders")
    rig.applied(10)
    assert (db.copied(), kept(rig)) == (source.orders(), [])


def test_a_handler_raises_on_block_5_of_9_and_is_corrected(rig, scratch):
    source, target = scratch().make_orders(90), scratch("postgresql").make_copy().make_copy("bystander")
    code = "def check(rows):\n    assert 45 not in rows['seq'].to_pylist(), 'no 45'\n    return rows\n"
    (rig.folder / "own.py").write_text(code)
    rig.systems(source=source, target=target)
    rig.service(source={"fetch_count": 10}, sinks={"copy": {"handler": "own:check"}}, commit=LENIENT)
    rig.service("bystander", sinks={"copy": {"table": "bystander"}})
    rig.start()
    assert "block 5: the handler own:check raised AssertionError: no 45" in rig.reaches("failed")["error"]
    rig.applied(40)
    rig.applied(90, "bystander")
    (rig.folder / "own.py").write_text("def check(rows):\n    return rows\n")
    rig.cli("task", "resume", "orders")
    rig.applied(90)
    assert (target.copied(), rig.status()["sinks"][0]["block"]) == (source.orders(), 9)
    assert rig.status("bystander")["state"] == "running"
