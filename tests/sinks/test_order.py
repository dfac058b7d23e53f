"""Sinks that share a database get the outcome of serial order."""

import pytest

KEYED = {"operation": {"column": "op"}, "key": ["id"]}
SINKS = {
    "parents": {"table": "parents", "where": "kind = 'p'", "columns": {"id": "id"}, **KEYED},
    "children": {"table": "children", "where": "kind = 'c'", "columns": {"id": "id", "parent": "parent"}, **KEYED},
}


def changes(scratch, *rows):
    source = scratch()
    source.run("create table orders (seq integer primary key, op text, kind text, id integer, parent integer)")
    source.insert("orders", rows, "op, kind, id, parent")
    return source


@pytest.mark.parametrize("rollback", ["all", "failed_rows"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rule", ["", "on delete cascade"])
def test_a_child_and_its_parent(direct, scratch, server_db, rollback, order, rule):
    server_db.run(
        "create table parents (id integer primary key)",
        f"create table children (id integer primary key, parent integer, "
        f"foreign key (parent) references parents (id) {rule})",
    )
    made = [("I", "p", 1, None), ("I", "c", 7, 1), ("I", "p", 2, None), ("I", "c", 8, 2), ("D", "c", 7, 1)]
    again = [("D", "p", 1, None), ("I", "p", 3, None), ("I", "c", 9, 3), ("D", "p", 3, None), ("I", "p", 3, None)]
    source = changes(scratch, *made, *again[: None if rule else 1])
    run = direct(source, server_db, sinks=dict(list(SINKS.items())[::order]), commit={"rollback": rollback})
    run.copy()
    assert server_db.column("select id from parents order by id") == ([2, 3] if rule else [2])
    assert (server_db.run("select * from children"), run.letters()) == ([(8, 2)], [])


def test_a_bad_row_among_them_is_the_only_dead_letter(direct, scratch):
    target = scratch("postgresql")
    target.run(
        "create table parents (id int primary key)", "create table children (id int, parent int references parents)"
    )
    source = changes(
        scratch, ("I", "p", 1, None), ("I", "c", 7, 5), ("I", "c", 8, 1), ("I", "p", 2, None), ("I", "c", 9, 2)
    )
    run = direct(source, target, sinks=dict(reversed(SINKS.items())), commit={"rollback": "failed_rows"})
    run.copy()
    assert (target.column("select id from children"), [letter.serial for letter in run.letters()]) == ([8, 9], [2])


def test_two_sinks_of_one_table(direct, scratch, db):
    source = scratch().make_orders(9)
    direct(source, db.make_copy(), sinks={"odd": {"where": "seq % 2 = 1"}, "even": {"where": "seq % 2 = 0"}}).copy()
    assert db.copied() == source.orders()


def test_one_table_that_two_sinks_spell_differently(direct, scratch):
    (target := scratch("sqlite")).run("create table t (id integer primary key, parent integer)")
    source = changes(scratch, ("I", "", 1, 5), ("D", "", 1, None), ("I", "", 1, 6))
    own = {"columns": {"id": "id", "parent": "parent"}, **KEYED}
    sinks = {"a": {"table": "t", "where": "op = 'I'", **own}, "b": {"table": "main.t", "where": "op = 'D'", **own}}
    sinks["a"]["operation"] = "upsert"
    direct(source, target, sinks=sinks).copy()
    assert target.run("select * from t") == [(1, 6)]


def test_an_update_cascades_to_the_children_that_came_before_it(direct, scratch, server_db):
    server_db.run(
        "create table parents (id integer primary key, parent integer unique)",
        "create table children (id integer primary key, parent integer, "
        "foreign key (parent) references parents (parent) on update cascade)",
        "insert into parents values (1, 10)",
    )
    source = changes(scratch, ("I", "c", 7, 10), ("U", "p", 1, 11), ("U", "p", 2, 10))
    parents = SINKS["parents"] | {"columns": {"id": "id", "parent": "parent"}, "operation": "upsert"}
    direct(source, server_db, sinks=SINKS | {"parents": parents}).copy()
    assert server_db.run("select * from children") == [(7, 11)]
