"""`init`, `check` and `status`."""

import json
from contextlib import closing

import pytest

from ismstream.config.project import System
from ismstream.databases.pool import Database
from ismstream.model.errors import Misconfigured
from ismstream.operations.check.project import check_project
from ismstream.supervisor.broker import free_port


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
    assert target.run("show index from orders where key_name = 'PRIMARY'")[0][4] == "seq"


def test_init_keeps_a_password_variable_out_of_the_project(local_rig, scratch, monkeypatch):
    source, password = scratch("postgresql").make_orders(1), "p@ss/w:rd#1"
    target = f"mysql://app:${{LEDGER}}@127.0.0.1:{(port := free_port())}/ledger"
    assert "LEDGER is not set" in local_rig.cli("init", source.url, target, status=2)
    monkeypatch.setenv("LEDGER", password)
    local_rig.environment["LEDGER"] = password
    said = local_rig.cli("init", source.url, target)
    assert "warning: the target" in said
    assert f"port {port}" in said
    assert f"Next: ismstream -C {local_rig.folder} check" in said
    assert password not in (local_rig.folder / "ismstream.yaml").read_text()
    assert local_rig.project.settings.systems["target"].address.password == password


def test_init_warns_of_a_password_that_it_writes(local_rig, scratch):
    source = scratch("sqlite").make_orders(1)
    said = local_rig.cli("init", source.url, f"mysql://app:hunter2@127.0.0.1:{free_port()}/ledger")
    assert "holds a password" in said
    assert "hunter2" not in said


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


@pytest.mark.parametrize("server_db", ["postgresql", "mysql", "mysql8"], indirect=True)
def test_a_refused_sign_in_and_a_closed_port_show_no_password(local_rig, server_db):
    refused = server_db.url_at(server_db.server.port, "nobody:hunter2")
    local_rig.systems(source=refused, target={"url": server_db.url_at(free_port()), "password": "hunter2"})
    local_rig.service()
    output = local_rig.cli("check", status=1)
    assert "Check the system's URL and password" in output and "Connection refused" in output
    assert "hunter2" not in output


@pytest.mark.parametrize("server_db", ["mysql8"], indirect=True)
def test_an_unknown_user_gets_the_remedy_whichever_sign_in_method_mysql_offers(server_db):
    for number in range(40):
        system = System(url=server_db.url_at(server_db.server.port, f"nobody{number}:hunter2"))
        with closing(Database("source", system)) as database, pytest.raises(Misconfigured, match="URL and password"):
            database.session()
