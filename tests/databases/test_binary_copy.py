"""Large blocks reach PostgreSQL in COPY's binary format."""

from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ismstream.databases.postgresql import writer as postgresql_writer
from ismstream.databases.postgresql.session import PostgresSession
from ismstream.model.errors import BadRow, Unavailable


def decimals(size, scale):
    return st.integers(1 - 10**size, 10**size - 1).map(lambda digits: f"{digits}e-{scale}")


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=8)
VALUES = {
    "smallint": st.integers(-(2**15), 2**15 - 1),
    "integer": st.integers(-(2**31), 2**31 - 1),
    "bigint": st.integers(-(2**63), 2**63 - 1),
    "boolean": st.booleans(),
    "real": st.floats(width=32),
    "double precision": st.floats(),
    **dict.fromkeys(["text", "varchar(8)", "char(8)"], TEXT),
    "bytea": st.binary(max_size=8),
    "date": st.dates(),
    "timestamp": st.datetimes(),
    "timestamptz": st.datetimes(datetime(1900, 1, 1), timezones=st.just(UTC)),  # Older zones travel as text.
    **{
        f"numeric({size}, {scale})": decimals(size, scale) for size in (12, 38) for scale in (0, 1, 2, 3, 4, 5, 9, size)
    },
    "numeric(38, 37)": decimals(38, 37),
}
COLUMNS = ", ".join(f"c{at} {type_}" for at, type_ in enumerate(VALUES))


@pytest.fixture
def copies(monkeypatch):
    """The formats of the COPY statements. Every block counts as large."""
    formats, copy_in = [], PostgresSession.copy_in

    def noted(session, statement, data):
        formats.append(statement.rpartition("format ")[2].rstrip(")"))
        copy_in(session, statement, data)

    monkeypatch.setattr(postgresql_writer, "_WORTH_BINARY", 0)
    monkeypatch.setattr(PostgresSession, "copy_in", noted)
    return formats


@pytest.mark.parametrize("any_numeric", [False, True])
def test_random_rows_are_printed_as_their_source_is(direct, scratch, copies, any_numeric):
    db = scratch("postgresql")
    theirs = ", ".join(
        f"c{at} {'numeric' if any_numeric and 'numeric' in one else one}" for at, one in enumerate(VALUES)
    )
    db.run(f"create table orders (seq bigserial, {COLUMNS})", f"create table copy (seq bigint, {theirs})")
    run = direct(db, db)

    @settings(max_examples=15)
    @given(st.lists(st.tuples(*(values | st.none() for values in VALUES.values())), min_size=10, max_size=20))
    def add(rows):
        db.insert("orders", rows, ", ".join(f"c{at}" for at in range(len(VALUES))))

    add()
    run.copy()
    assert db.run("select t::text from copy t order by seq") == db.run("select t::text from orders t order by seq")
    assert set(copies) == {"binary"}


@pytest.mark.parametrize(("type_", "value"), [("date", "infinity"), ("numeric(5, 2)", "NaN"), ("jsonb", "[1]")])
def test_a_value_that_travels_as_text_is_sent_as_text(direct, scratch, copies, type_, value):
    db = scratch("postgresql")
    db.run(f"create table orders (seq serial, v {type_})", "create table copy (like orders)")
    db.run(f"insert into orders (v) values ('{value}')")
    direct(db, db).copy()
    assert (db.column("select v::text from copy"), copies) == ([value], ["csv"])


def test_a_column_that_changes_its_type_just_before_the_copy_is_not_misread(direct, scratch, copies, monkeypatch):
    db, copy_in = scratch("postgresql"), PostgresSession.copy_in
    db.run("create table orders (seq serial, v bigint)", "create table copy (like orders)")
    db.run("insert into orders (v) values (5)")

    def changed(*arguments):
        db.run("alter table copy alter v type double precision")
        copy_in(*arguments)

    run = direct(db, db)
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="changed its type"):
        patch.setattr(PostgresSession, "copy_in", changed)
        run.copy()
    run.copy()
    assert db.column("select v from copy") == [5.0]


def test_a_refused_row_is_named(direct, scratch, copies):
    db = scratch("postgresql")
    db.run("create table orders (seq serial, v integer)", "create table copy (like orders, check (v <> 7))")
    db.run("insert into orders (v) select generate_series(1, 20)")
    with pytest.raises(BadRow, match="serial 7"):
        direct(db, db).copy()
    assert (db.count("copy"), set(copies)) == (0, {"binary"})
