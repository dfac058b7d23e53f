"""A log service driven step by step, and comparisons of its two databases."""

from collections import Counter
from contextlib import closing
from decimal import Decimal

from tests.direct import Direct
from tests.servers import until


def drop_slots(origin):
    if origin.dialect != "postgresql":
        return
    own = "from pg_replication_slots where database = current_database()"
    origin.run(f"select pg_terminate_backend(active_pid) {own}")
    until(lambda: not origin.run(f"select 1 {own} and (active or temporary)"))
    origin.run(f"select pg_drop_replication_slot(slot_name) {own}")


def contents(database, table):
    """The rows in a form that every database gives alike."""

    def plain(value):
        return str(float(value)) if isinstance(value, Decimal | float | int) else value

    with closing(database.connect()) as connection:
        cursor = connection.cursor()
        cursor.execute(f"select * from {table}")
        names = [column[0] for column in cursor.description]
        return Counter(frozenset(zip(names, map(plain, row), strict=True)) for row in cursor.fetchall())


class Follower(Direct):
    def __init__(self, rig, origin, target):
        self.origin, self.target = origin, target
        super().__init__(rig)

    def restart(self):
        """As after a kill of the producer."""
        if hasattr(self, "source"):
            self.source.close()
            busy = "select 1 from pg_replication_slots where database = current_database() and active"
            until(lambda: self.origin.dialect != "postgresql" or not self.origin.run(busy))
        super().restart()

    def drain(self):
        """Until all that is committed now is in blocks."""
        if self.origin.dialect == "postgresql":
            self.origin.run("select pg_current_xact_id()")  # A commit flushes the log, which saves a wait.
        self.source.is_awaited, self.source._is_last_end = True, False
        while (outcome := self.poll()).again or outcome.entry or outcome.held:
            pass
        return outcome

    def next_block(self):
        self.source.is_awaited = False
        until(lambda: self.poll().entry)
        return self.blocks[-1]

    def copy(self):
        super().copy()
        self.source.release_all(self.recorder.position)

    def changes(self, table):
        """All of a table that were read, with every column."""
        found = (block.by_table().get(table) for block in self.blocks)
        return [row for rows in found if rows for row in rows.to_pylist() if row["#operation"] != "schema"]

    def after(self, *statements, tables=("t",)):
        """Runs them at the source, delivers that, and compares."""
        self.origin.run(*statements or ["select 1"])
        self.copy()
        for table in tables:
            assert contents(self.target, table) == contents(self.origin, table), table

    def close(self):
        self.source.close()
        super().close()
