"""Each reset, end to end under kills, and its rules step by step."""

from datetime import date
from itertools import pairwise

import pytest

from ismstream.model.errors import Diverged, NoSuchTable
from ismstream.model.faults import Point
from tests.direct import Dial
from tests.servers import until

DAYS = ("20240131", "20240201", "20240202")
SEOUL = {"timezone": "Asia/Seoul"}
RESETS = {
    "system_date": {"when": "system_date", "grace": "0s"},
    "business_date": {"when": "business_date", "query": "select day from calendar", "grace": "0s"},
    "max_serial": {"when": "max_serial", "max_serial": 4},
    "final_value": {"when": "max_serial", "query": "select final from closings where day = '#DATE#'"},
    "end_marker": {"when": "end_marker", "field": "kind", "value": "END"},
}


def daily(db):
    db.run(
        "create table orders (day char(8), seq integer, kind varchar(5))",
        "create table calendar (day char(8))",
        "create table closings (day char(8), final integer)",
        f"insert into calendar values ('{DAYS[0]}')",
    )
    return db


def row(day, seq, kind="data", table="orders"):
    return f"insert into {table} values ('{day}', {seq}, '{kind}')"


def delivered(run):
    return [
        (block.date.strftime("%Y%m%d"), seq)
        for block, serials in zip([b for b in run.blocks if b.body], run.read(), strict=True)
        for seq in serials
    ]


@pytest.mark.parametrize(("when", "dialect"), [*((when, "postgresql") for when in RESETS), ("system_date", "mysql")])
def test_a_reset_with_kills_around_it_and_a_row_that_commits_after_midnight(rig, scratch, when, dialect):
    source, target = daily(scratch(dialect)), scratch()
    rig.systems(source=source, target=target)
    query = "select * from orders where day = '#DATE#' and seq > #STARTSEQ#"
    guard = {"hold": "1h", "recheck": "0s"}
    rig.service(
        source={"query": query, "reset": RESETS[when], "guard": guard, **SEOUL},
        sinks={"copy": {"table": "copy_{yyyyMMdd}", "create": True}},
    )
    rig.set_clock("2024-01-31T23:50+09:00")
    rig.start()
    for (day, following), point in zip(pairwise(DAYS), (Point.BEFORE_RESET, Point.AFTER_RESET), strict=True):
        source.run(row(day, 1), row(day, 2))
        until(lambda d=day: (rig.status()["date"], rig.status()["serial"]) == (d, 2))
        late = source.begin(row(day, 3))
        rig.arm(point)
        rig.set_clock(f"{date.fromisoformat(following)}T00:00:30+09:00")
        source.run(f"update calendar set day = '{following}'", f"insert into closings values ('{day}', 3)")
        if when in ("max_serial", "end_marker"):
            source.run(row(day, 4, "END"))
        if when != "final_value":
            until(lambda: rig.status()["waiting"])
        assert rig.status()["date"] == day
        late.execute("commit")
        rig.fired(point)
        until(lambda d=following: rig.status()["date"] == d)
    source.run(row(DAYS[2], 1))
    rig.applied(1)
    for day, serials in zip(DAYS, ([1, 2, 3], [1, 2, 3], [1]), strict=True):
        assert target.run(f"select day, seq from copy_{day} order by rowid") == [(day, seq) for seq in serials]
    assert rig.status()["end_markers"] == (2 if when in ("max_serial", "end_marker") else 0)


def test_after_a_stop_of_three_days_each_day_is_read_in_turn(direct, db):
    clock = Dial("2024-01-31T12:00+09:00")
    run = direct(daily(db), clock=clock, source={"date_column": "day", "reset": "system_date", **SEOUL})
    rows = [("20240131", 1), ("20240131", 2), ("20240201", 1), ("20240203", 1), ("20240203", 2)]
    db.run(*(row(*one) for one in reversed(rows)))
    clock.set("2024-02-03T00:30+09:00")  # In UTC it is still the 2nd.
    run.restart(), run.drain()
    assert delivered(run) == rows
    assert [block.date.day for block in run.blocks if block.end_reached] == [31, 1, 2]


def test_the_old_day_stays_open_for_the_grace_time_and_is_watched_after_it(direct, db):
    clock = Dial("2024-01-31T23:59:59Z")
    run = direct(daily(db), clock=clock, source={"date_column": "day", "timezone": "utc"})
    clock.now += 5
    db.run(row(DAYS[1], 1))
    assert "grace" in run.drain().waiting
    db.run(row(DAYS[0], 1))
    clock.now += 10
    run.drain()
    db.run(row(DAYS[0], 2))
    clock.now += 600
    run.drain(), run.restart(), run.drain()
    assert delivered(run) == [(DAYS[0], 1), (DAYS[1], 1), (DAYS[0], 2)]
    assert run.task.source.late_rows == 1


def test_a_writer_that_is_open_at_midnight_holds_the_reset(direct, db):
    clock = Dial("2024-01-31T23:00Z")
    run = direct(daily(db), clock=clock, source={"date_column": "day", "timezone": "UTC"})
    late = db.begin(row(DAYS[0], 1))
    clock.now += 7200
    assert "before the period of 2024-01-31 ends" in run.drain().waiting
    late.execute("commit")
    run.drain()
    assert (delivered(run), run.task.source.late_rows, run.task.position.date) == ([(DAYS[0], 1)], 0, date(2024, 2, 1))


@pytest.mark.parametrize(
    "read",
    [
        {"table": "orders_{yyyyMMdd}"},
        {"table": "{yyyyMMdd}", "query": "select * from orders_#TABLE_NAME#"},
        {"table_handler": "names:of"},
    ],
)
def test_a_dated_table_is_waited_for_until_a_later_one_has_rows(direct, db, read):
    def make(day):
        db.run(
            f"create table orders_{day} (day char(8), seq integer, kind varchar(5))", row(day, 1, table=f"orders_{day}")
        )

    clock = Dial("2024-01-31T12:00Z")
    names = "def of(period):\n    return f'orders_{period.date:%Y%m%d}'\n"
    run = direct(db, clock=clock, source={**read, "reset": "system_date", "timezone": "UTC"}, modules={"names": names})
    waiting = run.drain()
    assert "20240131, which does not exist yet" in waiting.waiting and not waiting.held
    make(DAYS[0])
    clock.set("2024-02-02T12:00Z")
    assert "20240201, which does not exist yet" in run.drain().waiting
    make(DAYS[2])
    run.drain()
    assert delivered(run) == [(DAYS[0], 1), (DAYS[2], 1)]


def test_a_monthly_table_is_not_read_again_on_each_day(direct, db):
    db.run("create table orders_202402 (day char(8), seq integer, kind varchar(5))", row("", 1, table="orders_202402"))
    clock = Dial("2024-02-01T12:00Z")
    run = direct(db, clock=clock, source={"table": "orders_{yyyyMM}", "reset": "system_date", "timezone": "UTC"})
    run.drain()
    clock.now += 86400
    db.run("update orders_202402 set kind = 'seen'")
    run.drain()
    db.run(row("", 2, table="orders_202402"))
    run.drain()
    assert delivered(run) == [("20240201", 1), ("20240202", 2)]


@pytest.mark.parametrize("when", ["system_date", "max_serial", "end_marker"])
def test_one_table_begins_again_only_when_its_old_rows_are_gone(direct, db, when):
    def fill(kind):
        db.run("begin", "delete from orders", *(row("", n, kind) for n in (1, 2, 3)), row("", 4, "END"), "commit")

    clock = Dial("2024-01-31T12:00Z")
    run = direct(daily(db), clock=clock, source={"reset": RESETS[when], "timezone": "UTC"})
    for kind in "abc":
        fill(kind)
        run.drain()
        clock.now += 86400
        run.restart()
        assert "to be emptied" in run.drain().waiting
    marker = ["END"] if when == "system_date" else []
    assert run.read("kind") == [[kind] * 3 + marker for kind in "abc"]


def test_rows_that_were_updated_during_the_day_do_not_pass_for_new_ones(direct, db):
    clock = Dial("2024-01-31T12:00Z")
    run = direct(daily(db), clock=clock, source={"reset": "system_date", "timezone": "UTC"})
    db.run(row("", 1), row("", 2))
    entry = run.poll().entry
    db.run("update orders set kind = 'done'")
    run.drain()
    clock.now += 86400
    run.restart()
    assert "to be emptied" in run.drain().waiting
    assert run.serials() == [1, 2]

    db.run("delete from orders", row("", 1, "new"))
    run.drain()
    with pytest.raises(Diverged, match="emptied since"):
        run.recorder.reread(entry, accept=True)


def test_another_missing_table_is_not_waited_for_as_the_dated_one(direct, db):
    db.run("create table orders_20240131 (seq integer)")
    source = {"table": "orders_{yyyyMMdd}", "start_date": DAYS[0], "reset": RESETS["final_value"]}
    with pytest.raises(NoSuchTable, match="closings"):
        direct(db, source=source).poll()


def test_a_table_that_was_emptied_before_the_reset_was_seen_is_read_from_its_start(direct, db):
    clock = Dial("2024-01-31T12:00Z")
    run = direct(daily(db), clock=clock, source={"reset": "system_date", "timezone": "UTC"})
    db.run(row("", 1, "old"))
    run.drain()
    clock.now += 86400
    db.run("delete from orders", row("", 1, "new"), row("", 2, "new"))
    run.drain()
    assert run.read("kind") == [["old"], ["new", "new"]]


@pytest.mark.parametrize("when", ["max_serial", "end_marker"])
@pytest.mark.parametrize(("send_final", "expected"), [(False, [1, 2, 3, 5]), (True, [1, 2, 3, 4, 5])])
def test_the_marker_is_delivered_on_request_and_a_row_after_it_always(direct, db, when, send_final, expected):
    daily(db).run(*(row(DAYS[0], n, "END" if n == 4 else "data") for n in range(1, 6)), row(DAYS[1], 1))
    reset = {**RESETS[when], "send_final": send_final}
    run = direct(db, source={"date_column": "day", "start_date": DAYS[0], "reset": reset})
    run.drain()
    assert delivered(run) == [*((DAYS[0], seq) for seq in expected), (DAYS[1], 1)]
    entry = run.state.ledger.get(run.task.id, 1)
    assert run.recorder.reread(entry)[0] == entry


def test_a_day_without_rows_needs_no_marker_and_one_with_rows_does(direct, db):
    daily(db).run(row(DAYS[1], 1), row(DAYS[2], 1))
    run = direct(db, source={"date_column": "day", "start_date": DAYS[0], "reset": RESETS["end_marker"]})
    assert "although a later day has rows" in run.drain().waiting
    db.run(row(DAYS[1], 2, "END"))
    run.drain()
    assert delivered(run) == [(DAYS[1], 1), (DAYS[2], 1)]


def test_a_day_that_looks_empty_is_not_passed_while_its_first_row_is_open(direct, server_db):
    daily(server_db).run(row(DAYS[1], 1))
    late = server_db.begin(row(DAYS[0], 1))
    run = direct(server_db, source={"date_column": "day", "start_date": DAYS[0], "reset": RESETS["end_marker"]})
    assert run.drain().held
    late.execute("commit")
    run.drain()
    assert (delivered(run), run.task.source.late_rows) == ([(DAYS[0], 1)], 0)


def test_handlers_give_the_business_date_and_the_final_serial(direct, scratch, tmp_path):
    source, answer = daily(scratch()), tmp_path / "answer"
    source.run(row(DAYS[0], 1), row(DAYS[0], 2), row(DAYS[1], 1))
    modules = {
        "office": f"import pathlib\ndef ask(period):\n    return pathlib.Path({str(answer)!r}).read_text() or None\n"
    }
    for when, before, after in (("business_date", "2024-01-31", "20240201"), ("max_serial", "", "2")):
        answer.write_text(before)
        reset = {"when": when, "handler": "office:ask", "grace": "0s"}
        run = direct(source, source={"date_column": "day", "start_date": DAYS[0], "reset": reset}, modules=modules)
        run.drain()
        assert delivered(run) == [(DAYS[0], 1), (DAYS[0], 2)]
        answer.write_text(after)
        run.drain()
        assert delivered(run)[2:] == [(DAYS[1], 1)]


def test_a_date_column_of_type_date_is_matched_by_its_format(direct, db):
    db.run(
        "create table orders (day date, seq integer)", "insert into orders values ('2024-01-31', 1), ('2024-02-01', 1)"
    )
    source = {"date_column": "day", "date_format": "yyyy-MM-dd", "start_date": "2024-01-31", "timezone": "UTC"}
    run = direct(db, clock=Dial("2024-02-01T12:00Z"), source=source)
    run.drain()
    assert delivered(run) == [(DAYS[0], 1), (DAYS[1], 1)]


def test_a_date_without_the_day_delivers_its_month_once(direct, scratch):
    source, clock = daily(scratch("sqlite")), Dial("2024-01-30T12:00Z")
    settings = {"date_column": "day", "date_format": "yyyyMM", "timezone": "UTC"}
    run = direct(source, scratch(), clock=clock, source=settings, sinks={"copy": {"create": True}})
    for rows in ([row("202401", 1), row("202401", 2)], [row("202401", 3)], [row("202402", 1)], []):
        source.run(*rows)
        run.copy()
        clock.now += 86400
    assert run.serials() == [1, 2, 3, 1]
    assert (run.verify().rows, run.verify().has_failed) == (4, False)


def test_updates_before_the_marker_do_not_repeat_a_monthly_table(direct, scratch):
    (source := scratch("sqlite")).run("create table o_202401 (day char(8), seq integer, kind varchar(5))")
    settings = {"table": "o_{yyyyMM}", "reset": RESETS["end_marker"], "timezone": "UTC"}
    run = direct(source, scratch(), clock=Dial("2024-01-10T12:00Z"), source=settings)
    for statements in (
        [row("", seq, table="o_202401") for seq in (1, 2, 3)],
        ["update o_202401 set kind = 'done'"],
        [row("", 4, "END", "o_202401")],
    ):
        source.run(*statements)
        run.drain()
    assert run.serials() == [1, 2, 3]


def test_a_dated_table_is_numbered_to_its_end_and_after_it(direct, scratch, db):
    db.run(*(f"create table n_{day} (id integer primary key, seq bigint, day varchar(10))" for day in DAYS))
    settings = {"table": "n_{yyyyMMdd}", "auto_serial": True, "date_column": "day", "timezone": "UTC"}
    run = direct(db, scratch(), clock=(clock := Dial("2024-01-31T12:00Z")), source=settings)
    for seconds, rows in [(0, {0: 1}), (2 * 86400, {0: 2, 1: 3, 2: 4}), (400, {0: 5})]:
        db.run(*(f"insert into n_{DAYS[at]} (id) values ({id_})" for at, id_ in rows.items()))
        clock.now += seconds
        run.restart()
        run.drain()
    assert [id_ for block in run.read("id") for id_ in block] == [1, 2, 3, 4, 5]
    assert delivered(run) == [(DAYS[0], 1), (DAYS[0], 2), (DAYS[1], 1), (DAYS[2], 1), (DAYS[0], 3)]


def test_a_month_with_one_marker_is_followed_by_the_next(direct, scratch):
    (source := daily(scratch("sqlite"))).run(row("202401", 1), row("202401", 2, "END"), row("202402", 1))
    source.run("create index by_day on orders (day, seq)")
    settings = {"date_column": "day", "date_format": "yyyyMM", "start_date": "2024-01-01", "timezone": "UTC"}
    clock, sinks = Dial("2024-02-10T12:00Z"), {"copy": {"create": True}}
    run = direct(source, scratch(), clock=clock, source=settings | {"reset": RESETS["end_marker"]}, sinks=sinks)
    run.copy()
    assert delivered(run) == [("20240101", 1), ("20240201", 1)]
    assert run.source.remaining(run.task.position).rows == 0
