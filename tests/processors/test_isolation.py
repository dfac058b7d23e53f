"""A mapping that hangs holds up its own service alone."""

import threading

import pyarrow as pa
import pytest

from ismstream.model.columns import ColumnType, make_table
from ismstream.model.expressions import Evaluator
from ismstream.worker.timeouts import call_within
from tests.servers import until

HANDLER = """
import pathlib, time
def rows(block):
    while pathlib.Path(__file__).with_name("hang").exists():
        time.sleep(0.05)
    return block
"""


def test_other_services_go_on_beside_a_handler_that_hangs(rig, scratch):
    source, target = scratch().make_orders(1).make_orders(45, "big"), scratch().make_copy()
    source.run("update big set region = hex(randomblob(1000000))")  # more than the processor keeps in memory
    rig.systems(source=source, target=target)
    (rig.folder / "slow.py").write_text(HANDLER)
    (hang := rig.folder / "hang").touch()
    sink = {"handler": "slow:rows", "create": True}
    rig.service()
    rig.service("big", {"table": "big", "fetch_count": 1}, {"copy": {**sink, "table": "big"}})
    rig.service("brief", sinks={"copy": {**sink, "table": "brief"}}, mapping_timeout="1s")
    rig.start()
    assert "not mapped it in 1 s" in rig.reaches("failed", "brief")["error"]
    until(lambda: rig.status("big")["blocks_under_way"] == 45)
    for serial in (2, 3, 4):
        source.add_orders(1)
        rig.applied(serial)
    assert rig.status("big")["serial"] is None
    hang.unlink()
    rig.operate(lambda operator: operator.resume(), "brief")
    rig.applied(4, "brief")
    rig.applied(45, "big")
    assert target.orders("big") == source.orders("big")
    assert "asking for block" not in rig.runs[0].log


def spin():
    while True:
        try:
            sum(range(1000))
        except Exception:
            continue


@pytest.mark.parametrize("is_sql", [False, True])
def test_what_has_timed_out_stops_using_the_processor(is_sql):
    evaluator = Evaluator(None)
    endless = {"x": evaluator.parse("x", "(select sum(hash(n)) from range(1000000000000000) t (n))")}
    rows = make_table([("seq", ColumnType("integer"), pa.array([1]))])
    action = (lambda: evaluator.run(rows, None, endless)) if is_sql else spin
    assert not call_within(0.2, action, evaluator.interrupt).done()
    until(lambda: all(thread.name != "mapping" for thread in threading.enumerate()), 10)
