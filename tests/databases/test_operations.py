"""Operations give the result of applying the rows one by one, and match on the key alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismstream.model.errors import BadRow, Misconfigured
from tests.conftest import SERVERS
from tests.servers import until

LENIENT = {"rollback": "failed_rows", "max_failed_share": "100%"}
OPERATIONS = ["insert", "update", "delete", "upsert", "insert_ignore", "update_ignore"]
BY_COLUMN = {"column": "op", "values": {name: name for name in OPERATIONS}}


@pytest.fixture(params=[*SERVERS, "sqlite", "plain"])
def db(request, scratch):
    return scratch(request.param)


@pytest.fixture
def apply(direct, scratch, db):
    """Sends rows of (op, k, v) into the table `copy`, which the statements make."""

    def go(statements, rows, *, commit=None, settings=None, modules=None, fetch_count=100, **sink):
        go.source = source = scratch()
        source.run("create table orders (seq integer primary key, op text, k, v)")
        if rows:
            source.insert("orders", rows, "op, k, v")
        db.run(*statements)
        sink = {"columns": {"k": "k", "v": "v"}, **sink}
        go.run = direct(
            *(source, db),
            source={"fetch_count": fetch_count},
            sinks={"copy": sink},
            commit=commit or {},
            settings=settings,
            modules=modules,
        )
        go.run.copy()
        return db.run("select k, v from copy order by k, v")

    return go


KEYED = ["create table copy (k integer primary key, v varchar(5))"]
RIVAL = ["create table copy (k integer primary key, v varchar(5) unique)"]


def one_by_one(table, operation, key, value, unique_values):
    """Returns whether the row is good."""
    present = key in table
    if operation == "delete":
        table.pop(key, None)
    elif (operation, present) in (("insert", True), ("update", False)):
        return False
    elif (operation, present) not in (("insert_ignore", True), ("update_ignore", False)):
        if unique_values and value is not None and value in (v for k, v in table.items() if k != key):
            return False
        table[key] = value
    return True


@pytest.mark.parametrize("shape", ["plain", "rival", "caseless"])
def test_random_operations_against_a_dictionary(apply, db, shape):
    caseless = {"postgresql": "collate caseless", "mysql": "collate utf8mb4_general_ci", "sqlite": "collate nocase"}
    statements = {
        "plain": KEYED,
        "rival": RIVAL,
        "caseless": [f"create table copy (k varchar(5) {caseless[db.dialect]} primary key, v varchar(5))"],
    }[shape]
    if (shape, db.dialect) == ("caseless", "postgresql"):
        db.run("create collation caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    apply(statements, [], commit=LENIENT, operation=BY_COLUMN, key="k")
    keys = st.sampled_from("aAbBcd") if shape == "caseless" else st.integers(1, 6)
    table, bad, serials = {}, [], iter(range(1, 10**6))

    @settings(max_examples=40)
    @given(st.lists(st.tuples(st.sampled_from(OPERATIONS), keys, st.none() | st.sampled_from("uvwxyz")), min_size=1))
    def check(rows):
        apply.source.insert("orders", rows, "op, k, v")
        for (operation, key, value), serial in zip(rows, serials, strict=False):
            if not one_by_one(table, operation, str(key).lower(), value, shape == "rival"):
                bad.append(serial)
        apply.run.copy()
        assert {str(key).lower(): value for key, value in db.run("select k, v from copy")} == table
        assert [letter.serial for letter in apply.run.letters()] == bad

    check()
    assert bad
    assert shape == "caseless" or not apply.run.verify().differs


@pytest.mark.parametrize(("operation", "kept"), [("upsert", "new"), ("insert_ignore", "old")])
def test_large_blocks_of_new_and_of_present_keys(apply, operation, kept):
    rows = [("", key, "new") for key in range(900)]
    found = apply([*KEYED, "insert into copy values (450, 'old')"], rows, fetch_count=300, operation=operation, key="k")
    assert found == [(key, kept if key == 450 else "new") for key in range(900)]


def test_a_key_that_another_writer_commits_meanwhile_is_updated(direct, scratch):
    source, target = scratch().make_orders(300), scratch("postgresql")
    target.run("create table copy (seq bigint primary key, region text, amount numeric, qty integer)")
    run = direct(source, target, sinks={"copy": {"operation": "upsert", "key": "seq"}})
    other = target.begin("insert into copy (seq) values (150)")
    with ThreadPoolExecutor() as pool:
        copying = pool.submit(run.copy)
        until(
            lambda: target.run("select 1 from pg_stat_activity where wait_event = 'transactionid' and query ~ '^copy'")
        )
        other.execute("commit")
        copying.result()
    assert target.orders("copy") == source.orders()


def test_two_upserts_of_one_key_in_a_block_leave_the_later(apply):
    assert apply(KEYED, [("", 1, "a"), ("", 1, "b")], operation="upsert", key="k") == [(1, "b")]


@pytest.mark.parametrize("definition", ["k integer, v text", "k integer, v varchar(5), primary key (k, v)"])
def test_upsert_without_a_unique_key_is_refused_at_the_start(apply, definition):
    with pytest.raises(Misconfigured, match=r"unique constraint on exactly \(k\), and the table copy has none"):
        apply([f"create table copy ({definition})"], [], operation="upsert", key="k")


@pytest.mark.parametrize("operation", ["upsert", "insert_ignore"])
def test_another_unique_index_never_chooses_the_row(apply, db, operation):
    with pytest.raises(BadRow, match="serial 1 "):
        apply([*RIVAL, "insert into copy values (1, 'a')"], [("", 2, "a")], operation=operation, key="k")
    assert db.run("select * from copy") == [(1, "a")]


def test_a_change_table(apply):
    rows = [("I", 1, "a"), ("i ", 2, "b"), ("U", 1, "c"), ("D", 2, "far too long"), ("I", 2, "d"), ("D", 9, None)]
    assert apply(KEYED, rows, operation={"column": "op"}, key="k") == [(1, "c"), (2, "d")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (("X", 1, "a"), "operation 'X' is none of I, U, D"),
        (("U", 1, "a"), "no row to update"),
        (("D", None, "a"), "NULL"),
    ],
)
def test_a_change_that_cannot_be_made_is_a_row_error(apply, row, cause):
    with pytest.raises(BadRow, match=f"serial 1 .*{cause}"):
        apply(["create table copy (k integer, v text)"], [row], operation={"column": "op"}, key="k")


def test_update_changes_every_row_with_the_key_and_takes_an_unchanged_one_for_found(apply):
    table = ["create table copy (k integer, v text)", "insert into copy values (1, 'a'), (1, 'b'), (2, 'c')"]
    assert apply(table, [("", 1, "x"), ("", 2, "c")], operation="update", key="k") == [(1, "x"), (1, "x"), (2, "c")]


def test_ignore_duplicates_ignores_them_and_no_other_error(apply, db):
    table = ["create table copy (k integer primary key check (k < 9), v varchar(5) unique)"]
    rows = [("", 1, "a"), ("", 1, "b"), ("", 2, "a"), ("", 3, "c")]
    assert apply(table, rows, settings={"ignore_duplicates": True}) == [(1, "a"), (3, "c")]
    apply.source.insert("orders", [("", 3, "d"), ("", 9, "e")], "op, k, v")
    with pytest.raises(BadRow, match="serial 6 "):
        apply.run.copy()


@pytest.mark.parametrize("operation", ["insert", "upsert"])
def test_a_function_of_the_target_makes_the_value(apply, db, operation):
    table = ["create table copy (k integer primary key, v varchar(3), n integer not null)"]
    functions = {"v": "upper(substr(#VALUE#, 1, 3))", "n": "6 * 7 % 100"}
    found = apply(table, [("", 1, "it's long"), ("", 2, None)], operation=operation, key="k", functions=functions)
    assert (found, db.column("select n from copy")) == ([(1, "IT'"), (2, None)], [42, 42])


def test_a_statement_of_the_users_runs_for_each_row_in_order(apply):
    table = [*KEYED, "insert into copy values (1, '')"]
    statement = "update copy set k = k * 10 + #K#, v = #v# where v not like '%!'"
    assert apply(table, [("", 2, "a"), ("", 3, "'; --")], statement=statement) == [(123, "'; --")]


def test_a_handler_gives_the_statement_and_a_row_that_it_refuses_is_kept(apply):
    code = "def sql(period):\n    return f'insert into copy values (#k# + {period.number}, #v#)'\n"
    rows = [("", 1, "a"), ("", 1, "b"), ("", 2, "c")]
    found = apply(KEYED, rows, statement_handler="own:sql", modules={"own": code}, commit=LENIENT)
    assert (found, [letter.serial for letter in apply.run.letters()]) == ([(2, "a"), (3, "c")], [2])


def test_a_created_table_gets_the_key(apply):
    rows = [("", "x", "a"), ("", "X", "b"), ("", "x", "c")]
    found = apply(
        ["select 1"], rows, operation="upsert", key="k", create=True, columns={"k": "k || ''", "v": "v || ''"}
    )
    assert sorted(found) == [("X", "b"), ("x", "c")]


@pytest.mark.parametrize(
    ("choice", "expected"), [("stop", None), ("ignore", [(1,), (2,)]), ("add", [(1, None), (2, "é")])]
)
def test_a_new_source_column(direct, scratch, db, choice, expected):
    source = scratch("postgresql")
    source.run("create table orders (seq serial)", "insert into orders default values")
    run = direct(source, db, sinks={"copy": {"create": True, "new_columns": choice}})
    run.copy()
    source.run("alter table orders add note text", "insert into orders (note) values ('é')")
    if expected is None:
        with pytest.raises(Misconfigured, match=r"copy has no column note.*new_columns"):
            run.copy()
    else:
        run.copy()
    assert db.run("select * from copy order by seq") == (expected or [(1,)])


TRIGGERS = {
    "postgresql": [
        "create function log() returns trigger language plpgsql as $$ begin insert into audit values (new.v); "
        "return new; end $$",
        "create trigger log after insert on copy for each row execute function log()",
    ],
    "mysql": ["create trigger log after insert on copy for each row insert into audit values (new.v)"],
    "sqlite": ["create trigger log after insert on copy begin insert into audit values (new.v); end"],
}


def test_a_duplicate_that_a_trigger_meets_elsewhere_is_not_ignored(apply, db):
    statements = [*KEYED, "create table audit (v varchar(5) primary key)", *TRIGGERS[db.dialect]]
    rows = [("", 1, "a"), ("", 2, "a"), ("", 1, "b")]
    assert apply(statements, rows, commit=LENIENT, operation="insert_ignore") == [(1, "a")]
    assert [letter.serial for letter in apply.run.letters()] == [2]


def test_an_upsert_updates_a_row_whose_other_columns_it_could_not_fill(apply):
    statements = [
        "create table copy (k integer primary key, v varchar(5), own integer not null)",
        "insert into copy values (1, 'old', 7)",
    ]
    assert apply(statements, [("", 1, "new")], operation="upsert", key="k") == [(1, "new")]


def test_a_trigger_that_makes_two_keys_one(direct, scratch):
    source, target = scratch(), scratch("postgresql")
    source.run("create table orders (seq integer, k text)", "insert into orders values (1, 'A'), (2, 'a')")
    target.run(
        "create table copy (seq integer, k text primary key)",
        "create function fold() returns trigger language plpgsql as $$ begin new.k = lower(new.k); return new; end $$",
        "create trigger fold before insert on copy for each row execute function fold()",
    )
    direct(source, target, sinks={"copy": {"operation": "upsert", "key": "k"}}).copy()
    assert target.run("select * from copy") == [(2, "a")]


@pytest.mark.parametrize("into", ["postgresql", "plain"])
@pytest.mark.parametrize(
    ("declared", "literals", "stored", "bad"),
    [
        ("datetime", ["'2024-01-01T10:00:00+09:00'"], ["2024-01-01T10:00:00+09:00"], []),
        ("date", ["'2024-01-01 10:30:00'"], ["2024-01-01 10:30:00"], []),
        ("boolean", ["'false'", "1", "'maybe'"], ["false", "true"], [3]),
        ("decimal(10, 2)", ["0.1", "''"], ["0.1"], [2]),
    ],
)
def test_a_function_gets_what_sqlite_holds_whatever_it_declares(direct, scratch, into, declared, literals, stored, bad):
    source, target = scratch(), scratch(into)
    values = ", ".join(f"({n}, {literal})" for n, literal in enumerate(literals, 1))
    source.run(f"create table orders (seq integer, v {declared})", f"insert into orders values {values}")
    target.run("create table copy (seq integer, v text)")
    run = direct(source, target, commit=LENIENT, sinks={"copy": {"functions": {"v": "cast(#VALUE# as text)"}}})
    run.copy()
    assert target.column("select v from copy order by seq") == stored
    assert [letter.serial for letter in run.letters()] == bad


def test_bytes_beside_text_that_a_function_cannot_be_sent_are_a_row_error(direct, scratch, server_db):
    source = scratch()
    source.run("create table orders (seq integer, v)", "insert into orders values (1, x'fffe'), (2, 'txt')")
    server_db.run("create table copy (seq integer, v text)")
    run = direct(source, server_db, commit=LENIENT, sinks={"copy": {"functions": {"v": "upper(#VALUE#)"}}})
    run.copy()
    assert (server_db.run("select * from copy"), len(run.letters())) == ([(2, "TXT")], 1)
