"""A database of a test's own, reached through the plain drivers and not through the product."""

import sqlite3
import uuid
from contextlib import closing, suppress

import psycopg

ORDERS = {
    "postgresql": "seq bigserial primary key, region text, amount numeric(12, 2), qty integer",
    "mysql": "seq bigint auto_increment primary key, region text, amount decimal(12, 2), qty integer",
    "sqlite": "seq integer primary key autoincrement, region text, amount decimal(12, 2), qty integer",
}
ARRIVAL = {
    "postgresql": "arrival bigserial",
    "mysql": "arrival bigint auto_increment primary key",
    "sqlite": "arrival integer primary key",
}


class Scratch:
    def __init__(self, server=None, folder=None):
        self.server = server
        self.name = f"t{uuid.uuid4().hex[:12]}"
        self.dialect = server.dialect if server else "sqlite"
        if server:
            with closing(server.connect()) as connection:
                unlogged = " strategy file_copy" * (self.dialect == "postgresql")  # Twice as fast.
                connection.cursor().execute(f"create database {self.name}{unlogged}")
            self.url = self.url_at(server.port)
        else:
            self.file = folder / f"{self.name}.db"
            self.url = f"sqlite:///{self.file}"
            self.run("pragma journal_mode = wal")

    def drop(self):
        """Only on PostgreSQL, where an empty database takes 7 MB. A prepared transaction or an active slot keeps it."""
        if self.dialect == "postgresql":
            with closing(self.server.connect()) as connection, suppress(psycopg.errors.ObjectInUse):
                connection.execute(f"drop database if exists {self.name} with (force)")

    def on_plain_path(self):
        self.run(f"alter database {self.name} set lock_timeout = '2s'")
        self.url = self.url.replace("postgresql:", "postgresql+pg8000:")
        return self

    def url_at(self, port, user=None):
        return f"{self.dialect}://{user or self.server.user}@127.0.0.1:{port}/{self.name}"

    def connect(self):
        if self.server:
            return self.server.connect(self.name)
        return sqlite3.connect(self.file, 60, isolation_level=None, check_same_thread=False)

    def run(self, *statements):
        """Returns the last statement's rows."""
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return [tuple(row) for row in cursor.fetchall()] if cursor.description else None

    def insert(self, table, rows, columns="", before=()):
        marks = ", ".join(["?" if self.dialect == "sqlite" else "%s"] * len(rows[0]))
        with closing(self.connect()) as connection:
            cursor = connection.cursor()
            for statement in (*before, "begin"):
                cursor.execute(statement)
            cursor.executemany(f"insert into {table} {columns and f'({columns})'} values ({marks})", rows)
            cursor.execute("commit")

    def begin(self, *statements):
        """An open transaction; end it with `execute("commit")`."""
        cursor = self.connect().cursor()
        for statement in ("begin", *statements):
            cursor.execute(statement)
        return cursor

    def back_up(self, undo):
        """Returns what takes the checkpoints back to now, in one transaction with the statement `undo`."""
        self.run("create table saved as select * from ismstream_checkpoint")
        back = ("delete from ismstream_checkpoint", "insert into ismstream_checkpoint select * from saved")
        return lambda: self.run("begin", undo, *back, "commit")

    def column(self, query):
        return [row[0] for row in self.run(query)]

    def count(self, table):
        return self.run(f"select count(*) from {table}")[0][0]

    def make_orders(self, count=0, table="orders"):
        self.run(f"create table {table} ({ORDERS[self.dialect]})")
        self.add_orders(count, table)
        return self

    def add_orders(self, count, table="orders"):
        rows = [(("eu", "us", None)[n % 3], f"{n % 1000}.25", n % 7) for n in range(count)]
        if rows:
            self.insert(table, rows, "region, amount, qty")

    def make_copy(self, table="copy", columns="seq bigint, region text, amount decimal(12, 2), qty integer"):
        """No key on the data, so a repeated row would stay; `arrival` records the order."""
        self.run(f"create table {table} ({ARRIVAL[self.dialect]}, {columns})")
        return self

    def orders(self, table="orders", order="seq"):
        rows = self.run(f"select seq, region, amount, qty from {table} order by {order}")
        return [(seq, region, float(amount), qty) for seq, region, amount, qty in rows]

    def copied(self, table="copy"):
        return self.orders(table, "arrival")

    def prepared(self):
        if self.dialect == "postgresql":
            return self.column("select gid from pg_prepared_xacts where database = current_database()")
        return [row[3].decode() for row in self.run("xa recover")] if self.dialect == "mysql" else []
