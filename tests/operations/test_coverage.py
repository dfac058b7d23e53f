"""`verify` vouches only for what it has compared."""

import pytest


@pytest.fixture
def ends(rig, scratch):
    source, target = scratch().make_orders(6), scratch().make_copy()
    rig.systems(source=source, target=target)
    return source, target


def test_a_service_that_has_failed_is_not_equal(rig, ends):
    ends[1].run("create trigger t before insert on copy when new.seq > 1 begin select raise(abort, 'no'); end")
    rig.service(source={"fetch_count": 1})
    rig.deliver(1)
    said = rig.cli("verify", "orders", status=1)
    assert "copy: 5 rows are absent; no difference in 1 row up to serial 1" in said
    assert "the service has stopped" in said
    assert "equal" not in said


def test_rows_that_are_left_out_by_choice_are_counted_and_no_fault(rig, ends):
    rig.service(source={"start_after": 2}, sinks={"copy": {"where": "seq <> 4"}})
    rig.deliver()
    said = rig.cli("verify", "orders")
    assert "copy: equal; 3 rows" in said
    assert "not covered: 2 source rows up to serial 2" in said
    assert "not covered: 1 source rows that the sink's `where`" in said
    ends[0].add_orders(2)
    assert "not covered: 2 source rows not delivered yet" in rig.cli("verify", "orders", status=1)


def test_rows_without_a_serial_are_absent(direct, scratch):
    source = scratch()
    source.run("create table orders (seq integer)", "insert into orders values (1), (null)")
    run = direct(source, scratch(), sinks={"copy": {"create": True}})
    run.copy()
    assert (run.verify().absent, run.verify().differs) == (1, False)


def test_a_column_that_is_not_compared_is_not_called_equal(rig, ends):
    rig.service(sinks={"copy": {"columns": {"seq": "seq", "region": "uuid()::text"}}})
    rig.deliver()
    said = rig.cli("verify", "orders")
    assert "the same apart from region" in said
    assert "equal" not in said
