"""`where` and `columns`."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

from ismstream.model.errors import BadRow, Misconfigured
from ismstream.model.routed import Routed
from ismstream.processors.routing import Router


@pytest.fixture
def route(direct, scratch):
    def go(sinks, source=None, dialect="postgresql", **options):
        db = scratch(dialect)
        db.run(*source) if source else db.make_orders(6)
        run = direct(db, sinks=sinks, source=options)
        run.drain()
        return Routed.read(Router(run.service, run.rig.folder).route(run.blocks[0]).body)

    return go


@pytest.mark.parametrize("dialect", ["postgresql", "mysql", "sqlite"])
def test_expressions_choose_rows_and_compute_columns(route, dialect):
    columns = {"id": "SEQ", "total": "amount * qty", "label": "upper(region) || '!'", "one": "1", "nothing": None}
    routed = route({"eu": {"where": "region = 'eu' -- a note", "columns": columns}, "all": {}}, dialect=dialect)
    assert routed.rows("eu").to_pylist() == [
        {"id": 1, "total": 0, "label": "EU!", "one": 1, "nothing": None},
        {"id": 4, "total": Decimal("9.75"), "label": "EU!", "one": 1, "nothing": None},
    ]
    assert (routed.count("all"), routed.unmatched()) == (6, 0)


def test_what_sinks_share_is_stored_once_and_what_none_takes_not_at_all(route):
    routed = route({name: {"columns": {"a": "amount"}, "where": f"qty = {n}"} for n, name in enumerate("abc")})
    assert routed.source.column_names == ["seq", "amount"]
    assert all(not one.computed.num_columns for one in routed.routes.values())
    assert routed.unmatched() == 3


def test_values_that_travel_as_text_keep_their_type_in_an_expression(route):
    source = [
        "create table orders (seq serial, n numeric, day date, huge numeric, t time)",
        "insert into orders (n, day, huge, t) values (12345678901234567890.123456789, '2024-01-31', 1e99, '10:00'), "
        "(100, 'infinity', 'NaN', '24:00')",
    ]
    columns = {"n": "n * 2", "far": "day > '3000-01-01'", "huge": '"huge"', "hour": "hour(t)"}
    assert route({"s": {"columns": columns}}, source).rows("s").to_pydict() == {
        "n": [Decimal("24691357802469135780.246913578"), 200],
        "far": [False, True],
        "huge": ["1" + "0" * 99, "NaN"],
        "hour": [10, 24],
    }


@pytest.mark.parametrize(("zone", "day"), [({}, 31), ({"timezone": "Asia/Seoul"}, 1)])
def test_the_time_zone_is_the_services_or_utc(route, zone, day):
    source = [
        "create table orders (seq serial, t timestamptz)",
        "insert into orders (t) values ('2024-01-31 20:00+00')",
    ]
    [row] = (
        route({"s": {"columns": {"d": "t::date", "t": "t + interval 1 hour"}}}, source, **zone).rows("s").to_pylist()
    )
    assert row == {"d": date(2024, 1 + (day == 1), day), "t": datetime(2024, 1, 31, 21, tzinfo=UTC)}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("amont * 2", "sinks.s.columns.x.*amont.*The source's columns are seq"),
        ("qty +", "sinks.s.columns.x"),
        ("qty, seq", "one SQL expression"),
        ("1); drop table x; select (1", "one SQL expression"),
        ("sum(qty)", "one value from one row"),
        ("row_number() over ()", "window function"),
        ("unnest([1, 2])", "unnest"),
        ("(select content from read_text('ismstream.yaml'))", "disabled"),
    ],
)
def test_an_expression_that_cannot_work_says_where_it_stands(route, expression, message):
    with pytest.raises(Misconfigured, match=message):
        route({"s": {"columns": {"x": expression}}}, dialect="sqlite")


def test_an_error_in_one_row_names_its_serial(route):
    with pytest.raises(BadRow, match=r"serial 2, sink s: .*'us'"):
        route({"s": {"where": "region <> 'eu'", "columns": {"x": "region::integer"}}}, dialect="sqlite")
