"""The path for any SQLAlchemy URL, on PostgreSQL behind pg8000."""

import pytest

from ismstream.model.errors import BadRow, Misconfigured, Unavailable
from ismstream.model.faults import Point


def test_rows_arrive_once_through_kills_and_a_lost_answer(rig, scratch, postgres, proxy):
    source, target, other = scratch("plain").make_orders(), scratch("plain").make_copy(), scratch("mysql").make_copy()
    link = proxy(postgres)
    rig.systems(source=source, target=target.url.replace(f":{postgres.port}/", f":{link.port}/"), other=other)
    rig.service(source={"fetch_count": 10}, sinks={"copy": {}, "second": {"system": "other"}})
    report = rig.cli("check")
    assert "timed, because postgresql+pg8000 has no exact method" in report
    assert "target decides" in report
    rig.start()
    for point in (Point.BEFORE_DECISION, Point.DECIDED):
        rig.arm(point, "kill 2")
        source.add_orders(40)
        rig.fired(point)
        rig.applied(source.count("orders"))
    link.lose_answer_to = lambda request: b"commit" in request and target.count("copy") > 80
    source.add_orders(40)
    rig.applied(120)
    assert link.dropped.is_set()
    assert target.copied() == other.copied() == source.orders()
    rig.cli("verify", "orders")


def test_values_that_the_driver_would_change_are_read_as_text(direct, scratch):
    source, target = scratch("plain"), scratch("plain")
    definition = "(seq integer, j jsonb, i interval, t time, a numeric[], d date, n numeric, ides timestamp)"
    source.run(
        f"create table orders {definition}",
        """insert into orders values (1, '[0.10000000000000000001]', '1 mon -1 day', '24:00', '{1.50}', '2024-02-29',
        1e40, '0044-03-15 12:00 BC')""",
    )
    target.run(f"create table copy {definition}")
    direct(source, target).copy()
    assert target.run("select copy::text from copy") == source.run("select orders::text from orders")


def test_a_query_is_read_in_pages_and_typed_by_the_target(direct, scratch):
    source, target = scratch("plain").make_orders(25), scratch("mysql").make_copy()
    query = "select seq, region, amount, qty % 100 as qty from orders where seq > #STARTSEQ# and 'a' like '%'"
    run = direct(source, target, source={"query": query, "fetch_count": 10})
    run.copy()
    assert list(map(len, run.read())) == [10, 10, 5]
    assert target.copied() == source.orders()
    assert not run.verify().differs


def test_a_querys_value_that_may_not_be_exact_stops_it(direct, scratch):
    run = direct(scratch("plain").make_orders(1), source={"query": "select seq, interval '1 day' as i from orders"})
    with pytest.raises(Misconfigured, match=r"column i .* casts it to text"):
        run.poll()


def test_any_name_works(direct, scratch):
    source, target = scratch("plain"), scratch("plain")
    for db in (source, target):
        db.run("create schema s")
    source.run('create table s."A%s{b}" (seq integer, "50% ""of"" :1 ?" json)')
    source.run("""insert into s."A%s{b}" values (1, '[]')""")
    name = 's."A%s{b}"'
    direct(source, target, source={"table": name}, sinks={"copy": {"table": name, "create": True}}).copy()
    assert target.run(f'select seq, "50% ""of"" :1 ?" from {name}') == [(1, "[]")]


@pytest.mark.parametrize(
    ("type_", "value", "reason"),
    [("numeric(5, 1)", "1.25", "rounded"), ("varchar(2)", "ab ", "too long"), ("real", "0.123456789012", "rounded")],
)
def test_a_value_that_would_change_is_a_row_error(direct, scratch, type_, value, reason):
    source, target = scratch(), scratch("plain")
    source.run("create table orders (seq integer, v text)", f"insert into orders values (1, '{value}')")
    target.run(f"create table copy (seq integer, v {type_})")
    with pytest.raises(BadRow, match=f"serial 1 .*{reason}"):
        direct(source, target).copy()


def test_a_new_source_column_is_seen_at_once(direct, scratch):
    source, target = scratch("plain").make_orders(1), scratch("plain")
    run = direct(source, target, sinks={"copy": {"create": True, "new_columns": "add"}})
    run.copy()
    source.run("alter table orders add born date", "insert into orders (born) values ('2024-02-29')")
    run.copy()
    assert target.column("select (born + 1)::text from copy order by seq") == [None, "2024-03-01"]


def test_a_server_that_is_down_is_unavailable(direct, scratch, postgres, proxy):
    source, link = scratch("plain").make_orders(1), proxy(postgres)
    link.close()
    with pytest.raises(Unavailable):
        direct(source.url.replace(f":{postgres.port}/", f":{link.port}/")).poll()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql+psycopg2cffi://app@127.0.0.1:1/shop", "the driver cannot be loaded"),
        ("postgresql+pg8000://app@127.0.0.1:1/shop?colour=red", "colour"),
        ("oracle://app@127.0.0.1:1/shop?service_name=shop", "service_name"),
    ],
)
def test_a_url_that_cannot_work_is_explained(local_rig, url, cause):
    local_rig.systems(source=url, target="sqlite:///copy.db")
    local_rig.service(sinks={"copy": {"create": True}})
    assert cause in local_rig.cli("check", status=1)
