"""Where a backfill or a repair could delete, double or outdate rows, or be taken for done."""

from contextlib import closing, suppress
from datetime import date, timedelta

import pytest

from ismstream.api import OpenProject
from ismstream.model.errors import IsmError
from ismstream.operations.backfill.requests import BackfillRequests
from ismstream.state.store import State
from tests.backfill.test_kinds import add_sinks
from tests.direct import Direct
from tests.servers import until


def ask(rig, act):
    with State(rig.project.settings) as state:
        return act(BackfillRequests(rig.project, state, "orders", "a test"))


def begin(rig, **options):
    planned = ask(rig, lambda one: one.plan(**options))
    ask(rig, lambda one: one.start(planned.id))


def ended(rig):
    until(lambda: (now := rig.status())["backfill"]["state"] != "running" or now["state"] == "failed")
    return rig.status()


def has(db, table, count):
    def look():
        with suppress(Exception):
            return db.count(table) >= count

    until(look, 60, f"{count} rows in {table}")


def with_second(rig, scratch, count=30, **columns):
    source, target = scratch().make_orders(count), scratch("postgresql").make_copy().make_copy("second", **columns)
    rig.systems(source=source, target=target)
    rig.service()
    rig.start()
    rig.applied(count)
    return source, target, add_sinks(rig, rig.service, {"copy": {}, "second": {"table": "second"}})


def test_another_services_rows_stay_in_a_shared_mirror(rig, scratch, origins):
    east, west, target = origins(), origins(), scratch("postgresql")
    for db, first in ((east, 0), (west, 100)):
        db.run(
            "create table t (id integer primary key)", f"insert into t select generate_series({first + 1}, {first + 5})"
        )
    target.run("create table t (id integer primary key)")
    rig.systems(source=east, west=west, target=target)
    rig.log_service()
    rig.log_service("west", source={"system": "west"})
    rig.start()
    has(target, "t", 10)
    rig.cli("backfill", "orders")
    assert target.count("t") == 10


def test_another_services_serials_stay_in_a_shared_table(rig, scratch):
    east, west, target = scratch().make_orders(5), scratch().make_orders(5), scratch("postgresql").make_copy()
    west.run("update orders set region = 'west'")
    rig.systems(source=east, west=west, target=target)
    rig.service()
    rig.service("west", source={"system": "west"})
    rig.start()
    has(target, "copy", 10)
    assert "nor a serial of its own" in rig.cli("verify", "orders", "--repair", status=1)
    assert target.count("copy") == 10


def test_an_earlier_periods_serials_stay(rig, scratch):
    source, target = scratch(), scratch("postgresql").make_copy(columns="seq bigint, kind text")
    source.run("create table orders (seq integer primary key, kind text)")
    source.insert("orders", [*((n, "monday") for n in range(1, 9)), (9, "END")])
    rig.systems(source=source, target=target)
    rig.service(source={"reset": {"when": "end_marker", "field": "kind", "value": "END"}})
    run = rig.start()
    run.logged("ended at serial")
    source.insert("orders", [(n, "tuesday") for n in range(1, 6)], before=["delete from orders"])
    has(target, "copy", 13)
    assert "nor a serial of its own" in rig.cli("verify", "orders", "--repair", status=1)
    assert target.column("select count(*) from copy where kind = 'monday'") == [8]


def keyless_mirror(rig, scratch, origins, count):
    source, target = origins(), scratch("postgresql")
    source.run(
        "create table t (id integer primary key, n integer)",
        "alter table t replica identity full",
        f"insert into t select n, n from generate_series(1, {count}) n",
    )
    rig.systems(source=source, target=target)
    return source, target, {"create": True, "table": "bare", "columns": {"n": "n"}}


def test_a_mirror_without_the_key_gets_no_row_twice_beside_a_writer(rig, scratch, origins):
    source, target, bare = keyless_mirror(rig, scratch, origins, 60)
    rig.log_service(sinks={"copy": bare})
    rig.start()
    has(target, "bare", 60)
    begin(rig, rate=15)
    until(lambda: rig.status()["backfill"]["rows"] > 0)
    source.run("insert into t values (500, 500)", "update t set n = 1200 where id = 60")
    assert ended(rig)["backfill"]["state"] == "succeeded"
    assert target.run("select n, count(*) from bare group by n having count(*) > 1") == []


def test_where_on_a_mirror_without_the_key(rig, scratch, origins):
    _, target, bare = keyless_mirror(rig, scratch, origins, 10)
    rig.log_service(sinks={"copy": bare})
    rig.start()
    has(target, "bare", 10)
    assert "has no key for t" in rig.cli("backfill", "orders", "--where", "id > 5", status=2)
    assert target.count("bare") == 10


def test_repair_of_a_row_that_is_deleted_at_the_prompt(rig, scratch, origins):
    source, target, _ = keyless_mirror(rig, scratch, origins, 10)
    own = {"create": True, "table": "coded", "columns": {"code": "'c' || n", "id": "id"}, "key": "code"}
    rig.log_service(sinks={"copy": own})
    rig.start()
    has(target, "coded", 10)
    target.run("delete from coded where id in (3, 4)")
    planned = ask(rig, lambda one: one.plan_repair())
    source.run("delete from t where id = 3")
    ask(rig, lambda one: one.start(planned.id))
    assert ended(rig)["state"] == "running"


def test_a_refill_after_a_backfill_gives_each_row_once(rig, scratch):
    source, target, project = with_second(rig, scratch)
    project.backfill("orders")
    target.run("delete from second")
    rig.cli("task", "resend", "orders", "--refill", "second")
    source.add_orders(1)
    until(lambda: target.column("select 1 from second where seq = 31"))
    assert target.count("second") == 31


def test_it_is_not_done_while_its_dead_letters_wait(rig, scratch):
    _, target, project = with_second(rig, scratch)
    target.run("alter table second add constraint picky check (seq > 10)")
    with pytest.raises(IsmError, match="dead letters"):
        project.backfill("orders")
    target.run("alter table second drop constraint picky")
    assert "Replay or discard them" in rig.cli("backfill", "orders", status=1)
    rig.cli("dead-letters", "replay", "orders", "--yes")
    has(target, "second", 30)
    project.backfill("orders")
    assert target.count("second") == 30 and not rig.status()["sinks"][1]["lacks_history"]


def test_an_abort_cancels_it(rig, scratch):
    _, target, _ = with_second(rig, scratch, 60)
    begin(rig, rate=10)
    has(target, "second", 10)
    rig.cli("task", "abort", "orders", "--yes")
    target.run("delete from copy", "delete from second")
    rig.cli("task", "start", "orders")
    ended(rig)
    has(target, "copy", 60)
    assert target.count("second") == 60


def test_it_fails_if_its_sink_gets_another_table(rig, scratch):
    _, target, _ = with_second(rig, scratch, 80)
    target.make_copy("third")
    begin(rig, rate=10)
    has(target, "second", 20)
    rig.service(sinks={"copy": {}, "second": {"table": "third"}})
    assert "another destination" in ended(rig)["backfill"]["error"] and rig.status()["sinks"][1]["lacks_history"]


def days(rig, scratch):
    today, source, target = date.today(), scratch(), scratch("postgresql")
    old, new = (f"{day:%Y%m%d}" for day in (today - timedelta(1), today))
    for day in (old, new):
        source.run(f"create table orders_{day} (item integer primary key, seq integer, qty integer)")
    source.insert(f"orders_{old}", [(1, 1, 10), (2, 2, 20)])
    source.insert(f"orders_{new}", [(2, 1, 21), (3, 2, 31), (4, 3, 41)])
    rig.systems(source=source, target=target)
    reset = {"when": "system_date", "grace": "0s"}
    read = {"table": "orders_{yyyyMMdd}", "reset": reset, "start_date": str(today - timedelta(1))}
    return source, target, read, old, new


def test_an_earlier_day_overwrites_no_newer_value(rig, scratch):
    _, target, read, _, _ = days(rig, scratch)
    rig.service(source=read, sinks={"copy": {"create": True, "key": "item", "operation": "upsert"}})
    rig.start()
    has(target, "copy", 4)
    assert ask(rig, lambda one: one.plan(sinks=["copy"])).id is None


def test_a_day_whose_table_is_gone_stops_nothing(rig, scratch):
    _, target, read, old, new = days(rig, scratch)
    for day in (old, new):
        target.run(f"create table copy_{day} (item integer primary key, seq integer, qty integer)")
    rig.service(source=read, sinks={"copy": {"table": "copy_{yyyyMMdd}", "key": "item"}})
    rig.start()
    has(target, f"copy_{new}", 3)
    target.run(f"drop table copy_{old}")
    begin(rig)
    assert ended(rig)["state"] == "running"


@pytest.mark.parametrize("case", ["update_ignore", "late"])
def test_a_change_table_ends_as_its_last_changes_say(rig, scratch, case):
    source, target = scratch(), scratch("postgresql")
    source.run("create table orders (seq integer primary key, item integer, qty integer, op text)")
    source.insert("orders", [(1, 1, 10, "I"), (2, 2, 20, "I"), (4, 2, 0, "I")])
    rig.systems(source=source, target=target)
    read, sinks = {"guard": {"method": "timed", "hold": "100ms"}}, {"copy": {"create": True}}
    rig.service(source=read, sinks=sinks)
    rig.start()
    rig.applied(4)
    operation = {"column": "op", "values": {"I": "upsert", "U": "update_ignore"}}
    sinks["stock"] = {"table": "stock", "create": True, "key": "item", "operation": operation}
    project = add_sinks(rig, rig.service, sinks, source=read)
    source.insert(
        "orders", [(3, 1, 11, "I") if case == "late" else (5, 1, 11, "U" if case == "update_ignore" else "I")]
    )
    has(target, "copy", 4)
    if case == "late":
        with pytest.raises(IsmError, match="Leave --where out"):
            project.backfill("orders", where="qty > 0")
    assert "then run `ismstream verify orders --repair`" in rig.cli("backfill", "orders", status=1)
    assert rig.status()["sinks"][1]["lacks_history"]
    if case != "late":
        assert project.repair("orders").is_equal and not rig.status()["sinks"][1]["lacks_history"]
    assert target.run("select item, qty from stock order by item") == [(1, 11), (2, 0)]


def test_rows_that_came_by_other_means_are_not_repeated(rig, scratch):
    source, target = scratch().make_orders(30), scratch("postgresql")
    target.make_copy(columns="seq numeric(12), region text, amount decimal(12, 2), qty integer")
    target.run("insert into copy (seq) select generate_series(1, 20)")
    rig.systems(source=source, target=target)
    rig.service(source={"start_after": 20})
    rig.start()
    rig.applied(30)
    with pytest.raises(IsmError, match="would have them twice"):
        OpenProject(rig.folder).backfill("orders", sinks=["copy"])
    assert target.count("copy") == 30


def test_skipped_rows_stay_out(rig, scratch):
    source, target = scratch().make_orders(10), scratch("postgresql")
    rig.systems(source=source, target=target)
    rig.service(sinks={"copy": {"create": True, "key": "seq"}})
    rig.start()
    rig.applied(10)
    rig.cli("task", "pause", "orders")
    source.add_orders(10)
    rig.cli("task", "set-serial", "orders", "15", "--yes")
    rig.cli("task", "resume", "orders")
    rig.applied(20)
    rig.cli("backfill", "orders")
    assert target.count("copy") == 15


def test_a_parent_is_not_emptied_while_that_would_cascade(rig, scratch, origins):
    source, target = origins(), scratch("postgresql")
    source.run(
        "create table parent (id integer primary key)",
        "create table part (id integer primary key, parent integer references parent)",
        "insert into parent values (1), (2); insert into part values (1, 1), (2, 2)",
    )
    user = f"u{rig.prefix}"
    target.run(
        f"create role {user} login",
        f"grant all on schema public to {user}",
        f"set role {user}",
        "create table parent (id integer primary key)",
        "create table part (id integer primary key, parent integer references parent on delete cascade)",
    )
    rig.systems(source=source, target=target.url_at(target.server.port, user))
    tables = {"parent": {"columns": {"id": "id + 100"}, "key": "id"}}
    tables["part"] = {"columns": {"id": "id", "parent": "parent + 100"}}
    rig.log_service(sinks={"copy": {"tables": tables}})
    rig.start()
    has(target, "part", 2)
    assert "parent is left out" in rig.cli("backfill", "orders", "--table", "parent", status=1)
    assert target.count("part") == 2


def test_a_statement_gets_earlier_rows_only_if_it_is_named(rig, scratch):
    source, target = scratch(), scratch("postgresql")
    source.run("create table orders (seq integer primary key, item integer, qty integer)")
    source.insert("orders", [(1, 1, 10)])
    target.run("create table stock (item integer primary key, qty integer)")
    rig.systems(source=source, target=target)
    sinks = {"copy": {"create": True}}
    rig.service(sinks=sinks)
    rig.start()
    rig.applied(1)
    text = "insert into stock values (#item#, #qty#) on conflict (item) do update set qty = excluded.qty"
    project = add_sinks(rig, rig.service, sinks | {"stock": {"statement": text}})
    source.insert("orders", [(2, 1, 11)])
    has(target, "stock", 1)
    with pytest.raises(IsmError, match="gets them only if it is named"):
        project.backfill("orders")
    assert target.run("select * from stock") == [(1, 11)]


def test_one_skip_and_a_backfill_make_up_for_many_lost_blocks(rig, scratch, kafka):
    source, target = scratch("postgresql"), scratch()
    source.run("create table t (id int primary key, at timestamptz default now())", "insert into t values (0)")
    rig.systems(source=source, target=target)
    rig.timestamp_service(source={"fetch_count": 1, "interval": "50ms"})
    rig.deliver()
    restore = target.back_up(undo="delete from t where id > 0")
    source.run("insert into t select generate_series(1, 20)")
    rig.deliver()
    kafka.topics.delete([f"{rig.prefix}.orders.{end}" for end in ("source", "routed")], [])
    restore()
    rig.start()
    block = until(lambda: rig.status()["error_block"])
    rig.cli("task", "skip", "orders", block)
    assert rig.status()["sinks"][0]["lacks_history"]
    rig.cli("backfill", "orders")
    assert target.count("t") == 21 and not rig.status()["sinks"][0]["lacks_history"]


def test_a_target_that_is_restored_to_before_another_s_skipped_block_lacks_history(rig, scratch, kafka):
    source, target, other = scratch("postgresql"), scratch(), scratch()
    source.run("create table t (id int primary key, at timestamptz default now())", "insert into t values (0)")
    rig.systems(source=source, target=target, other=other)
    sinks = {"copy": {"create": True}, "second": {"system": "other", "create": True}}
    rig.timestamp_service(source={"interval": "50ms"}, sinks=sinks, commit={"two_phase": False})
    rig.deliver()
    restore, restore_other = (one.back_up(undo="delete from t where id > 0") for one in (target, other))
    source.run("insert into t values (1)")
    rig.deliver()
    kafka.topics.delete([f"{rig.prefix}.orders.{end}" for end in ("source", "routed")], [])
    restore()
    rig.start()
    rig.cli("task", "skip", "orders", until(lambda: rig.status()["error_block"]))
    rig.cli("backfill", "orders")
    assert [sink["lacks_history"] for sink in rig.status()["sinks"]] == [False, False]
    restore_other()
    until(lambda: [sink["lacks_history"] for sink in rig.status()["sinks"]] == [False, True])
    rig.cli("task", "resend", "orders")
    rig.cli("backfill", "orders")
    assert (target.count("t"), other.count("t")) == (2, 2)


def test_a_refill_over_a_skipped_block_lacks_history(rig, scratch):
    source = scratch()
    source.run("create table t (id int primary key, at timestamp)", "insert into t values (0, '2024-01-31 10:00')")
    rig.systems(source=source, target=scratch())
    rig.timestamp_service()
    with closing(Direct(rig)) as run:
        run.drain()
        run.state.control.skip(run.task, ["copy"], 1)
        assert not run.task.sinks["copy"].lacks_history
        run.state.control.resend(run.task, ["copy"], "topic", "copy", needs_backfill=True)
        assert run.task.sinks["copy"].lacks_history


def test_a_lost_block_is_not_given_up_for_a_sink_that_was_only_added_later(rig, scratch, kafka):
    source, target, other = scratch("postgresql"), scratch(), scratch()
    source.run("create table t (id int primary key, at timestamptz default now())", "insert into t values (0)")
    rig.systems(source=source, target=target, other=other)
    sinks, apart = {"copy": {"create": True}}, {"two_phase": False}
    rig.timestamp_service(sinks=sinks, commit=apart)
    rig.deliver()
    rig.timestamp_service(sinks={**sinks, "added": {"system": "other", "create": True}}, commit=apart)
    source.run("insert into t values (1)")
    rig.deliver()
    restore = other.back_up(undo="delete from t where id > 1")
    source.run("insert into t values (2)")
    rig.deliver()
    kafka.topics.delete([f"{rig.prefix}.orders.{end}" for end in ("source", "routed")], [])
    restore()
    rig.start()
    assert rig.reaches("failed")["error_block"]


def test_a_backfill_fails_if_its_sink_is_renamed_before_that_has_the_rows(rig, scratch):
    source, target, other = scratch().make_orders(5), scratch().make_copy(), scratch("postgresql").make_copy()
    rig.systems(source=source, target=target, other=other)
    rig.service(commit=(apart := {"two_phase": False}))
    rig.deliver()
    rig.service(sinks={"copy": {}, "added": {"system": "other"}}, commit=apart)
    rig.start()
    source.add_orders(1)
    until(lambda: other.count("copy"))
    lock = other.begin("lock table copy in share mode")
    rig.start("orders", command="backfill")
    until(lambda: (rig.status()["backfill"] or {}).get("rows") == 5)
    rig.service(sinks={"copy": {}, "renamed": {"system": "other"}}, commit=apart)
    backfill = until(lambda: (now := rig.status()["backfill"])["state"] != "running" and now)
    lock.connection.close()
    assert (backfill["state"], backfill["error"]) == ("failed", "the sink added has been removed or renamed meanwhile")


@pytest.mark.parametrize("naming", ["pattern", "handler", "login"])
def test_another_services_rows_stay_however_it_names_the_table(rig, scratch, naming):
    east, west, target = scratch().make_orders(5), scratch().make_orders(8), scratch("postgresql")
    west.run("delete from orders where seq <= 5")
    target.run("create table orders (seq bigint primary key, region text, amount numeric(12, 2), qty integer)")
    target.run(f"create role {target.name} login superuser")
    (rig.folder / "naming.py").write_text("def table(period):\n    return 'orders'\n")
    names = {
        "pattern": {"table": "#TABLE_NAME#"},
        "handler": {"table": None, "table_handler": "naming:table"},
        "login": {"table": "orders", "system": "other"},
    }
    rig.systems(source=east, west=west, target=target, other=target.url_at(target.server.port, target.name))
    rig.service(sinks={"copy": {"table": "orders"}})
    rig.service("west", source={"system": "west"}, sinks={"copy": names[naming]})
    rig.deliver()
    assert "another sink writes to the same table" in rig.cli("verify", "orders", "--repair")
    assert target.count("orders") == 8


def test_a_repair_keeps_the_copy_of_a_row_that_cannot_be_written_any_more(rig, scratch):
    source, target = scratch(), scratch("postgresql")
    source.run("create table orders (seq integer primary key, no integer, note text)")
    source.insert("orders", [(1, 10, "a"), (2, 20, "b")])
    target.run("create table copy (no integer primary key, note varchar(3))")
    rig.systems(source=source, target=target)
    rig.service(sinks={"copy": {"key": "no", "columns": {"no": "no", "note": "note"}}})
    rig.deliver()
    source.run("update orders set note = 'too long' where seq = 1")
    assert "1 source row cannot be written now" in rig.cli("verify", "orders", "--repair", status=1)
    assert target.count("copy") == 2
