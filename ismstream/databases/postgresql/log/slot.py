"""A service's slot and publication, and what the server must allow for them."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Literal, NamedTuple

from ismstream.databases.log.positions import Timeline
from ismstream.databases.log.tables import Partition
from ismstream.databases.postgresql.log.connection import ReplicationConnection, read_lsn, show_lsn
from ismstream.databases.postgresql.log.tables import version_of
from ismstream.databases.session import Session
from ismstream.model.errors import Misconfigured
from ismstream.model.sqltext import PARAM

OLDEST, _HAS_FAILOVER, _SENDS_GENERATED = 150_000, 170_000, 180_000
_SLOT = f"""
select confirmed_flush_lsn::text, database = current_database() and plugin = 'pgoutput',
    wal_status = 'lost' or to_jsonb(s) ->> 'invalidation_reason' is not null,
    (pg_current_wal_lsn() - restart_lsn)::bigint, safe_wal_size, active
from pg_replication_slots s where slot_name = {PARAM}
"""
_PUBLICATION = f"""
select pg_has_role(pubowner, 'usage') and not puballtables, pubinsert and pubupdate and pubdelete and pubtruncate
    and not pubviaroot and coalesce(to_jsonb(p) ->> 'pubgencols', 's') = 's',
    (select min(prrelid::regclass::text) from pg_publication_rel
     where prpubid = p.oid and (prqual is not null or prattrs is not null))
from pg_publication p where pubname = {PARAM}
"""


class SlotState(NamedTuple):
    confirmed: int | None  # None while it is being made
    is_ours: bool  # of this database, and for pgoutput
    is_lost: bool
    held_bytes: int | None
    margin_bytes: int | None  # that may still be written before the server gives the slot up
    has_reader: bool


class Slot:
    """Only `create`, `drop` and `drop_publication` change the server. Other changes are given as statements."""

    def __init__(self, session: Session, name: str, publication: str) -> None:
        self.session = session
        self.name = name
        self.publication = publication
        self._quoted = session.quote(publication)

    def state(self) -> SlotState | None:
        for confirmed, *facts in self.session.rows(_SLOT, self.name):
            return SlotState(confirmed and read_lsn(confirmed), *facts)
        return None

    def flushed(self) -> tuple[int, int]:
        """How far the log can be read, and how far it is written."""
        [row] = self.session.rows("select pg_current_wal_flush_lsn()::text, pg_current_wal_insert_lsn()::text")
        return read_lsn(row[0]), read_lsn(row[1])

    def obstacles(self, *, slots_needed: int) -> Iterator[Misconfigured]:
        """Settings and rights that are missing, each with its statement."""
        session, system = self.session, self.session.server.name
        if version_of(session) < OLDEST:
            yield Misconfigured(f"{system} is older than PostgreSQL 15", "Upgrade it, or follow a serial.")
            return
        [(level, standbys, is_standby, slots, senders, used, user, may)] = session.rows(
            "select current_setting('wal_level'), current_setting('synchronous_standby_names'), pg_is_in_recovery(), "
            "current_setting('max_replication_slots')::int, current_setting('max_wal_senders')::int, "
            "(select count(*) from pg_replication_slots), quote_ident(current_user), "
            "(select rolsuper or rolreplication from pg_roles where rolname = current_user) or exists "
            "(select from pg_roles where rolname = 'rds_replication' and pg_has_role(oid, 'member'))"
        )
        restart = "and restart PostgreSQL."
        if is_standby:
            yield Misconfigured(f"{system} is a standby", "Give the primary's address.")
        if level != "logical":
            yield Misconfigured(
                f"{system} has wal_level = {level}", f"Run: alter system set wal_level = logical; {restart}"
            )
        if not may:
            yield Misconfigured(f"{user} may not read the log of {system}", f"Run: alter role {user} replication;")
        for setting, has in (("max_replication_slots", slots - used), ("max_wal_senders", senders)):
            if has < slots_needed:
                yield Misconfigured(
                    f"{system} has room for {has} more by {setting}, and a load needs {slots_needed}",
                    f"Run: alter system set {setting} = {max(slots, senders) + 10}; {restart}",
                )
        if "*" in standbys:
            yield Misconfigured(
                f"{system} has * in synchronous_standby_names, so its commits could come to wait for ismstream",
                "Name the standbys there.",
            )

    def creation(self) -> str:
        """The SQL for an administrator."""
        failover = ", failover => true" * (version_of(self.session) >= _HAS_FAILOVER)
        return f"select pg_create_logical_replication_slot('{self.name}', 'pgoutput'{failover});"

    def create(self) -> ReplicationConnection:
        """The server answers on this connection once the transactions that are open now have ended."""
        failover = ", failover" * (version_of(self.session) >= _HAS_FAILOVER)
        connection = ReplicationConnection(self.session.server)
        connection.send(f"CREATE_REPLICATION_SLOT \"{self.name}\" LOGICAL pgoutput (snapshot 'nothing'{failover})")
        return connection

    def drop(self) -> None:
        self.session.rows(f"select pg_drop_replication_slot({PARAM})", self.name)

    def timeline(self, known: Timeline | None = None, lsn: int = 0) -> tuple[Timeline, str | None]:
        """The server's, and why a position that was read in a `known` one is not in its past, if so."""
        with closing(ReplicationConnection(self.session.server)) as connection:
            system, number, end, _ = connection.run("IDENTIFY_SYSTEM")
            now, end_of_known = Timeline(system, int(number)), read_lsn(end)
            if known is None:
                return now, None
            if now.system != known.system:
                return now, "it is another cluster now"
            if now.number != known.number:
                lines = connection.run(f"TIMELINE_HISTORY {now.number}")[1].splitlines() if now.number > 1 else []
                forks = {int(words[0]): read_lsn(words[1]) for words in map(str.split, lines) if words}
                end_of_known = forks.get(known.number, 0)
        return now, f"its log has gone back to {show_lsn(end_of_known)}" if end_of_known < lsn else None

    # The publication lists partitions, not their tables: a partition that is made later may lack a replica
    # identity, and would be published before anyone has looked.

    def has_publication(self) -> bool:
        """Raises Misconfigured for one that leaves changes out."""
        for _, is_whole, filtered in self.session.rows(_PUBLICATION, self.publication):
            if not is_whole:
                raise Misconfigured(
                    f"the publication {self.publication} leaves changes out, or names no partitions",
                    f"Run: alter publication {self._quoted} set ({self._options});",
                )
            if filtered:
                raise Misconfigured(
                    f"the publication {self.publication} has only some rows or columns of {filtered}",
                    f"Run: alter publication {self._quoted} drop table {filtered}; and filter in the sinks.",
                )
            return True
        return False

    @property
    def _options(self) -> str:
        generated = ", publish_generated_columns = stored" * (version_of(self.session) >= _SENDS_GENERATED)
        return f"publish = 'insert, update, delete, truncate', publish_via_partition_root = false{generated}"

    def publication_creation(self) -> str:
        return f"create publication {self._quoted} with ({self._options});"

    def may_publish(self, partition: Partition | None = None) -> bool:
        """Whether this user may make or alter the publication, and put a partition into it."""
        session, found = self.session, self.session.rows(_PUBLICATION, self.publication)
        may = found[0][0] if found else session.value("select has_database_privilege(current_database(), 'create')")
        owns = f"select pg_has_role(relowner, 'usage') from pg_class where oid = {PARAM}"
        return bool(may and (partition is None or session.value(owns, partition.oid)))

    def published(self) -> dict[int, str]:
        """The tables that the publication lists, by their ids."""
        listed = "pg_publication_rel join pg_publication p on p.oid = prpubid"
        sql = f"select prrelid, prrelid::regclass::text from {listed} where pubname = {PARAM}"
        return dict(self.session.rows(sql, self.publication))

    def publishing(self, names: Sequence[str], verb: Literal["add", "drop"] = "add") -> str:
        return f"alter publication {self._quoted} {verb} table {', '.join(f'only {name}' for name in names)};"

    def drop_publication(self) -> None:
        self.session.execute(f"drop publication if exists {self._quoted}")

    def reading_grants(self, partitions: Sequence[Partition]) -> dict[int, str]:
        """For each that this user may not read, the statements that allow it."""
        lacking = self.session.rows(
            "select oid, case when not has_schema_privilege(relnamespace, 'usage') "
            "then format('grant usage on schema %s to %I; ', relnamespace::regnamespace, current_user) else '' end "
            "|| format('grant select on %s to %I;', oid::regclass, current_user) from pg_class "
            f"where oid = any({PARAM}::oid[]) "
            "and not (has_table_privilege(oid, 'select') and has_schema_privilege(relnamespace, 'usage'))",
            [one.oid for one in partitions],
        )
        return dict(lacking)

    def estimates(self, oids: Sequence[int]) -> dict[int, int]:
        """The rows of those tables that the server has statistics for."""
        sql = f"select oid, reltuples::bigint from pg_class where oid = any({PARAM}::oid[]) and reltuples >= 0"
        return dict(self.session.rows(sql, list(oids)))
