"""Random transactions, DDL and kills, after which every mirror equals its source."""

import os
import random
from contextlib import suppress

import psycopg
import pytest

from ismstream.model.errors import Superseded
from tests.log.follower import contents

TABLES = ("keyed", "bare", "parted")
LARGE = "(select string_agg(md5((n + {})::text), '') from generate_series(1, 300) n)"


class Application:
    def __init__(self, origin, seed):
        self.random, self.origin, self.names = random.Random(seed), origin, (f"c{at}" for at in range(10**6))
        self.history = []
        origin.run(
            "create table keyed (id int primary key, n int, body text)",
            "create table bare (id int, n int, body text); alter table bare replica identity full",
            "create table parted (id int primary key, n int, body text) partition by range (id)",
            *(
                f"create table p{at} partition of parted for values from ({at * 20}) to ({at * 20 + 20})"
                for at in range(3)
            ),
            *(f"insert into {table} select n, n, 'first' from generate_series(0, 59, 2) n" for table in TABLES),
        )

    def change(self):
        pick, table = self.random.randrange, self.random.choice(TABLES)
        body = self.random.choice([LARGE.format(pick(9)), "'small'", "null"])
        choices = {
            f"insert into {table} (id, n, body) values ({pick(60)}, {pick(3)}, {body})": 8,
            f"update {table} set n = {pick(3)} where id % 7 = {pick(7)}": 5,
            f"update {table} set body = {body} where id % 9 = {pick(9)}": 4,
            f"update {table} set id = {pick(60)} where id = {pick(60)}": 10,
            f"delete from {table} where id % 20 = {pick(20)}": 3,
            f"truncate {table}": 0.2,
        }
        return self.random.choices(list(choices), list(choices.values()))[0]

    def ddl(self, cursor):
        table, at, new = self.random.choice(TABLES), self.random.randrange(3), next(self.names)
        extra = [one.name for one in cursor.execute(f"select * from {table} limit 0").description if one.name[0] == "c"]
        old, other = self.random.choices(extra or ["none"], k=2)
        return self.random.choice(
            [
                f"alter table {table} add {new} int",
                f"alter table {table} add {new} int default {at}",
                f"alter table {table} add {new} int; update {table} set {new} = id",
                f"alter table {table} rename {old} to {new}",
                f"alter table {table} drop {old}; alter table {table} rename {other} to {old}",
                f"alter table {table} drop {old}",
                f"alter table {table} alter {old} type bigint using {old} + 1",
                f"alter table keyed replica identity {self.random.choice(['full', 'default'])}",
                f"truncate p{at}",
                f"drop table p{at}; create table p{at} partition of parted "
                f"for values from ({at * 20}) to ({at * 20 + 20})",
            ]
        )

    def transaction(self):
        with self.origin.connect() as connection, connection.transaction(force_rollback=self.random.random() < 0.1):
            connection.execute("set local lock_timeout = '50ms'")
            for _ in range(self.random.randrange(1, 12)):
                with suppress(psycopg.Error), connection.transaction():
                    is_ddl = self.random.random() < 0.06
                    connection.execute(statement := self.ddl(connection) if is_ddl else self.change())
                    self.history += [statement] * is_ddl


CASES = [
    ("postgresql", "postgresql"),
    ("postgresql18", "mysql"),
    ("postgresql18", "postgresql18"),
    ("postgresql", "sqlite"),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("ISMSTREAM_SEEDS", len(CASES)))))
def test_random_transactions_and_schema_changes_end_with_equal_tables(origins, scratch, follow, seed):
    origin, target = origins(CASES[seed % len(CASES)][0]), scratch(CASES[seed % len(CASES)][1])
    application, service = Application(origin, seed), follow(origin, target, source={"fetch_count": 12})
    for _ in range(5):
        for _ in range(12):
            application.transaction()
            try:
                if (luck := application.random.random()) < 0.12:
                    service.restart()
                elif luck < 0.7:
                    service.source.is_awaited = False
                    service.poll()
            except Superseded:
                service.restart()
        with suppress(Superseded):
            service.drain()
        service.restart()
        service.copy()
        for table in TABLES:
            assert contents(target, table) == contents(origin, table), (table, application.history)
