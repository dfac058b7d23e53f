"""Changes that mirrors get wrong, each on every kind of target."""

import pytest

from ismstream.model.errors import BadRow, Misconfigured
from ismstream.operations.dead_letters import DeadLetters
from tests.log.follower import contents

LARGE = "(select string_agg(md5(n::text), '') from generate_series(1, 3200) n)"  # 100 kB that do not compress
PAIRS = [("postgresql", "postgresql"), ("postgresql18", "mysql"), ("postgresql18", "sqlite"), ("postgresql", "mysql8")]


@pytest.fixture(params=PAIRS, ids="-".join)
def pair(request, origins, scratch):
    return origins(request.param[0]), scratch(request.param[1])


def test_a_large_value_that_an_update_leaves_alone_stays_whole(pair, follow):
    pair[0].run("create table t (id int primary key, n int, body text not null, other text)")
    (service := follow(*pair)).after()
    service.after(f"insert into t values (1, 0, {LARGE}, {LARGE})", "update t set n = 1")
    service.after("update t set n = 2")
    service.after("update t set id = 2")
    service.after("update t set other = 'small'", "update t set n = 3", "update t set id = 3, n = 4")
    service.after(f"insert into t values (1, 0, {LARGE})", "update t set id = id + 10", "delete from t where id = 13")
    assert sum(row.get("#unchanged.body", False) for row in service.changes("t")) == 8


def test_two_rows_swap_a_unique_value_by_way_of_a_third(pair, follow):
    for database in pair:
        database.run("create table t (id int primary key, code int unique)")
    (service := follow(*pair)).after("insert into t values (1, 1), (2, 2)")
    swap = (f"update t set code = {code} where id = {id_}" for code, id_ in ((0, 1), (1, 2), (2, 1)))
    service.after("begin", *swap, "commit")
    assert pair[1].run("select * from t order by id") == [(1, 2), (2, 1)]


def test_keys_that_come_go_and_pass_from_row_to_row(pair, follow):
    pair[0].run("create table t (id int, part varchar(9), v text, primary key (part, id))")
    (service := follow(*pair)).after("insert into t values (1, 'a', 'one'), (5, 'a', 'five'), (5, 'A', 'other')")
    service.after("delete from t where id = 5 and part = 'a'", "insert into t values (5, 'a', 'again')")
    service.after("begin", "update t set id = 2 where id = 1", "insert into t values (1, 'a', 'new')", "commit")
    service.after("insert into t select n, 'b', 'x' from generate_series(1, 500) n", "update t set id = -id")


@pytest.mark.parametrize("has_keys", [True, False])
def test_a_parent_and_its_children_come_and_go_by_cascade(pair, follow, has_keys):
    parent = "create table t (id int primary key)"
    child = "create table a (id int primary key, t int, foreign key (t) references t (id) on delete cascade)"
    for database in pair[: 1 + has_keys]:
        database.run(parent, child)
    pair[0].run("insert into t values (1)", "insert into a values (1, 1)")
    (service := follow(*pair)).after(tables="ta")
    add = ["insert into t values (2), (3)", "insert into a values (2, 2), (3, 3)"]
    service.after(*add, "delete from t where id < 3", "insert into t values (1)", tables="ta")
    service.after("begin", "truncate t cascade", *add, "commit", tables="ta")
    assert pair[1].count("a") == 2


def test_of_two_equal_rows_without_a_key_one_is_deleted(pair, follow):
    pair[0].run(
        "create table t (a text, b real, c float8, d int, e json, f numeric)", "alter table t replica identity full"
    )
    row = """('a', 0.1, 0.30000000000000004, null, '{"x": 1}', 1.50)"""
    service = follow(*pair)
    pair[0].run(f"insert into t values {row}, {row}, {row.upper()}, (null, null, null, null, null, null)")
    service.copy()
    pair[0].run(
        "delete from t where ctid = (select max(ctid) from t where a = 'a')", "update t set d = 1 where a is null"
    )
    service.copy()
    assert sorted(pair[1].run("select a, d from t"), key=str) == [("A", None), ("a", None), (None, 1)]
    pair[0].run("delete from t where a = 'a'")
    service.copy()
    assert pair[1].column("select a from t where a is not null") == ["A"]


def test_a_truncation_between_inserts_leaves_the_later_rows(pair, follow):
    pair[0].run("create table t (id int primary key)", "create table k (n int)", "alter table k replica identity full")
    fill = [f"insert into {table} values ({{0}})" for table in "tk"]
    (service := follow(*pair)).after(*(one.format(1) for one in fill), tables="tk")
    statements = [*(one.format(2) for one in fill), "truncate t, k", *(one.format(2) for one in fill)]
    service.after("begin", *statements, "commit", tables="tk")
    assert pair[1].run("select * from k") == [(2,)]


def test_columns_are_added_dropped_renamed_and_widened_while_changes_flow(pair, follow):
    pair[0].run("create table t (id int primary key, a varchar(3), b int, c smallint)")
    (service := follow(*pair)).after("insert into t values (1, 'one', 1, 1), (2, 'two', 2, 2)")
    touch = "update t set c = c + 1 where id = 1"
    service.after(touch, "alter table t add d int not null default 7", touch)
    service.after("alter table t add e text default md5(random()::text)")
    service.after("begin", touch, "alter table t rename b to bb", touch, "alter table t drop e", touch, "commit")
    service.after("alter table t rename bb to b2")
    service.after("alter table t alter a type varchar(9)", "insert into t values (3, 'much more', 3, 3, 3)")
    service.after("alter table t alter c type bigint using c * 10000000000", touch)
    service.after("alter table t drop d", "alter table t add d int", touch)
    service.after(
        "alter table t rename a to x",
        "alter table t add a int",
        "alter table t rename id to key_",
        "update t set a = 1",
    )


@pytest.mark.parametrize(
    ("change", "remedy"),
    [
        ("rename a to b", 'rename column "a" to "b"'),
        ("drop a", 'drop column "a"'),
        ("alter a type varchar(9)", 'alter "a" type character varying(9)'),
    ],
)
def test_without_leave_to_alter_a_mirror_stops_with_the_statement(origins, scratch, follow, change, remedy):
    (origin := origins()).run("create table t (id int primary key, a varchar(3))", "insert into t values (1, 'one')")
    (service := follow(origin, scratch("postgresql"), sinks={"copy": {"create": True}})).after()
    with pytest.raises(Misconfigured) as stop:
        service.after(f"alter table t {change}", "insert into t values (2)")
    assert remedy in stop.value.remedy
    service.target.run(stop.value.remedy.partition("run: ")[2].partition(";")[0])
    service.after()


@pytest.mark.parametrize(
    ("table", "steps"),
    [
        ("(id int primary key) partition by list (id); create table p partition of t default", ["add a int default 1"]),
        ("(id int primary key)", ["add a int; update t set a = id", None, "rename a to b"]),
        ("(id int, a int default 0); alter table t replica identity full", ["rename a to b; delete from t", "drop b"]),
        (
            "(id int primary key, a int default 1, b int default 2)",
            ["rename a to x; alter table t rename b to a; update t set id = 0 where id = 1", "drop a"],
        ),
    ],
)
def test_values_that_the_log_never_had_arrive_however_late_the_ddl_is_noticed(origins, scratch, follow, table, steps):
    (origin := origins()).run(f"create table t {table}", "insert into t values (1), (2)")
    (service := follow(origin, scratch())).after()
    for step in steps:
        origin.run(f"alter table t {step}") if step else service.next_block()
    service.after()


@pytest.mark.parametrize(
    "statement",
    [
        "alter table t alter id type varchar(20) using lower(id)",
        "alter table t add id2 text; update t set id2 = id || 'x'; alter table t drop id; "
        "alter table t rename id2 to id; alter table t add primary key (id)",
        "insert into t values ('C', 'three'); alter table t alter v type bytea using v::bytea; update t set v = 'x'",
        "insert into t values ('C', 'three'); alter table t alter v type int using length(v); update t set v = v + 1",
    ],
)
def test_a_migration_that_converts_keys_or_values_in_one_transaction_is_followed(origins, scratch, follow, statement):
    (origin := origins()).run("create table t (id text primary key, v text)", "insert into t values ('A', 'one')")
    (service := follow(origin, scratch())).after()
    service.after(statement)


def test_a_rewrite_that_moves_rows_out_of_a_sink_s_where_removes_them(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key, n int)", "insert into t values (1, 1), (2, 5)")
    (service := follow(origin, scratch(), sinks={"copy": {"create": True, "where": "n < 10"}})).after()
    service.after("alter table t alter n type bigint using n * 5", tables=())
    assert service.target.run("select * from t") == [(1, 5)]


def test_a_table_that_is_excluded_and_taken_back_is_loaded_anew(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key)", "create table k (id int primary key)")
    (service := follow(origin, scratch())).after("insert into t values (1)")
    service.target.run("insert into t values (9)")
    for exclude in (["t"], []):
        service.rig.log_service(source={"exclude": exclude})
        service.restart()
        service.copy()
    service.after()


def test_an_enum_s_new_and_renamed_labels_are_followed(pair, follow):
    pair[0].run("create type mood as enum ('a', 'b')", "create table t (id int primary key, m mood)")
    (service := follow(*pair)).after("insert into t values (1, 'a')")
    service.after("alter type mood add value 'it''s'", "insert into t values (2, 'it''s')")
    service.after("alter type mood rename value 'a' to 'c'")
    service.after("alter type mood rename value 'c' to 'd'", "alter type mood add value 'c'")


def test_tables_and_partitions_come_and_go(origin, scratch, follow):
    origin.run(
        "create table t (id int primary key, v text) partition by range (id)",
        "create table t0 partition of t for values from (0) to (10)",
        "insert into t values (1, 'a')",
    )
    (service := follow(origin, scratch("postgresql"))).after()
    service.after("create table late (id int primary key)", "insert into late values (1)", tables=["late"])
    service.after("insert into late values (2)", tables=["late"])
    service.after("create table t1 partition of t for values from (10) to (20)", "insert into t values (11, 'b')")
    attach = "alter table t attach partition t2 for values from (20) to (30)"
    service.after("create table t2 (v text, id int not null)", "insert into t2 values ('c', 21)", attach)
    assert [row["#operation"] for row in service.changes("t")] == ["read"] * 3
    service.after("update t set id = 22 where id = 1")
    service.after("truncate t1")
    service.after("insert into t values (2, 'd'), (12, 'e')", "alter table t detach partition t0", tables=["t", "t0"])
    service.after("drop table t2")
    service.after("truncate t", "insert into t values (13, 'f')")
    service.after(
        "drop table late", "create table late (id int primary key)", "insert into late values (3)", tables=["late"]
    )


def test_only_what_commits_arrives_and_a_prepared_transaction_at_its_commit(origin, scratch, follow):
    origin.run("create table t (id int primary key)")
    (service := follow(origin, scratch())).after()
    service.after("begin", "insert into t values (1)", "rollback")
    service.after(
        "begin", "insert into t values (2)", "savepoint s", "insert into t values (3)", "rollback to s", "commit"
    )
    service.after(
        "begin", "insert into t values (4)", f"prepare transaction '{origin.name}'", "insert into t values (5)"
    )
    service.after(f"commit prepared '{origin.name}'")
    assert [row["id"] for row in service.changes("t")] == [2, 5, 4]


def test_a_mirror_in_the_source_s_own_database_is_not_read_back_in(origin, follow):
    origin.run("create table t (id int primary key)", "insert into t values (1)")
    sinks = {"copy": {"schema": "copy", "create": True}, "beside": {"table": "old_#TABLE_NAME#", "create": True}}
    service = follow(origin, origin, source={"tables": ["*.*"]}, sinks=sinks)
    for id_ in (2, 3, 4):
        service.after(f"insert into t values ({id_})", tables=())
    assert contents(origin, "copy.t") == contents(origin, "old_t") == contents(origin, "t")
    assert {table for block in service.blocks for table in block.tables} == {"t"}


@pytest.mark.parametrize("identity", ["default", "full"])
def test_a_row_that_leaves_a_sink_s_where_is_deleted_and_one_that_enters_is_inserted(pair, follow, identity):
    origin, target = pair
    origin.run("create table t (id int primary key, region text, n int)", f"alter table t replica identity {identity}")
    own = {"table": "eu", "where": "region = 'eu'", "columns": {"no": "id", "twice": "n * 2"}}
    service = follow(origin, target, sinks={"copy": {"create": True, "tables": {"t": own}}})
    for statement in (
        "insert into t values (1, 'eu', 1), (2, 'us', 2), (3, 'eu', 3), (4, 'us', 4)",
        "update t set region = case region when 'eu' then 'us' else 'eu' end where id < 3",
        "update t set id = id + 10, n = n + 1",
        "update t set id = 1, region = 'us' where id = 13",
        "delete from t where id in (11, 12)",
    ):
        service.after(statement, tables=())
        assert target.run("select * from eu order by 1") == origin.run(
            "select id, n * 2 from t where region = 'eu' order by 1"
        )


def test_a_mapping_that_needs_a_value_which_the_log_left_out_says_so(origins, scratch, follow):
    (origin := origins()).run(
        "create table t (id int primary key, n int, body text)", f"insert into t values (1, 0, {LARGE})"
    )
    columns = {"id": "id", "n": "n", "size": "length(body)"}
    service = follow(origin, scratch(), sinks={"copy": {"create": True, "columns": columns}})
    service.after(tables=())
    service.after("update t set n = 1", tables=())
    assert service.target.run("select * from t") == [(1, 1, 102400)]
    service.rig.log_service(sinks={"copy": {"columns": columns | {"size": "length(body) + n"}}})
    service.restart()
    assert "replica identity full" in service.rig.cli("check")
    with pytest.raises(BadRow, match=r'of t is refused.*needs body.*"t" replica identity full'):
        service.after("update t set n = 2", tables=())


def test_a_handler_sees_the_rows_before_and_after_a_change(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key, n int)", "alter table t replica identity full")
    service = follow(origin, scratch(), sinks={"copy": {"create": True, "handler": "even_rows:keep"}})
    code = "def keep(rows):\n    return rows.filter([n % 2 == 0 for n in rows['n'].to_pylist()])"
    (service.rig.folder / "even_rows.py").write_text(code)
    for statement in ("select 1", "insert into t values (1, 1), (2, 2), (3, 4)", "update t set n = n + 1 where id < 3"):
        service.after(statement, tables=())
    assert service.target.run("select * from t order by id") == [(1, 2), (3, 4)]
    service.after("truncate t")


@pytest.mark.parametrize("may_be_replica", [True, False])
def test_the_target_s_triggers_and_foreign_keys_rest_where_the_role_may_make_them(
    origins, scratch, follow, may_be_replica
):
    origin, target = origins(), scratch("postgresql")
    for database in (origin, target):
        database.run(
            "create table z (id int primary key)",
            "create table a (id int primary key, z int references z on update cascade on delete cascade)",
        )
    target.run(
        "create table fired (id int)",
        "create function note() returns trigger language plpgsql "
        "as 'begin insert into fired values (1); return null; end'",
        "create trigger note after insert on a for each row execute function note()",
        f"create role {target.name} login",
        f"grant all on all tables in schema public to {target.name}; grant all on schema public to {target.name}",
        *[f"grant set on parameter session_replication_role to {target.name}"] * may_be_replica,
    )
    origin.run("insert into z values (1), (2)", "insert into a values (1, 1), (2, 2)")
    service = follow(
        origin,
        target,
        sinks={"copy": {"system": "limited"}},
        systems={"limited": target.url_at(target.server.port, target.name)},
    )
    assert ("grant set on parameter session_replication_role" in service.rig.cli("check")) != may_be_replica
    service.after(tables="az")
    add = ["insert into z values (1)", "insert into a values (3, 1)"]
    service.after("update z set id = 3 where id = 1", *add, "delete from z where id = 2", tables="az")
    service.after("truncate z cascade", *add, tables="az")
    assert (target.count("fired") == 0) == may_be_replica


def test_a_replayed_dead_letter_brings_the_row_as_it_is_now(origin, scratch, follow):
    origin.run("create table t (id int primary key, n int)")
    (target := scratch("postgresql")).run("create table t (id int primary key, n int constraint small check (n < 10))")
    sinks = {"copy": {"errors": {"table": "errors", "create": True}}}
    (service := follow(origin, target, sinks=sinks, commit={"rollback": "failed_rows"})).after(
        "insert into t values (4, 4)"
    )
    service.after(
        "insert into t values (1, 11), (2, 12), (3, 13), (5, 5)", "update t set id = 6, n = 14 where id = 4", tables=()
    )
    assert [(one.table, one.reason.count("small")) for one in service.letters()] == [("t", 1)] * 4
    assert all('"#table": "t"' in row for row in target.column("select error_row from errors"))
    service.after("update t set n = 1 where id = 1", "delete from t where id = 2", tables=())
    assert "t: target: new row" in service.rig.cli("dead-letters", "list", "orders")
    target.run("alter table t drop constraint small")
    service.rig.cli("dead-letters", "replay", "orders")
    service.after("update t set n = 23 where id = 3")
    assert not service.letters() and target.run("select * from t order by id") == [(1, 1), (3, 23), (5, 5), (6, 14)]


@pytest.mark.parametrize(
    ("identity", "change", "why"),
    [
        ("primary key", "alter table t rename to u", "its table is no longer followed under that name"),
        ("primary key", "drop table t", "its table is no longer followed under that name"),
        ("primary key", "alter table t drop constraint t_pkey, add primary key (n)", "its table has another key now"),
        ("", "alter table t drop column spare", "its table has no key"),
    ],
)
def test_a_dead_letter_whose_row_cannot_be_looked_up_is_kept(origin, scratch, follow, identity, change, why):
    origin.run(f"create table t (id int {identity}, n int, spare int)", "create table other (id int primary key)")
    origin.run(*["alter table t replica identity full"] * (not identity))
    target = scratch("postgresql")
    target.run(f"create table t (id int {identity}, n int constraint small check (n < 10), spare int)")
    service = follow(origin, target, commit={"rollback": "failed_rows"})
    service.after("insert into t values (1, 1)")
    service.after("insert into t values (2, 12)", tables=())
    [refused] = service.letters()
    origin.run(change)
    for _ in range(2):
        letters = DeadLetters(service.project, service.state, service.task, [], [refused.id])
        assert letters.replay("a test", from_source=False) == 1
        service.after(tables=())
        assert letters.outcome_of_replay(5).startswith(f"Dead letters delivered: 0; kept: 1, since {why}")
        [reason] = (one.reason for one in service.letters() if one.id == refused.id)
        assert reason.count(why) == 1 and reason.endswith(refused.reason)
    service.after("insert into other values (1)", tables=["other"])


def test_a_sink_with_operation_insert_keeps_every_change(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key, n int)", "insert into t values (1, 0)")
    service = follow(origin, scratch(), sinks={"copy": {"create": True, "operation": "insert"}})
    service.after(tables=())
    service.after("update t set n = 1", "update t set id = 2", "truncate t", tables=())
    assert service.target.run("select id, n, _serial, _operation from t order by rowid") == [
        (1, 0, 2, "read"), (1, 1, 3, "update"), (1, None, 4, "delete"), (2, 1, 4, "insert"),
        (None, None, 5, "truncate"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("identity", "where", "left"),
    [
        ("default", "<> 'delete' and", [(1, 1)]),
        ("full", "<> 'delete' and", [(1, 1)]),
        ("default", "= 'delete' or", []),
        ("default", "<> 'truncate' and n is not null and", []),
    ],
)
def test_a_where_that_joins_the_operation_with_a_column(origins, scratch, follow, identity, where, left):
    (origin := origins()).run(
        "create table t (id int primary key, n int)", f"alter table t replica identity {identity}"
    )
    service = follow(origin, scratch(), sinks={"copy": {"create": True, "where": f'"#operation" {where} n = 1'}})
    service.after(tables=())
    service.after("insert into t values (1, 2), (2, 2)", "update t set n = 1 where id = 1", tables=())
    service.after("delete from t", tables=())
    assert service.target.run("select * from t") == left


@pytest.mark.parametrize("expression", ['"#serial"', '"#lsn"', "random()"])
def test_a_row_without_a_key_is_found_although_a_column_is_of_its_change(origins, scratch, follow, expression):
    (origin := origins()).run("create table t (n int)", "alter table t replica identity full")
    sinks = {"copy": {"create": True, "columns": {"n": "n", "at": expression}}}
    (service := follow(origin, scratch(), sinks=sinks)).after("insert into t values (1), (2)", tables=())
    service.after("update t set n = 3 where n = 1", "delete from t where n = 2", tables=())
    assert service.target.column("select n from t") == [3]


def test_a_rename_to_the_name_of_a_kept_column_keeps_the_renamed_values(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key, a int, b int)", "insert into t values (1, 1, 2)")
    (service := follow(origin, scratch(), sinks={"copy": {"create": True, "new_columns": "ignore"}})).after()
    service.after("alter table t drop a", "insert into t values (2, 3)", tables=())
    with pytest.raises(Misconfigured, match="has kept an earlier a") as stopped:
        service.after("alter table t rename b to a", "insert into t values (3, 4)")
    service.target.run(*stopped.value.remedy.partition("run: ")[2].split("; "))
    service.after()


def test_a_row_without_a_key_is_not_looked_for_by_a_part_of_its_values(origins, scratch, follow):
    (origin := origins()).run("create table t (n int, current_sum int)", "alter table t replica identity full")
    columns = {"n": "n", "twice": "current_sum * 2", "mixed": 'current_sum + "#serial"'}
    service = follow(origin, scratch(), sinks={"copy": {"create": True, "columns": columns}})
    service.after("insert into t values (1, 1), (1, 2)", tables=())
    with pytest.raises(Misconfigured, match="its mixed is another each time"):
        service.after("delete from t where current_sum = 2", tables=())


def test_a_delete_before_another_primary_key_in_its_transaction_is_not_lost(origins, scratch, follow):
    (origin := origins()).run("create table t (id int primary key, code int)", "insert into t values (1, 7), (2, 8)")
    (target := scratch("postgresql")).run("create table t (id int unique, code int unique)")
    (service := follow(origin, target)).after()
    new_key = "alter table t drop constraint t_pkey, add primary key (code)"
    service.after("begin", "delete from t where id = 1", new_key, "insert into t values (3, 9)", "commit")
