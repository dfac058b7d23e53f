"""Changes, statements and DDL in the log of MySQL and MariaDB."""

from contextlib import closing

import pytest

from ismstream.model.errors import Misconfigured
from tests.log.follower import contents
from tests.log.mysql.servers import is_mariadb

TABLE = "create table t (id int primary key, n int, name varchar(10))"
ROWS = "insert into t values (1, 1, 'a'), (2, 2, 'b'), (3, null, 'c')"


def operations(service, table="t"):
    return [change["#operation"] for change in service.changes(table)]


@pytest.mark.parametrize("target", ["postgresql", "mysql", "sqlite"])
def test_changes_of_rows_keys_and_equal_rows(mirrored, target):
    bare = "create table bare (n int, f double)", "insert into bare values (null, 0.1), (null, 0.1), (1, 2)"
    service = mirrored(TABLE, ROWS, *bare, target=target)
    service.after(
        "begin",
        "update t set id = 9 where id = 1",
        "update t set id = 1, name = 'moved' where id = 2",
        "replace into t values (3, 3, 'again'), (4, 4, 'new')",
        "delete from bare where n is null limit 1",
        "update bare set n = 5",
        "commit",
        "truncate t",
        ROWS,
        tables=("t", "bare"),
    )


@pytest.mark.parametrize("origin", ["mysql"], indirect=True)
def test_only_what_commits_is_delivered(mirrored, origin):
    service = mirrored(TABLE, "create table other (n int) engine = MyISAM", source={"tables": "t"})
    mixing = ["set binlog_format = 'row'", "begin", "insert into t values (1, 1, 'kept')", "savepoint `a b`"]
    mixing += ["insert into t values (2, 2, 'undone')", "insert into other values (1)", "rollback to `a b`"]
    service.after(*mixing, "insert into t values (3, 3, 'kept')", "commit")
    service.after("begin", "insert into t values (4, 4, 'undone')", "insert into other values (1)", "rollback")
    assert [change["id"] for change in service.changes("t")] == [1, 3]


@pytest.mark.parametrize("rows", [1, 30_000])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_prepared_transaction_comes_at_its_commit(mirrored, origin, rows, restarts):
    service = mirrored(TABLE)
    for name, first in (("kept", 10), ("undone", 100_000)):
        values = ", ".join(f"({first + at}, 0, '{name}')" for at in range(rows))
        xid = f"'{origin.name}', '{name}', 7"
        origin.run(f"xa start {xid}", f"insert into t values {values}", f"xa end {xid}", f"xa prepare {xid}")
    service.after("flush binary logs", ROWS)
    if restarts:
        service.restart()
    service.after(f"xa rollback '{origin.name}', 'undone', 7", f"xa commit '{origin.name}', 'kept', 7")
    service.after("xa start 'one'", "update t set n = 8 where id = 1", "xa end 'one'", "xa commit 'one' one phase")
    assert operations(service) == ["insert"] * (rows + 3) + ["update"]


def test_one_that_was_prepared_before_the_first_load_comes_too(origin, scratch, follow):
    xid = f"'{origin.name}'"
    origin.run(TABLE, f"xa start {xid}", ROWS, f"xa end {xid}", f"xa prepare {xid}")
    (service := follow(origin, scratch())).copy()
    service.after(f"xa commit {xid}")
    assert operations(service) == ["insert"] * 3


def test_compressed_events_are_read(mirrored, origin):
    service, is_global = mirrored(TABLE, ROWS), is_mariadb(origin)
    on = "set global log_bin_compress = 1, global log_bin_compress_min_len = 10"
    many = "insert into t values " + ", ".join(f"({n}, 0, 'many')" for n in range(10, 5000))
    try:
        service.after(
            on if is_global else "set binlog_transaction_compression = on",
            *("truncate table t", many, "update t set n = 1", "delete from t where id % 2"),
            *("xa start 'z'", "update t set n = 2", "xa end 'z'", "xa prepare 'z'", "xa commit 'z'"),
        )
        file = origin.run("show binary logs")[-1][0]
        kinds = " ".join(row[2] for row in origin.run(f"show binlog events in '{file}'"))
        assert "Update_rows_compressed" in kinds or "Transaction_payload" in kinds
    finally:
        origin.run("set global log_bin_compress = 0" if is_global else "do 0")


def test_a_block_ends_between_transactions_unless_one_is_too_large(mirrored, origin):
    service = mirrored(TABLE, source={"fetch_count": 10, "max_transaction_size": "64kB"})
    for first, count in ((0, 500), (1000, 30_000), (40_000, 500)):
        origin.run("insert into t values " + ", ".join(f"({first + at}, 0, 'some')" for at in range(count)))
    assert service.next_block().row_count == 500
    entry = service.poll().entry
    assert 0 < entry.row_count < 30_000
    service.restart()
    again, rows = service.recorder.reread(entry)
    assert (again, len(rows)) == (entry, entry.row_count)
    service.restart()
    service.after()
    assert len(service.changes("t")) == 31_000
    assert service.source.report(service.recorder.position).split_transactions == 1


IN_PLACE = [
    "alter table t add extra int after id",
    "alter table t add (a int default null, b text), add index (n), algorithm = copy",
    "alter table t drop column n",
    "alter table t rename column name to title",
    "ALTER /* x */ TABLE `t` CHANGE COLUMN `n` `the n` BIGINT COMMENT 'drop, primary', /*!50100 lock = shared */",
    "alter table t change id no int not null",
    "alter table t modify name varchar(200), modify n bigint",
    "alter table t modify name text",
    "alter table t alter n set default 5",
    "alter table t engine = InnoDB, auto_increment = 5",
    "create index i on t (n)",
    "optimize table t",
]
READ_AGAIN = [
    "alter table t add extra int default 7",
    "alter table t add extra int not null",
    "alter table t add extra int as (n + 1)",
    "alter table t modify n varchar(5)",
    "alter table t modify n int not null",
    "alter table t modify name char(0)",
    "alter table t drop n, add n int",
    "alter table t change n m int, change name n varchar(10), add name int",
    "alter table t add x int; update t set n = 5 where id = 1; alter table t modify x int not null",
    "alter table t convert to character set ascii",
]
REPLACED = [
    "drop table t; create table t (id int primary key, other text); insert into t values (7, 'x')",
    "create table fresh select id + 1 as id, n, name from t; alter table fresh add primary key (id); "
    "rename table t to gone, fresh to t; drop table gone",
    "create table _t_gho like t; alter table _t_gho add z int default 3, drop n; "
    "insert into _t_gho (id, name) select id, name from t; rename table t to _t_del, _t_gho to t",
    "alter table t partition by range (id) (partition a values less than (2), partition b values less than maxvalue); "
    "alter table t truncate partition a",
    "alter table t partition by list (id) (partition a values in (1, 2), partition b values in (3, 20, 21)); "
    "alter table t reorganize partition a into (partition a values in (1))",
    "alter table t drop primary key; insert into t values (1, 5, 'twin'); delete from t where name = 'twin'; "
    "alter table t add primary key (id)",
]


@pytest.mark.parametrize("ddl", [*IN_PLACE, *READ_AGAIN, *REPLACED])
def test_ddl_among_changes(mirrored, origin, ddl):
    service = mirrored(TABLE, ROWS, source={"exclude": ["fresh", "gone"]})
    origin.run("update t set name = 'é' where id = 2", *ddl.split("; "))
    key = origin.run("show columns from t")[0][0]
    service.after(f"insert into t ({key}) values (20)", f"update t set {key} = 21 where {key} = 20")
    assert (operations(service).count("read") > 3) == (ddl not in IN_PLACE)
    assert ("truncate" in operations(service)) == (ddl in REPLACED)
    assert service.target.column("select tablename from pg_tables where tablename like '\\_%'") == []


def test_ddl_that_was_not_logged_shows_in_the_next_change(mirrored):
    unlogged = "set sql_log_bin = 0", "alter table t add extra int default 7", "set sql_log_bin = 1"
    service = mirrored(TABLE, ROWS)
    service.after("update t set n = 5 where id = 1", *unlogged, "update t set n = 6 where id = 2")


def test_what_a_column_was_before_decides_whether_its_values_have_changed(mirrored):
    service = mirrored(
        "create table t (id int auto_increment primary key, n int not null)", "insert into t values (1, 1)"
    )
    service.after("alter table t modify id bigint not null auto_increment, modify n bigint not null")
    assert operations(service) == ["read"]
    service.after(
        "alter table t modify n bigint null", "update t set n = null", "alter table t modify n bigint not null"
    )


@pytest.mark.parametrize("origin", ["mysql"], indirect=True)
def test_what_only_mariadb_has(mirrored):
    service = mirrored(
        "create table t (id int, a date not null, b date not null, period for p (a, b), "
        "primary key (id, p without overlaps))",
        "insert into t values (1, '2020-01-01', '2020-02-01'), (1, '2020-03-01', '2020-04-01')",
    )
    service.after("alter table t add x int, alter column x set default 5", "update t set id = 2 limit 1")
    service.after("set server_id = 7", "update t set id = 3")
    service.restart()
    service.after()


def test_a_new_table_is_loaded_and_a_dropped_one_stays(mirrored, origin):
    service = mirrored(TABLE, ROWS)
    service.after(
        "create table u (primary key (id)) select * from t", "update u set n = 0", "drop table t", tables=["u"]
    )
    service.after("rename table u to v", "delete from v where id = 1", tables=["v"])
    assert [service.target.count(table) for table in "tuv"] == [3, 3, 2]


def test_a_name_in_another_character_set_is_understood(mirrored, origin):
    service = mirrored("create table `tablé` (id int primary key)", "insert into `tablé` values (1)")
    with closing(origin.connect()) as connection:
        connection.set_character_set("latin1")
        connection.cursor().execute("truncate `tablé`")
    service.copy()
    assert service.target.count('"tablé"') == 0


@pytest.mark.parametrize(
    ("setting", "cause"),
    [("binlog_format = 'statement'", "logged as a statement"), ("binlog_row_image = 'minimal'", "without all values")],
)
def test_a_change_whose_rows_are_hidden_stops_the_service_until_its_table_is_loaded_anew(
    mirrored, origin, setting, cause
):
    service = mirrored(TABLE, ROWS, "create table u (n int)", "create table other (n int)", source={"exclude": "other"})
    service.after(f"set {setting}", "insert into other select n from t", "delete from other where 't' <> ''")
    origin.run(f"set {setting}", "update t set n = 9")
    for _ in range(2):
        with pytest.raises(Misconfigured, match=rf"`t`.*{cause}.*source\.exclude"):
            service.copy()
        service.restart()
    for excluded in (["other", "t"], ["other"]):
        service.rig.log_service(source={"exclude": excluded})
        service.restart()
        service.copy()
    assert contents(service.target, "t") == contents(origin, "t")


KEYS = {
    "bigint unsigned": [2**64 - 1 - n for n in range(30)],
    "varchar(9) collate utf8mb4_general_ci": [f"'{'aBcDeÉ'[n % 6]}{n}'" for n in range(30)],
    "binary(2)": [f"x'{n * 8:02x}'" for n in range(30)],
    "decimal(30,2)": [f"{10**25 + n}.5" for n in range(30)],
    "timestamp(3) not null": [f"'2024-01-31 01:02:{n}.5'" for n in range(30)],
    "enum(" + ", ".join(f"'{n * 7 % 30}'" for n in range(30)) + ")": range(1, 31),
}


@pytest.mark.parametrize("type_", KEYS, ids=lambda type_: type_[:7])
def test_a_load_goes_on_after_a_kill_whatever_its_key(origin, scratch, follow, type_):
    rows = ", ".join(f"({key}, {half}, 0)" for key in KEYS[type_] for half in (1, 2))
    origin.run(f"create table t (k {type_}, half int, n int, primary key (k, half))", f"insert into t values {rows}")
    service = follow(origin, target := scratch("mysql"), source={"fetch_count": 13})
    while len(service.changes("t")) < 20:
        service.poll()
    service.restart()
    origin.run("update t set n = 1", "update t set half = 3 - half + 10", "delete from t where half = 12 limit 20")
    service.copy()
    groups = "select sum(half), sum(n) from t group by k order by 1, 2"
    assert target.run(groups) == origin.run(groups)
    assert (target.count("t"), "truncate" in operations(service)) == (40, False)
    assert operations(service).count("read") < 60


def test_source_and_target_may_share_a_server(origin, scratch, follow):
    origin.run(TABLE, ROWS)
    target = type(origin)(origin.server)
    service = follow(origin, target, source={"tables": [f"{origin.name}.*", f"{target.name}.*"]})
    service.after("update t set n = 5")
    service.after("update t set n = 6")
    assert {name for block in service.blocks for name in block.by_table()} == {"t"}


def test_a_where_keeps_the_source_s_truncate_from_a_sink(origin, scratch, follow):
    origin.run(TABLE, ROWS)
    sinks = {"copy": {"create": True, "where": "\"#operation\" <> 'truncate'"}}
    (service := follow(origin, scratch(), sinks=sinks)).after()
    service.after("truncate t", tables=())
    assert (operations(service)[-1], service.target.count("t")) == ("truncate", 3)
