"""Tables and servers that are not quite plain: hidden columns, rules, views, policies and poolers."""

import threading
import time
import uuid
from contextlib import closing
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ismstream.config.project import Settings
from ismstream.databases.pool import Databases
from ismstream.model.errors import BadRow, Misconfigured, Unavailable
from ismstream.operations.check.project import check_project
from ismstream.operations.ddl import ddl

CREATE = {"copy": {"create": True}}
COLUMNS = "seq bigint, region text, amount decimal(12, 2), qty integer"


def said(run, level):
    return "\n".join(result.text for result in check_project(run.project) if result.level == level)


def role_in(db):
    name = f"r{uuid.uuid4().hex[:8]}"
    db.run(
        f"create role {name} login",
        f"grant all on schema public to {name}",
        f"grant all on all tables in schema public to {name}",
        f"grant all on all sequences in schema public to {name}",
    )
    return name, db.url_at(db.server.port, name)


@pytest.mark.parametrize("dialect", ["mysql", "mysql8"])
def test_an_invisible_column_is_copied_and_compared(direct, scratch, dialect):
    source, target = scratch(dialect), scratch(dialect)
    source.run("create table orders (seq int, note text invisible)", "insert into orders (seq, note) values (1, 'a')")
    target.run("create table copy (seq int, note text invisible)")
    run = direct(source, target)
    run.copy()
    assert target.run("select seq, note from copy") == [(1, "a")]
    target.run("update copy set note = 'b'")
    assert run.verify().changed == 1


@pytest.mark.parametrize("sink", [{}, {"operation": "upsert", "key": ["seq"]}], ids=["insert", "upsert"])
@pytest.mark.parametrize("way", ["rule", "view"])
def test_a_rule_or_a_view_does_what_it_does_for_an_insert(direct, scratch, way, sink):
    source, target = scratch().make_orders(300), scratch("postgresql").make_copy("kept")
    if way == "rule":
        target.run(
            f"create table copy ({COLUMNS}, primary key (seq))",
            "create rule r as on insert to copy do instead insert into kept (seq, region, amount, qty) values (new.*)",
        )
    else:
        target.run("create view copy as select seq, region, amount, qty from kept")
    direct(source, target, sinks={"copy": sink}).copy()
    assert target.copied("kept") == source.orders()


def test_a_view_of_a_foreign_table_is_refused(direct, scratch):
    target = scratch("postgresql")
    target.run(
        "create foreign data wrapper w",
        "create server s foreign data wrapper w",
        f"create foreign table far ({COLUMNS}) server s",
        "create view copy as select * from far",
    )
    assert "far is a foreign table" in said(direct(scratch().make_orders(1), target), "error")


def test_a_target_with_row_security_takes_the_rows_that_it_allows(direct, scratch):
    source, target = scratch().make_orders(6), scratch("postgresql").make_copy()
    target.run("alter table copy enable row level security", "create policy p on copy using (seq <> 4)")
    run = direct(source, role_in(target)[1], commit={"rollback": "failed_rows"})
    assert "has row-level security" in said(run, "warning")
    run.copy()
    assert target.column("select seq from copy order by arrival") == [1, 2, 3, 5, 6]
    assert [letter.serial for letter in run.letters()] == [4]


@pytest.mark.parametrize("remedy", ["bypass", "accept"])
def test_row_security_at_the_source_stops_the_service(direct, scratch, remedy):
    source, target = scratch("postgresql").make_orders(6), scratch().make_copy()
    source.run("alter table orders enable row level security", "create policy p on orders using (region = 'eu')")
    role, url = role_in(source)
    run = direct(source, target)
    run.rig.systems(source=url)
    with pytest.raises(Misconfigured, match=r"may hide rows.*BYPASSRLS.*accept_row_security: true"):
        run.restart() or run.copy()
    assert "may hide rows" in said(run, "error")
    if remedy == "bypass":
        source.run(f"alter role {role} bypassrls")
    else:
        run.rig.systems(source={"url": url, "accept_row_security": True})
    run.restart()
    run.copy()
    assert target.count("copy") == (6 if remedy == "bypass" else 2)
    assert ("a policy hides" in said(run, "warning") + " ".join(run.verify().unseen)) == (remedy == "accept")


def test_an_upsert_by_natural_key_beside_an_identity(direct, scratch):
    source, target = scratch(), scratch("postgresql")
    source.run(
        "create table orders (seq integer, id integer, code text, qty integer)",
        "insert into orders values (1, 7, 'a', 1), (2, 7, 'a', 2), (3, 8, 'a', 3), (4, 9, 'b', 4)",
    )
    target.run("create table copy (id int generated always as identity primary key, code text unique, qty int)")
    sink = {"operation": "upsert", "key": ["code"], "columns": {"id": "id", "code": "code", "qty": "qty"}}
    run = direct(source, target, sinks={"copy": sink}, commit={"rollback": "failed_rows"})
    run.copy()
    assert target.run("select * from copy order by id") == [(7, "a", 2), (9, "b", 4)]
    assert [(letter.serial, "has another id" in letter.reason) for letter in run.letters()] == [(3, True)]

    warning = next(line for line in said(run, "warning").splitlines() if "leaves its sequence behind" in line)
    target.run(warning.partition("run: ")[2])
    assert target.column("insert into copy (code) values ('c') returning id") == [10]


def test_a_list_from_an_expression_fills_an_array(direct, scratch):
    source, target = scratch().make_orders(3), scratch("postgresql")
    target.run("create table copy (seq bigint, tags text[])")
    run = direct(source, target, sinks={"copy": {"columns": {"seq": "seq", "tags": "[region, 'a,b']"}}})
    run.copy()
    assert target.column("select tags from copy order by seq") == [["eu", "a,b"], ["us", "a,b"], [None, "a,b"]]
    verdict = run.verify()
    assert (verdict.differences, verdict.unseen) == ([], [])


def test_parquet_lists_and_far_int96_times_arrive(rig, scratch, place):
    inbox, target, far = place(), scratch("postgresql"), datetime(9999, 12, 31, 23, 59, 59, 999999)
    target.run("create table copy (tags text[], blobs bytea[], at timestamp)")
    rows = {"tags": [["a", None]], "blobs": [[b"\0\xff"]], "at": [far]}
    pq.write_table(pa.table(rows), inbox.folder / "a.parquet", use_deprecated_int96_timestamps=True)
    fine = pa.table({**rows, "at": pa.array([1], pa.timestamp("ns"))})
    pq.write_table(fine, inbox.folder / "b.parquet", use_deprecated_int96_timestamps=True)
    rig.systems(inbox=inbox, target=target)
    (rig.folder / "topics").mkdir()
    (rig.folder / "topics/load.yaml").write_text(
        "kind: batch\nsource: {system: inbox, file: a.parquet}\nsinks: {copy: {system: target, table: copy}}\n"
    )
    rig.cli("batch", "run", "load")
    assert "has nanoseconds" in rig.cli("batch", "run", "load", "--source-file", "b.parquet", status=1)
    assert target.run("select * from copy") == [(["a", None], [b"\0\xff"], far)]


def test_a_name_over_63_bytes(direct, scratch):
    source, target, name = scratch(), scratch("postgresql"), "é" * 40
    source.run(f'create table orders (seq integer, "{name}" text)', "insert into orders values (1, 'a')")
    run = direct(source, target, sinks=CREATE)
    run.copy()
    assert (target.run("select * from copy"), run.verify().differences) == ([(1, "a")], [])
    assert "more than 63 bytes" in said(
        direct(source, target, sinks={"copy": {"create": True, "table": name}}), "error"
    )


def test_check_knows_that_a_schema_is_missing(direct, scratch, server_db):
    run = direct(scratch().make_orders(1), server_db, sinks={"copy": {"create": True, "table": "absent.copy"}})
    assert "absent.copy cannot be created in target: there is no" in said(run, "error")


def test_a_column_that_is_narrowed_between_two_blocks_rounds_nothing(direct, scratch, server_db):
    source, target = scratch().make_orders(2), server_db.make_copy()
    run = direct(source, target, source={"fetch_count": 1})
    run.drain()
    coordinator, _ = run.open()
    with closing(coordinator):
        coordinator.commit(run.delivery(run.blocks[0]))
        verb = "alter amount type" if target.dialect == "postgresql" else "modify amount"
        target.run(f"alter table copy {verb} decimal(12, 1)")
        with pytest.raises((Unavailable, BadRow)):
            coordinator.commit(run.delivery(run.blocks[1]))
    with pytest.raises(BadRow, match="would be rounded"):
        run.copy()
    assert target.count("copy") == 1


def test_a_wide_table_is_described_without_printing_its_defaults(direct, scratch):
    source, target = scratch().make_orders(1), scratch("postgresql")
    defaults = ", ".join(f"c{n} integer default {n}" for n in range(1500))
    target.run(f"create table copy ({COLUMNS}, id serial, {defaults})")
    role, url = role_in(target)
    target.run("revoke execute on function pg_get_expr(pg_node_tree, oid) from public")
    run = direct(source, url)
    run.copy()
    with run.writers.get("target", run.project.settings.database("target")).session() as session:
        assert [name for name, column in session.table("copy").columns.items() if column.numbered] == ["id"]
    assert target.run(f"select c1499, tableowner <> '{role}' from copy, pg_tables limit 1") == [(1499, True)]


@pytest.mark.parametrize("dialect", ["postgresql", "sqlite"])
def test_text_that_is_not_utf8_is_named_by_its_serial(direct, scratch, dialect):
    source, bad = scratch(dialect), "cast(x'ff' as text)"
    if dialect == "postgresql":
        with closing(source.server.connect()) as connection:
            connection.execute(f"drop database {source.name}")
            connection.execute(f"create database {source.name} encoding 'SQL_ASCII' template template0")
        bad = "E'\\xff'"
    source.run("create table orders (seq int, v text)", f"insert into orders values (3, 'a'), (5, {bad}), (8, 'c')")
    run = direct(source, scratch(), sinks=CREATE, source={"guard": "off"})
    with pytest.raises(BadRow, match="the row with serial 5 cannot be read"):
        run.copy()
    source.run("update orders set v = 'b' where seq = 5")
    run.copy()
    assert run.serials() == [3, 5, 8]


def test_another_client_of_the_pooler_changes_no_value(direct, scratch):
    source, target = scratch("pgbouncer"), scratch("pgbouncer")
    table = "(seq int primary key, day date, at timestamptz, span interval, ratio float8, data bytea, wall timestamp)"
    source.run(
        f"create table orders {table}",
        "insert into orders select n, date '2024-01-01' + n, to_timestamp(n * 1e6), interval '-1 day 1 hour' * n, "
        "1.0 / n, 'é', to_timestamp(n) from generate_series(1, 200) n",
    )
    target.run(f"create table copy {table}")
    stop = threading.Event()

    def meddle(db):
        with closing(db.connect()) as connection:
            while not stop.wait(0.001):
                connection.execute(
                    "set datestyle = 'SQL, DMY'; set timezone = 'Asia/Seoul'; set intervalstyle = sql_standard; "
                    "set extra_float_digits = -5; set bytea_output = escape; set search_path = pg_catalog"
                )

    threads = [threading.Thread(target=meddle, args=[db]) for db in (source, target)]
    try:
        for thread in threads:
            thread.start()
        direct(source, target, source={"fetch_count": 10}).copy()
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    for db in (source, target):
        db.server = db.server.behind
    assert target.run("select c::text from copy c order by seq") == source.run(
        "select o::text from orders o order by seq"
    )


def test_the_servers_select_limit_cuts_no_result(direct, scratch):
    source = scratch("mysql").make_orders(5)
    run = direct(source.url + "?init_command=set sql_select_limit = 2", scratch(), sinks=CREATE)
    assert len(run.source.reader.between(run.source.view, 0, 5)) == 5


def test_mysql_as_a_branch_needs_a_grant_that_check_and_ddl_name(direct, scratch):
    source, decider, branch = scratch().make_orders(3), scratch().make_copy(), scratch("mysql8").make_copy()
    user = f"u{uuid.uuid4().hex[:8]}"
    branch.run(f"create user {user}", f"grant all on {branch.name}.* to {user}")
    systems = {"branch": branch.url_at(branch.server.port, user)}
    run = direct(source, decider, systems=systems, sinks={"copy": {}, "other": {"system": "branch"}})
    assert "XA_RECOVER_ADMIN" in said(run, "error")
    with pytest.raises(Misconfigured, match="XA_RECOVER_ADMIN"):
        run.copy()
    branch.run(next(line for line in ddl(run.project) if "XA_RECOVER_ADMIN" in line))
    run.writers.close()
    run.copy()
    assert branch.copied() == decider.copied() == source.orders()


@pytest.mark.parametrize(("kind", "warns"), [("timestamp", True), ("date", False)])
def test_check_warns_of_a_date_column_that_can_hold_a_time_of_day(direct, scratch, kind, warns):
    source = scratch("postgresql")
    source.run(f"create table orders (seq bigserial primary key, day {kind})")
    run = direct(source, scratch(), source={"date_column": "day"}, sinks=CREATE)
    assert ("day must equal the date" in said(run, "warning")) == warns


def test_check_warns_that_auto_serial_overwrites_the_date(direct, scratch):
    source = scratch()
    source.run("create table orders (seq integer, day text)")
    run = direct(source, scratch(), source={"auto_serial": True, "date_column": "day"}, sinks=CREATE)
    assert "auto_serial overwrites day" in said(run, "warning")


def test_a_snapshot_may_be_idle_for_longer_than_the_timeout(server_db):
    """As `verify` leaves the source's, while it reads a target."""
    system = Settings(systems={"db": {"url": server_db.url, "timeout": "1s"}}).database("db")
    with closing(Databases()) as databases, databases.get("db", system).session() as session, session.snapshot():
        time.sleep(1.5)
        assert session.value("select 1") == 1
