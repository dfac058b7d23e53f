import pytest

from ismstream.model.allowance import Allowance
from ismstream.model.errors import BadRow
from ismstream.model.faults import Point
from ismstream.producers.block_size import MOST_ROWS, WINDOW, BlockSizer
from tests.direct import Dial


def after(sizer, clock, number, rows, seconds):
    sizer.sent(number, rows)
    clock.now += seconds
    sizer.applied(number)
    return sizer.rows


def test_the_size_follows_the_sinks_pace():
    sizer = BlockSizer(1000, is_fixed=False, clock=(clock := Dial("2024-01-31")))
    assert after(sizer, clock, 1, 1000, 0.125) == 16_000
    assert after(sizer, clock, 2, 16_000, 0.125) == MOST_ROWS
    clock.now += 60
    assert after(sizer, clock, 3, 2, 0.125) == MOST_ROWS
    assert after(sizer, clock, 4, 50_000, 20) == 5000
    assert after(sizer, clock, 5, 5000, 100) == 1000


def test_a_size_that_is_set_stays():
    sizer = BlockSizer(10, is_fixed=True, clock=(clock := Dial("2024-01-31")))
    assert (after(sizer, clock, 1, 10, 0.001), sizer.window) == (10, WINDOW)


def test_the_source_is_read_further_ahead_while_the_sinks_stand_still():
    sizer = BlockSizer(1000, is_fixed=False, clock=(clock := Dial("2024-01-31")))
    clock.now += 3600
    sizer.sent(1, 5)
    assert sizer.window < 10
    clock.now += 11
    assert sizer.window == WINDOW


FOLDER = {"system": "folder"}


@pytest.mark.parametrize(
    ("service", "expected"),
    [
        ({}, True),
        ({"commit": {"rollback": "failed_rows"}}, True),
        ({"sinks": {"a": {**FOLDER, "file": "#PROC_DT#.csv", "if_exists": "append"}}}, True),
        ({"sinks": {"a": {**FOLDER, "file": "#JOB_ORDER#.csv", "if_exists": "append"}}}, False),
        ({"sinks": {"a": {}, "b": {**FOLDER, "file": "#JOB_ORDER#.csv"}}}, False),
        ({"source": {"fetch_count": 1000}}, False),
        ({"source": {"busy_interval": "1s"}}, False),
        ({"parallel": True}, False),
        ({"post_tasks": [{"command": "true"}]}, False),
    ],
)
def test_blocks_size_themselves_only_where_nothing_depends_on_their_bounds(local_rig, service, expected):
    local_rig.systems(source="sqlite:///a.db", target="sqlite:///b.db", folder="file:out")
    local_rig.service(**service)
    assert local_rig.project.services["orders"].sizes_blocks is expected


def test_a_block_stays_within_its_bytes_when_rows_turn_large(direct, scratch):
    source = scratch("postgresql").make_orders(5040)
    source.run("update orders set region = repeat(md5(seq::text), 32768) where seq > 5000")
    run = direct(source)
    run.source.limit = MOST_ROWS
    run.drain()
    assert run.serials() == list(range(1, 5041))
    assert max(block.rows().nbytes for block in run.blocks) < 8 * 2**20
    assert max(block.row_count for block in run.blocks) >= 4000


def test_a_large_block_hides_no_run_of_bad_rows(direct, scratch):
    source, target = scratch().make_orders(6000), scratch().make_copy()
    sink = {"validate": {"seq": "seq not between 3001 and 3501"}}
    run = direct(source, target, commit={"rollback": "failed_rows"}, sinks={"copy": sink})
    run.source.limit = MOST_ROWS
    with pytest.raises(BadRow, match="more than 50% of the rows are bad"):
        run.copy()
    assert [block.row_count for block in run.blocks] == [1000, 5000]


def test_the_share_holds_for_each_window():
    allowance = Allowance(0.1, 2200, 1000)
    assert all(map(allowance.take, [*range(100), *range(1000, 1100), *range(2000, 2020)]))
    assert not any(map(allowance.take, (999, 1999, 2199)))


def test_a_backlog_goes_in_large_blocks_and_arrives_once_across_a_kill(rig, scratch):
    source = scratch().make_orders(60_000)
    first, second = scratch("postgresql").make_copy(), scratch("mysql").make_copy()
    first.run("alter table copy add constraint picky check (seq <> 53333)")
    rig.systems(source=source, target=first, second=second)
    some = {"system": "second", "where": "region = 'eu' or seq < 6000", "columns": {"seq": "seq", "qty": "qty + 1"}}
    rig.service(sinks={"copy": {}, "some": some})
    rig.arm(Point.DECIDED, "kill 2")
    rig.start()
    rig.fired(Point.DECIDED)
    assert "serial 53333" in rig.reaches("failed")["error"]
    first.run("alter table copy drop constraint picky")
    rig.operate(lambda operator: operator.resume())
    rig.applied(60_000)
    assert first.copied() == source.orders()
    assert first.column("select max(n) from (select count(*) n from copy group by xmin::text) sizes")[0] > 1000
    wanted = [(seq, qty + 1) for seq, region, _, qty in source.orders() if region == "eu" or seq < 6000]
    assert second.run("select seq, qty from copy order by arrival") == wanted
