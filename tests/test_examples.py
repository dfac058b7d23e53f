"""The packages in examples/, installed by their entry points, in a real run."""

import json
from pathlib import Path

import duckdb
import pytest

from ismstream.model.faults import Point
from tests.rig import write_yaml

OPTIONS = {"file": "log", "orders": "id int64, region string", "lines": "line int64, id int64"}


def append(rig, *changes):
    with (rig.folder / "log").open("a") as file:
        file.writelines(json.dumps({"table": table, "op": op, "row": row}) + "\n" for table, op, row in changes)


def follow(rig, target, **sinks):
    rig.systems(target=target)
    source = {"follow": "jsonl", "options": OPTIONS, "fetch_count": 3, "interval": "50ms"}
    write_yaml(rig.folder / "topics/orders.yaml", {"source": source, "sinks": sinks})


def mirror(table, *columns):
    return {
        "system": "target",
        "table": table,
        "create": True,
        "key": columns[0],
        "where": f"\"#table\" = '{table}'",
        "columns": {name: name for name in columns},
        "operation": {"column": "#operation"},
    }


def test_each_is_short():
    sizes = [len(file.read_text().splitlines()) for file in Path(__file__).parents[1].glob("examples/*/*.py")]
    assert len(sizes) == 2 and max(sizes) < 100


def test_changes_to_two_tables_arrive_once_across_a_kill(rig, scratch):
    follow(
        rig,
        target := scratch("postgresql"),
        orders=mirror("orders", "id", "region"),
        lines=mirror("lines", "line", "id"),
    )
    for number in range(1, 6):
        append(
            rig,
            ("orders", "insert", {"id": number, "region": "eu"}),
            ("lines", "insert", {"line": number, "id": number}),
        )
    append(rig, ("orders", "update", {"id": 2, "region": "us"}), ("lines", "delete", {"line": 3}))
    assert "jsonl has orders, lines; next changes: 3" in rig.cli("check")
    assert "eu" in rig.cli("preview", "orders", "--sink", "orders")
    rig.arm(Point.AFTER_LEDGER, "kill 2")
    rig.deliver()
    rig.fired(Point.AFTER_LEDGER)
    assert target.column("select region from orders order by id") == ["eu", "us", "eu", "eu", "eu"]
    assert target.column("select line from lines order by 1") == [1, 2, 4, 5]
    assert rig.status()["serial"] == 12
    assert "#operation" in rig.cli("tail", "orders")
    for command in (["verify", "orders"], ["task", "reset", "orders", "--yes"]):
        assert "this one follows jsonl" in rig.cli(*command, status=2)


def test_an_update_is_not_taken_for_a_new_row(rig, scratch):
    follow(rig, scratch(), copy={"system": "target", "table": "copy", "create": True})
    append(rig, ("orders", "update", {"id": 2, "region": "us"}))
    assert "would take a change that is update for a new row" in rig.deliver(status=1)


@pytest.mark.parametrize("point", [Point.BEFORE_DECISION, Point.DECIDED])
def test_the_target_commits_together_with_a_database(rig, scratch, point):
    source, other = scratch().make_orders(50), scratch("postgresql").make_copy()
    rig.systems(source=source, target=other)
    local = {"target": "duckdb", "options": {"file": "shop.duckdb", "table": "orders"}}
    rig.service(source={"fetch_count": 10}, sinks={"copy": {}, "local": local})
    assert "the duckdb target decides" in rig.cli("check")
    rig.arm(point, "kill 2")
    rig.deliver()
    rig.fired(point)
    with duckdb.connect(rig.folder / "shop.duckdb") as connection:
        assert connection.sql("select seq from orders").fetchall() == [(seq,) for seq in range(1, 51)]
    assert other.copied() == source.orders()


@pytest.mark.parametrize(
    ("section", "known"), [({"source": {"follow": "nats"}}, "jsonl"), ({"sinks": {"a": {"target": "s3"}}}, "duckdb")]
)
def test_an_unknown_name_is_answered_with_the_installed_ones(local_rig, section, known):
    local_rig.systems(source="sqlite:///a.db", target="sqlite:///b.db")
    local_rig.service(**section)
    assert f"There are: {known}" in local_rig.cli("check", status=2)
