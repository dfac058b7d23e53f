from ismstream.model.faults import Point


def test_a_sink_that_is_behind_commits_several_blocks_and_still_stops_at_the_right_one(rig, scratch):
    source, first, second = (
        scratch().make_orders(40_000),
        scratch("postgresql").make_copy(),
        scratch("mysql").make_copy(),
    )
    first.run("alter table copy add constraint picky check (seq <> 33333)")
    rig.systems(source=source, target=first, second=second)
    some = {
        "system": "second",
        "where": "region = 'eu' or seq between 5001 and 6000",
        "columns": {"seq": "seq", "qty": "qty + 1"},
    }
    rig.service(sinks={"copy": {}, "some": some})
    rig.arm(Point.RENDERED, "delay 0.5")
    rig.arm(Point.DECIDED, "kill 2")
    rig.start()
    rig.fired(Point.DECIDED)
    assert rig.reaches("failed")["error"].startswith("block 34: serial 33333")
    assert first.count("copy") == 33_000
    assert first.column("select count(distinct xmin::text) from copy")[0] < 33
    first.run("alter table copy drop constraint picky")
    rig.operate(lambda operator: operator.resume())
    rig.applied(40_000)
    assert first.copied() == source.orders()
    wanted = [(seq, qty + 1) for seq, region, _, qty in source.orders() if region == "eu" or 5000 < seq <= 6000]
    assert second.run("select seq, qty from copy order by arrival") == wanted
