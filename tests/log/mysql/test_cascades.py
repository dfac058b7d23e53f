"""Rows that foreign keys delete or update, which the log leaves out."""

import os
import random
from contextlib import closing, suppress

import pymysql
import pytest

from ismstream.model.errors import Misconfigured, Superseded
from tests.log.follower import contents

BOTH = "on delete cascade on update cascade"
SHOP = (
    "create table customers (id int primary key, n int)",
    f"create table orders (customer int, id int, n int, primary key (customer, id), "
    f"constraint of_customer foreign key (customer) references customers (id) {BOTH})",
    f"create table items (id int primary key, customer int, ord int, n int, "
    f"foreign key (customer, ord) references orders (customer, id) {BOTH})",
    "create table notes (item int, n int, "
    "foreign key (item) references items (id) on delete set null on update set null)",
    "create table tree (id int primary key, up int, customer int, n int, "
    "foreign key (up) references tree (id) on delete cascade, "
    "foreign key (customer) references customers (id) on delete cascade on update set null)",
)
TABLES = ("customers", "orders", "items", "notes", "tree")
ROWS = (
    "insert into customers values (1, 0), (2, 0), (3, 0)",
    "insert into orders select id, k, 0 from customers, (select 1 k union select 2) two",
    "insert into items select customer * 10 + id, customer, id, 0 from orders",
    "insert into notes select id, 0 from items",
    "insert into tree values (5, null, 1, 0), (4, 5, 2, 0), (3, 4, null, 0), (2, 3, null, 0), (1, null, 3, 0)",
)


@pytest.mark.parametrize("target", ["postgresql", "mysql8", "sqlite"])
def test_each_action_reaches_the_end_of_its_chain(mirrored, target):
    service = mirrored(*SHOP, *ROWS, target=target)
    service.after("update customers set id = 7 where id = 2", "update items set id = 99 where id = 31", tables=TABLES)
    service.after("delete from customers where id = 1", tables=TABLES)
    assert [service.target.count(table) for table in TABLES] == [2, 4, 4, 6, 1]
    service.after("set foreign_key_checks = 0", "delete from customers", tables=TABLES)
    assert service.target.count("items") == 4


@pytest.mark.parametrize("user", ["postgres", "plain"])
def test_the_target_may_have_the_same_foreign_keys(origin, scratch, follow, user):
    origin.run(*SHOP[:4], *ROWS[:4])
    (target := scratch("postgresql")).run(*SHOP[:4])
    if user == "plain":  # It cannot keep them from acting.
        target.run(f"create role {target.name} login", f"grant all on schema public to {target.name}")
        target.run(f"grant all on all tables in schema public to {target.name}")
        target.url = target.url_at(target.server.port, target.name)
    (service := follow(origin, target, sinks={"copy": {}})).copy()
    again = "insert into customers values (1, 1)", "insert into orders values (1, 1, 1)"
    service.after(
        "delete from customers where id = 1", *again, "update customers set id = 8 where id = 2", tables=TABLES[:4]
    )


def test_texts_match_as_the_source_matches_them(mirrored):
    service = mirrored(
        "create table p (code varchar(5) collate utf8mb4_general_ci primary key)",
        f"create table c (id int primary key, code varchar(5) collate utf8mb4_general_ci, "
        f"foreign key (code) references p (code) {BOTH})",
        "insert into p values ('ab'), ('cd')",
        "insert into c values (1, 'AB'), (2, 'ab '), (3, 'Cd')",
    )
    service.after("delete from p where code = 'ab'", "update p set code = 'CD'", tables="pc")


def test_they_follow_the_sinks_own_names_and_filters(mirrored, origin):
    own = {
        "customers": {"where": "n > 0"},
        "orders": {"table": "o", "columns": {"buyer": "customer", "no": "id", "twice": "n * 2"}},
        "items": {"where": "id % 2 = 1"},
    }
    service = mirrored(*SHOP[:3], *ROWS[:3], sinks={"copy": {"create": True, "tables": own}})
    service.after("delete from customers where id = 1", "update customers set id = 9 where id = 2", tables=())
    assert service.target.run("select buyer, no from o order by 1, 2") == [(3, 1), (3, 2), (9, 1), (9, 2)]
    assert service.target.run("select id, customer from items order by 1") == [(21, 9), (31, 3)]
    assert service.target.count("pg_indexes where tablename = 'items'") == 2


@pytest.mark.parametrize(
    ("service", "refused", "why"),
    [
        ({"source": {"exclude": "customers"}}, "orders items", "customers is not followed"),
        ({"sinks": {"copy": {"create": True, "operation": "insert"}}}, "orders items", "writes a history of orders"),
        (
            {"sinks": {"copy": {"system": "lake", "file": "#TABLE_NAME##JOB_ORDER#.csv"}}},
            "orders items",
            "writes a file",
        ),
        ({"orders": {"where": "n = 0"}}, "items", "takes only some rows of orders, through which they pass"),
        ({"items": {"columns": {"id": "id"}}}, "items", "has no plain copy of the column customer"),
        ({"items": {"where": "customer < 5"}}, "items", "computes with the column customer"),
    ],
)
@pytest.mark.parametrize("origin", ["mysql"], indirect=True)
def test_a_table_that_would_miss_them_is_refused_until_that_is_accepted(
    origin, scratch, follow, place, service, refused, why
):
    origin.run(*SHOP[:3], *ROWS[:3])
    service = (
        service if service.keys() & {"source", "sinks"} else {"sinks": {"copy": {"create": True, "tables": service}}}
    )
    made = follow(origin, scratch(), {"lake": place()}, **service)
    errors = [text for _, notes in made.source.check(None) for level, text in notes if level == "error"]
    assert [error.split("`")[3] for error in errors] == refused.split()
    with pytest.raises(Misconfigured, match=f"{why}.*accept_missed_cascades"):
        made.copy()
    made.rig.log_service(
        **service | {"source": {**service.get("source", {}), "accept_missed_cascades": refused.split()}}
    )
    made.restart()
    made.copy()
    made.after("delete from customers", tables=())
    assert len(made.changes("items")) == 6


def test_a_foreign_key_counts_only_while_it_is_there(mirrored):
    service = mirrored(*SHOP[:2], *ROWS[:2])
    service.after(
        "alter table customers rename column id to no",
        "delete from customers where no = 1",
        "alter table orders drop foreign key of_customer",
        "delete from customers where no = 2",
        tables=TABLES[:2],
    )
    assert len(service.changes("orders")) == 6
    service.after(
        "delete from orders where customer = 2",
        "alter table orders add foreign key (customer) references customers (no) on delete cascade",
        "delete from customers",
        tables=TABLES[:2],
    )


@pytest.mark.parametrize(
    "statements",
    [
        ["rename table customers to away", "delete from away where id = 1", "rename table away to customers"],
        [
            "alter table orders drop foreign key of_customer",
            f"alter table orders add foreign key (customer) references customers (id) {BOTH}",
            "delete from customers where id = 1",
        ],
    ],
)
def test_what_may_have_passed_unseen_is_loaded_anew_to_the_end_of_the_chain(mirrored, statements):
    mirrored(*SHOP[:3], *ROWS[:3]).after(*statements, tables=TABLES[:3])


def test_a_foreign_key_may_be_older_than_its_parent_and_spell_it_otherwise(mirrored):
    early = "set foreign_key_checks = 0", SHOP[1].replace("customers (id)", "customers (ID)")
    service = mirrored(*early, SHOP[0], SHOP[2], *ROWS[:3])
    service.after("delete from customers where id = 1", tables=TABLES[:3])
    assert len(service.changes("orders")) == 6


@pytest.mark.parametrize("origin", ["mysql8"], indirect=True)
def test_a_widened_foreign_key_has_room_for_its_first_cascade(mirrored):
    service = mirrored(
        "create table p (k varchar(5) primary key)",
        f"create table c (id int primary key, k varchar(5), foreign key (k) references p (k) {BOTH})",
        "insert into p values ('a')",
        "insert into c values (1, 'a')",
    )
    widening = (f"alter table {table} modify k varchar(20)" for table in "pc")
    service.after(
        "set foreign_key_checks = 0",
        *widening,
        "set foreign_key_checks = 1",
        "update p set k = 'much longer'",
        tables="pc",
    )


def test_a_virtual_column_cannot_follow_a_cascade(mirrored):
    child = "create table c (p int, orphan int as (p is null) virtual, "
    child += "foreign key (p) references customers (id) on delete set null)"
    with pytest.raises(Misconfigured, match="the virtual column orphan is computed from them"):
        mirrored(SHOP[0], child)


class Application:
    def __init__(self, origin, seed):
        self.random, self.origin, self.names = random.Random(seed), origin, (f"c{at}" for at in range(10**6))
        self.history = []
        origin.run(*SHOP, *ROWS)

    def change(self):
        pick, table = self.random.randrange, self.random.choice(TABLES)
        some = f"order by rand({pick(99)}) limit {pick(1, 4)}"
        choices = {
            f"insert into customers (id, n) values ({pick(9)}, 0)": 4,
            f"insert ignore into orders (customer, id, n) select id, {pick(3)}, 0 from customers {some}": 6,
            f"insert ignore into items (id, customer, ord) select {pick(40)} + id, customer, id from orders {some}": 6,
            f"insert into notes (item, n) select id, {pick(2)} from items {some}": 4,
            f"insert into tree (id, up, customer) values ({pick(12)}, {pick(12)}, {pick(9)})": 6,
            f"insert into tree (id, customer) values ({pick(12)}, {pick(9)})": 3,
            f"update tree set up = {pick(12)} {some}": 3,
            f"update {table} set n = {pick(3)} {some}": 4,
            f"update {table} set id = {pick(12)} order by rand({pick(99)}) limit 1": 5,
            f"delete from {table} order by rand({pick(99)}) limit {pick(1, 3)}": 3,
            f"replace into customers (id, n) values ({pick(9)}, 1)": 0.5,
        }
        return self.random.choices(list(choices), list(choices.values()))[0]

    def ddl(self):
        table, new = self.random.choice(TABLES), next(self.names)
        extra = [name for name, *_ in self.origin.run(f"show columns from {table}") if name[1:].isdigit()]
        old, other = self.random.choices(extra or ["none"], k=2)
        return self.random.choice(
            [
                f"alter table {table} add {new} int",
                f"alter table {table} add {new} int default 4 first",
                f"alter table {table} rename column {old} to {new}",
                f"alter table {table} drop {old}, rename column {other} to {old}",
                f"alter table {table} drop {old}",
                f"alter table {table} modify {old} bigint not null",
                f"update {table} set {old} = n + 1",
                "truncate notes",
            ]
        )

    def transaction(self):
        with closing(self.origin.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute("set lock_wait_timeout = 1")
            is_ddl = self.random.random() < 0.15
            changes = (self.change() for _ in range(self.random.randrange(1, 14)))
            ending = "rollback" if self.random.random() < 0.1 else "commit"
            for statement in [self.ddl()] if is_ddl else ["begin", *changes, ending]:
                with suppress(pymysql.Error):
                    cursor.execute(statement)
                    self.history += [statement] * is_ddl


CASES = [("mysql", "postgresql"), ("mysql8", "mysql"), ("mysql8", "postgresql"), ("mysql", "sqlite")]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ISMSTREAM_SEEDS", len(CASES)))))
def test_random_transactions_and_schema_changes_end_with_equal_tables(scratch, follow, seed):
    origin, target = map(scratch, CASES[seed % len(CASES)])
    application, service = Application(origin, seed), follow(origin, target, source={"fetch_count": 4})
    for _ in range(5):
        for _ in range(14):
            application.transaction()
            try:
                if (luck := application.random.random()) < 0.15:
                    service.restart()
                elif luck < 0.8:
                    service.source.is_awaited = False
                    service.poll()
            except Superseded:
                service.restart()
        service.restart()
        service.copy()
        for table in TABLES:
            assert contents(target, table) == contents(origin, table), (table, application.history)
