"""What a fetch takes, on each database."""

import pytest

from ismstream.model.errors import BadRow, Diverged, Misconfigured, Superseded

NO_HOLD = {"guard": {"hold": "0s"}}


def test_blocks_end_at_fetch_count_but_never_between_rows_of_one_serial(direct, db):
    db.run("create table orders (seq integer, name varchar(5))")
    db.insert("orders", list(zip([2, 1, 2, 3, 2, 4, 5, 5], "abcdefgh", strict=True)))
    run = direct(db, source={"fetch_count": 2})
    run.drain()
    assert run.read() == [[1], [2, 2, 2], [3, 4], [5, 5]]


def test_a_reread_is_equal_whatever_the_order_among_equal_serials(direct, db):
    db.run("create table orders (seq integer, name varchar(5))")
    db.insert("orders", [(1, "a"), (1, "b"), (1, None)])
    run = direct(db)
    entry = run.poll().entry
    db.run("delete from orders")
    db.insert("orders", [(1, None), (1, "b"), (1, "a")])
    assert run.recorder.reread(entry)[0] == entry
    db.run("update orders set name = '' where name is null")
    with pytest.raises(Diverged, match="other values at serial 1"):
        run.recorder.reread(entry)


def test_a_reread_is_equal_although_the_next_row_needed_another_form(direct, scratch):
    source = scratch("postgresql")
    source.run("create table orders (seq serial, day date)", "insert into orders (day) values (now()), ('infinity')")
    run = direct(source, source={"fetch_count": 1})
    entry = run.poll().entry
    assert run.recorder.reread(entry)[0] == entry


@pytest.mark.parametrize(
    "query",
    [
        "select o.*, c.id, c.name from orders o join customers c on c.id = o.customer where o.seq > #STARTSEQ# ;",
        "select * from orders o join customers c on c.id = o.customer where name like 'a%' or name = ':b' -- #NOTE#",
        "with c as (select * from customers) select * from orders o, c where c.id = o.customer order by seq desc",
        "select * from orders o join customers c on c.id = customer\nwhere seq>'#STARTSEQ#' order by seq limit 2;\n",
    ],
)
def test_users_queries_work_as_they_are_written(direct, db, query):
    db.run(
        "create table customers (id integer, name varchar(9))",
        "create table orders (seq integer, id integer, customer integer)",
        "insert into customers values (7, 'ann')",
    )
    db.insert("orders", [(n, 100 + n, 7) for n in range(1, 6)])
    run = direct(db, source={"query": query, "fetch_count": 3})
    run.drain()
    assert (run.read(), run.read("id"), run.read("id_2")) == (
        [[1, 2, 3], [4, 5]],
        [[101, 102, 103], [104, 105]],
        [[7] * 3, [7] * 2],
    )


def test_postgresql_casts_and_percent_signs_are_left_alone(direct, scratch):
    query = "select seq, (seq % 2)::text || '%s' as odd, $$;#X#$$ as t from orders where seq > #STARTSEQ#::bigint"
    run = direct(scratch("postgresql").make_orders(2), source={"query": query})
    run.drain()
    assert (run.read("odd"), run.read("t")) == ([["1%s", "0%s"]], [[";#X#"] * 2])


def test_a_serial_that_two_columns_could_mean_is_refused(direct, db):
    run = direct(db.make_orders(1), source={"query": "select a.seq, b.seq from orders a, orders b"})
    with pytest.raises(Misconfigured, match="several columns named seq"):
        run.poll()


def test_bad_sql_fails_with_the_databases_message(direct, db):
    with pytest.raises(Misconfigured, match="no_such"):
        direct(db.make_orders(1), source={"query": "select no_such from orders"}).poll()


def test_a_fetch_from_a_large_backlog_is_bounded_on_the_server(direct, scratch):
    source = scratch("postgresql").make_orders()
    source.run(
        "insert into orders (qty) select 1 from generate_series(1, 1000000)",
        "analyze orders",
        "create sequence touched",
        "create function touch(bigint) returns bigint stable language sql as $$ select nextval('touched') $$",
    )
    run = direct(source, source={"query": "select seq, touch(seq) from orders order by seq", "fetch_count": 100})
    for _ in range(3):
        assert len(run.poll().row_set) == 100
    assert source.column("select last_value from touched") == [303]


def test_no_transaction_stays_open_between_polls(direct, db):
    run = direct(db.make_orders(3), source={"fetch_count": 2})
    run.poll()
    impatient = {"postgresql": "set lock_timeout = 500", "mysql": "set lock_wait_timeout = 1", "sqlite": "select 1"}
    db.run(impatient[db.dialect], "alter table orders add column note varchar(5) default 'new'")
    assert run.poll().row_set.rows["note"].to_pylist() == ["new"]


def test_large_rows_make_smaller_blocks(direct, db):
    db.run(f"create table orders (seq integer, body {'longtext' if db.dialect == 'mysql' else 'text'})")
    db.insert("orders", [(n, "x" * 60_000) for n in range(1, 41)] + [(n, "y") for n in range(41, 400)])
    run = direct(db, topic={"config": {"max.message.bytes": 1_000_000}})
    run.drain()
    assert run.serials() == list(range(1, 400))
    assert max(sum(map(len, block)) for block in run.read("body")) <= 200_000
    assert max(map(len, run.read())) > 100, "the fetches grow again"


def test_the_rows_before_one_that_is_too_large_are_delivered(direct, db):
    db.run("create table orders (seq integer, body text)")
    db.insert("orders", [(1, "a"), (2, "x" * 3000), (3, "c")])
    run = direct(db, source={"max_row_size": "2KB"})
    with pytest.raises(BadRow, match=r"serial 2 has 3,000 bytes.*max_row_size"):
        run.drain()
    assert run.serials() == [1]


@pytest.mark.parametrize(("start", "expected"), [(2, [3, 4]), ("latest", [4]), (-1, [1, 2, 3, 4])])
def test_start_after(direct, db, start, expected):
    run = direct(db.make_orders(3), source={"start_after": start})
    db.add_orders(1)
    run.restart()
    run.drain()
    assert run.serials() == expected


@pytest.mark.parametrize(
    ("type_", "values"),
    [
        ("smallint", [9, 10, 32767]),
        ("decimal(30, 2)", [9, 10, 10**15]),
        ("char(6)", ["000009", "000010", "999999"]),
        ("varchar(9)", ["08", "09", "10", "95", "100", "1000"]),
        ("varchar(9)", ["8", "9", "10", "100"]),
    ],
)
@pytest.mark.parametrize("read", [{}, {"query": "select * from orders where seq > #STARTSEQ#"}], ids=["table", "query"])
def test_a_serial_may_be_of_any_type_that_holds_a_whole_number(direct, db, type_, values, read):
    db.run(f"create table orders (seq {type_})")
    db.insert("orders", [(None,)])
    run = direct(db, source={"fetch_count": 1, **NO_HOLD, **read})
    for value in values:
        db.insert("orders", [(value,)])
        run.drain()
    assert [block.last_serial for block in run.blocks] == list(map(int, values))


def test_a_serial_may_exceed_64_bits(direct, server_db):
    server_db.run("create table orders (seq decimal(40))")
    server_db.insert("orders", [(10**35 + n,) for n in range(3)])
    run = direct(server_db, source={"fetch_count": 1, **NO_HOLD})
    run.poll(), run.poll(), run.restart(), run.drain()
    assert run.serials() == [10**35, 10**35 + 1, 10**35 + 2]


def test_a_serial_that_is_no_whole_number_is_an_error(direct, db):
    db.run("create table orders (seq decimal(5, 1), day date)", "insert into orders (seq) values (1.5)")
    with pytest.raises(BadRow, match=r"1\.5.*not a whole number"):
        direct(db).poll()
    with pytest.raises(Misconfigured, match="of type"):
        direct(db, source={"serial": "day"}).poll()


def test_the_ledger_fences_a_producer_that_has_been_replaced(direct, scratch):
    run = direct(scratch().make_orders(4), source={"fetch_count": 2})
    stale = run.new_recorder()
    run.poll()
    with pytest.raises(Superseded):
        stale.poll()
    run.state.tasks.lease("successor", [run.task.id], force=True)
    with pytest.raises(Superseded):
        run.poll()
    assert run.task.last_block == 1
