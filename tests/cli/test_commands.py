"""`init`, `check` and `status`."""

import json

import pytest

from ismstream.runtime.broker import free_port
from ismstream.runtime.checks import check_project


def results(rig, level):
    return "\n".join(result.text for result in check_project(rig.project) if result.level == level)


def test_init_with_two_urls_writes_a_project_that_runs(rig, scratch):
    source, target = scratch("postgresql").make_orders(25), scratch("mysql")
    source.run("create table notes (body text)")
    assert "left out notes" in rig.cli("init", source.url, target.url)
    assert "exists already" in rig.cli("init", status=2)
    rig.systems(source=source, target=target)  # Only to use the tests' broker.
    assert "guard: exact" in rig.cli("check")
    rig.deliver()
    assert target.orders() == source.orders()


def test_check_and_status_change_nothing(local_rig):
    local_rig.cli("init")
    before = sorted(local_rig.folder.rglob("*"))
    assert "will be created" in local_rig.cli("check")
    [service] = json.loads(local_rig.cli("status", "--json"))["services"]
    assert (service["state"], service["serial"], service["lag_rows"]) == ("new", None, None)
    assert "has never run" in local_rig.cli("task", "resume", "orders", status=2)
    assert "The services in topics/ are: orders" in local_rig.cli("run", "--service", "order", status=2)
    assert sorted(local_rig.folder.rglob("*")) == before


def test_a_folder_without_a_project_is_a_wrong_call(local_rig):
    assert "ismstream init" in local_rig.cli("status", status=2)


def test_check_warns_about_the_serial(direct, db, scratch):
    db.run("create table orders (seq integer)", "insert into orders values (1), (2), (null)")
    run = direct(db, sinks={"copy": {"create": True}}, source={"reset": "max_serial"})
    run.drain()
    db.run("delete from orders where seq = 2")
    warnings = results(run.rig, "warning")
    for text in ("has no index", "NULL in seq", "below the checkpoint", "serial 1000000000 is an end marker"):
        assert text in warnings
    db.run(warnings.partition("Run: ")[2].partition("\n")[0])
    assert "has no index" not in results(run.rig, "warning")
    assert results(run.rig, "error") == ""


@pytest.mark.parametrize(
    ("sink", "expected"),
    [
        ({"table": "missing"}, "`create: true`"),
        ({}, "has no column region"),
        ({"columns": {"seq": "seq"}}, "copy.needed is NOT NULL"),
        ({"where": "regoin = 'eu'"}, "regoin"),
    ],
)
def test_check_finds_what_would_stop_a_sink(local_rig, db, scratch, sink, expected):
    db.run("create table copy (seq integer, needed integer not null)")
    local_rig.systems(source=scratch().make_orders(), target=db)
    local_rig.service(sinks={"copy": sink})
    assert expected in results(local_rig, "error")


def test_a_refused_sign_in_and_a_closed_port_show_no_password(local_rig, server_db):
    refused = server_db.url_at(server_db.server.port, "nobody:hunter2")
    local_rig.systems(source=refused, target={"url": server_db.url_at(free_port()), "password": "hunter2"})
    local_rig.service()
    output = local_rig.cli("check", status=1)
    assert "Check the system's URL and password" in output and "Connection refused" in output
    assert "hunter2" not in output
