"""`handler`, `date_formats` and `validate`."""

from datetime import UTC, date, datetime

import pytest

from ismstream.model.errors import BadRow, Misconfigured

LENIENT = {"rollback": "failed_rows"}
IMPORTS = "import pyarrow as pa\nimport pyarrow.compute as pc\nfrom ismstream.model.errors import BadRow\n"


@pytest.fixture
def handled(direct, scratch, request):
    def go(body, commit=None, **sink):
        target, module = scratch("postgresql"), f"own{abs(hash(request.node.name))}"
        go.run = direct(
            *(scratch("postgresql").make_orders(4), target),
            sinks={"copy": {"create": True, "handler": f"{module}:go", **sink}},
            modules={module: f"{IMPORTS}def go(rows):\n    {body}\n"},
            commit=commit or {},
        )
        go.run.copy()
        return target.run("select * from copy")

    return go


def test_a_handler_runs_before_the_expressions_and_its_new_columns_get_types(handled):
    body = (
        "return pa.table({'seq': rows['seq'], 'qty': pc.multiply(rows['qty'], 10**12), "
        "'tags': [[1], [], None, [2, 3]], 'day': pa.array([0] * 4, pa.date32())})"
    )
    assert handled(body, where="qty > 1e12") == [(3, 2e12, None, date(1970, 1, 1)), (4, 3e12, [2, 3], date(1970, 1, 1))]
    assert not handled.run.verify().differs


def test_a_handler_may_drop_repeat_and_move_rows_and_they_arrive_in_serial_order(handled):
    assert handled("return rows.take([3, 0, 3])", columns={"n": "seq"}) == [(1,), (4,), (4,)]


def test_all_rows_that_a_handler_makes_of_one_are_left_out_together(handled):
    body = "return rows.take([0, 1, 1]).select(['seq']).append_column('k', pa.array([1, 2, 1]))"
    assert handled(body, LENIENT, key="k") == [(1, 1)]
    assert [letter.serial for letter in handled.run.letters()] == [2]


def test_a_row_on_which_a_handler_raises_bad_row_is_found_by_halving(handled):
    body = "if 3 in rows['seq'].to_pylist(): raise BadRow('unlucky')\n    return rows.select(['qty'])"
    assert handled(body, LENIENT) == [(0,), (1,), (3,)]
    assert [(letter.serial, letter.reason) for letter in handled.run.letters()] == [(3, "unlucky")]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return None", "returned NoneType"),
        ("return rows.select(['qty'])[:1]", "changed the number of rows and dropped seq"),
        ("return rows.set_column(0, 'seq', pc.add(rows['seq'], 1))", "changed a value of seq"),
        ("return rows.append_column('d', pa.array([1] * 4, pa.duration('s')))", "returned d as duration"),
    ],
)
def test_an_answer_that_cannot_be_used_stops_the_service(handled, body, message):
    with pytest.raises(Misconfigured, match=message):
        handled(body, LENIENT)


@pytest.fixture
def mapped(direct, scratch):
    def go(type_, literals, commit=LENIENT, **sink):
        source, target = scratch("postgresql"), scratch("postgresql")
        source.run(
            f"create table orders (seq serial, v {type_})", *(f"insert into orders (v) values ({v})" for v in literals)
        )
        run = direct(
            source, target, source={"timezone": "Asia/Seoul"}, sinks={"copy": {"create": True, **sink}}, commit=commit
        )
        run.copy()
        return target.column("select v from copy"), {letter.serial: letter.reason for letter in run.letters()}

    return go


@pytest.mark.parametrize(
    ("type_", "literal", "pattern", "expected"),
    [
        ("char(10)", "'20240229'", "yyyyMMdd", date(2024, 2, 29)),
        ("integer", "20240229", "yyyyMMdd", date(2024, 2, 29)),
        ("text", "'1 mar 2024 01:02 PM'", "d MMM yyyy hh:mm a", datetime(2024, 3, 1, 13, 2)),
        ("text", "'2024-03-01T09:00+09:00'", "yyyy-MM-dd'T'HH:mmXXX", datetime(2024, 3, 1, tzinfo=UTC)),
        ("date", "'0987-03-01'", "yyyyMMdd", "09870301"),
        ("timestamptz", "'2024-02-29 20:00:00.123+00'", "yyyyMMddHHmmssSSS", "20240301050000123"),
        ("time", "'07:08:09'", "HHmmss", "070809"),
    ],
)
def test_dates_convert_to_and_from_text(mapped, type_, literal, pattern, expected):
    assert mapped(type_, [literal, "null"], date_formats={"V": pattern}) == ([expected, None], {})


def test_a_date_is_never_guessed(mapped):
    found, reasons = mapped("text", ["'20230229'", "'2024111'", "''", "'00000000'"], date_formats={"v": "yyyyMMdd"})
    assert (found, reasons[1]) == ([], "column v: the value '20230229' is not a date in the form yyyyMMdd")
    with pytest.raises(Misconfigured, match="does not give a whole date"):
        mapped("text", ["'240229'"], date_formats={"v": "yyMMdd"})


def test_conditions_and_expressions_reject_their_rows_alone(mapped):
    sink = {"columns": {"v": "v::integer"}, "validate": {"v": "v > 0"}, "where": "seq > 1"}
    found, reasons = mapped("text", ["'x'", "'1'", "'y'", "'-1'", "null"], **sink)
    assert (found, list(reasons), reasons[4]) == ([1, None], [3, 4], "column v: the value -1 fails `v > 0`")
    with pytest.raises(BadRow, match=r"serial 2 is refused .*column v: the value -1 fails"):
        mapped("text", ["'x'", "'-1'"], commit={}, **sink)
