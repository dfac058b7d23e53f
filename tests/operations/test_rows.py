"""`preview` and `tail`."""

import json


def test_preview_shows_each_sinks_rows_and_changes_nothing(local_rig, scratch):
    source, target = scratch("postgresql").make_orders(30), scratch("postgresql")
    target.run("create table copy (id integer, region varchar(2) not null)")
    local_rig.systems(source=source, target=target, new="sqlite:///new.db")
    sinks = {
        "copy": {"columns": {"id": "seq * 10", "region": "upper(region)"}, "where": "seq > 1"},
        "new": {"system": "new", "create": True, "validate": {"qty": "qty < 2"}},
        "out": {"topic": "out", "columns": {"amount": "amount"}},
    }
    local_rig.service(sinks=sinks)
    before = set(local_rig.folder.iterdir())
    copy, new, out = json.loads(local_rig.cli("preview", "orders", "-n", 3, "--json", status=1))["sinks"]
    assert [row["values"] for row in copy["rows"]] == [{"id": 20, "region": "US"}, None]
    assert "NOT NULL" in copy["rows"][1]["error"]
    assert [bool(row["error"]) for row in new["rows"]] == [False, False, True]
    assert out["rows"][2]["values"] == {"amount": "2.25"}
    text = local_rig.cli("preview", "orders", "--sink", "copy", "--after", 27, status=1)
    assert "28      insert     280  EU" in text and "serial 30 would be refused" in text
    assert "has no sink nope" in local_rig.cli("preview", "orders", "--sink", "nope", status=2)
    assert "the topic out: avro" in local_rig.cli("check")
    assert (set(local_rig.folder.iterdir()), target.count("copy")) == (before, 0)


def test_tail_prints_blocks_as_rows_and_preview_goes_on_from_the_checkpoint(local_rig, scratch):
    rig, source = local_rig, scratch().make_orders(25)
    rig.systems(source=source, target=scratch())
    rig.service(source={"fetch_count": 10}, sinks={"copy": {"create": True, "columns": {"n": "seq * 2"}}})
    assert "no topics yet" in rig.cli("tail", "orders", status=2)
    run = rig.start()
    rig.applied(25)
    lines = rig.cli("tail", "orders", "-n", 2, "--json").splitlines()
    assert [json.loads(line)["row"]["seq"] for line in lines] == list(range(11, 26))
    follower = rig.start("orders", "--sink", "copy", "--follow", command="tail")
    follower.logged("block 3, serials 21 to 25")
    source.add_orders(1)
    follower.logged("block 4, serials 26 to 26\nn\n52\n")
    follower.kill()
    run.stop()
    assert "block 4" in rig.cli("tail", "orders"), "it starts the local broker if that is not running"
    source.add_orders(1)
    assert [row["serial"] for row in json.loads(rig.cli("preview", "orders", "--json"))["sinks"][0]["rows"]] == [27]
