"""What a server says about its binary log."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ismstream.databases.log.positions import Timeline
from ismstream.databases.mysql.log.gtids import Gtids, GtidSet, GtidState
from ismstream.databases.mysql.session import MySqlSession
from ismstream.databases.session import Session
from ismstream.model.cascades import Name
from ismstream.model.errors import Misconfigured, Superseded
from ismstream.model.sqltext import PARAM

FILE_SHIFT = 40  # An LSN is a file's number, and below that an offset in it.
FIRST_EVENT = 4
# The first leaves out what was logged under another server's id.
_MARIADB_GTIDS = "select concat(@@gtid_current_pos, ',', @@gtid_binlog_pos)"
_NEEDED = {
    "binlog_format": ("ROW", "changes would be logged as statements"),
    "binlog_row_image": ("FULL", "the log would lack values"),
    "binlog_row_metadata": ("FULL", "the log would lack the columns' names"),
    "binlog_row_value_options": ("", "the log would hold only a part of a JSON value"),
    "binlog_alter_two_phase": ("OFF", "an ALTER would be logged before it has happened"),
    "binlog_order_commits": ("ON", "no snapshot could meet the log"),
}
_OTHERS = (
    "log_bin", "log_slave_updates", "log_replica_updates", "gtid_mode", "server_uuid", "server_id", "sync_binlog",
    "binlog_expire_logs_seconds", "lower_case_table_names", "innodb_native_foreign_keys",
    "show_gipk_in_create_table_and_information_schema",
)  # fmt: skip


class Place(NamedTuple):
    """All transactions before `lsn`, and so many bytes of the next one's rows."""

    lsn: int
    gtids: str | None = None
    part: int = 0
    event: list[int] | None = None  # the LSN, checksum and number of the event that began the last of them


def lsn_of(file: str, offset: int | str) -> int:
    return int(file.rpartition(".")[2]) << FILE_SHIFT | int(offset)


class BinaryLog:
    """As one session sees it. The settings are read once."""

    def __init__(self, session: Session) -> None:
        assert isinstance(session, MySqlSession)
        self.session = session
        self.is_mariadb = session.is_mariadb

    @cached_property
    def settings(self) -> dict[str, str]:
        names = ", ".join(f"'{name}'" for name in (*_NEEDED, *_OTHERS))
        return dict(self.session.rows(f"show global variables where variable_name in ({names})"))

    @property
    def timeline(self) -> Timeline:
        return Timeline(self.settings.get("server_uuid") or self.settings["server_id"], 0)

    def confirm(self, timeline: Timeline) -> None:
        """Any new connection may have reached another server."""
        if self.timeline != timeline:
            raise Superseded(f"{self.session.server.name} is another server now")

    @property
    def has_gtids(self) -> bool:
        return self.is_mariadb or self.settings.get("gtid_mode") == "ON"

    @property
    def logs_cascades(self) -> bool:
        return self.settings.get("innodb_native_foreign_keys") == "OFF"

    def folded(self, name: Name) -> Name:
        return name if self.settings["lower_case_table_names"] == "0" else (name[0].lower(), name[1].lower())

    def gtids(self, text: str) -> Gtids:
        return GtidState(text) if self.is_mariadb else GtidSet(text)

    def _status(self) -> tuple[str, ...]:
        is_renamed = not self.is_mariadb and self.session.version >= (8, 2)
        if not (found := self.session.rows("show binary log status" if is_renamed else "show master status")):
            raise Misconfigured(f"{self.session.server.name} keeps no binary log", "Start it with --log-bin.")
        return found[0]

    def end(self) -> Place:
        """MariaDB's is without GTIDs."""
        file, offset, _, _, *gtids = self._status()
        return Place(lsn_of(file, offset), str(GtidSet(gtids[0])) if self.has_gtids and not self.is_mariadb else None)

    def executed(self) -> Gtids:
        return self.gtids(self.session.value(_MARIADB_GTIDS) if self.is_mariadb else self.end().gtids or "")

    def gtids_before(self, file: str) -> Gtids:
        if self.is_mariadb:
            return self.gtids(self.session.value(f"select binlog_gtid_pos({PARAM}, {FIRST_EVENT})", file) or "")
        events = self.session.rows(f"show binlog events in {PARAM} limit 3", file)
        return self.gtids(next((info for _, _, kind, *_, info in events if kind == "Previous_gtids"), ""))

    def files(self) -> dict[str, int]:
        """Each one's name with the LSN of its end, oldest first."""
        return {name: lsn_of(name, size) for name, size, *_ in self.session.rows("show binary logs")}

    def file_at(self, lsn: int) -> str | None:
        """None if it is gone."""
        return next((name for name, end in self.files().items() if end >> FILE_SHIFT == lsn >> FILE_SHIFT), None)

    def show(self, lsn: int) -> str:
        return f"offset {lsn % (1 << FILE_SHIFT)} of file {lsn >> FILE_SHIFT}"

    def bytes_after(self, lsn: int) -> int:
        return sum(max(0, min(end - lsn, end % (1 << FILE_SHIFT))) for end in self.files().values())

    @property
    def grantee(self) -> str:
        user, _, host = self.session.value("select current_user()").rpartition("@")
        return f"{self.session.quote(user)}@{self.session.quote(host)}"

    def grants(self) -> str:
        rights = "replication slave, replication client, process, reload"
        return f"grant {rights} on *.* to {self.grantee};"

    def corrections(self) -> Iterator[tuple[str, str]]:
        """Each setting that hides something, with the statement for it."""
        for name, (value, harm) in _NEEDED.items():
            if (now := self.settings.get(name, value)).upper() != value:
                verb = "global" if self.is_mariadb else "persist"
                yield f"{name} = {now}, so {harm}", f"set {verb} {name} = '{value}';"

    def obstacles(self) -> Iterator[Misconfigured]:
        system, settings = self.session.server.name, self.settings
        if "binlog_row_metadata" not in settings:
            yield Misconfigured(
                f"{system} is older than MySQL 8.0 or MariaDB 10.5", "Upgrade it, or follow a timestamp."
            )
            return
        if settings["log_bin"] != "ON":
            yield Misconfigured(f"{system} has log_bin = OFF", "Put log_bin into its option file, and restart it.")
        lasting = " Put it into the option file too." * self.is_mariadb
        for cause, statement in self.corrections():
            yield Misconfigured(f"{system} has {cause}", f"Run: {statement} Then have all writers reconnect.{lasting}")
        if settings.get(hiding := _OTHERS[-1]) == "OFF":
            yield Misconfigured(f"{system} has {hiding} = OFF, which hides keys", f"Run: set persist {hiding} = on;")
        updates = "log_replica_updates" if "log_replica_updates" in settings else "log_slave_updates"
        try:
            if settings["log_bin"] == "ON":
                self.files()
            self.session.rows("select count(*) from information_schema.innodb_trx")
            is_replica = settings[updates] != "ON" and self.session.is_replica()
        except Misconfigured as error:
            yield Misconfigured(error.cause, f"Run: {self.grants()}")
            return
        if is_replica:
            cause = f"{system} is a replica with {updates} = OFF, so its log lacks its primary's changes"
            yield Misconfigured(cause, "Turn that on, and restart it.")

    @property
    def has_filters(self) -> bool:
        return any(self._status()[2:4])

    def filter_against(self, schema: str) -> str | None:
        """The setting that keeps a database's changes out of the log."""
        _, _, only, never, *_ = self._status()
        if only:
            return None if schema in only.split(",") else f"binlog_do_db = {only}"
        return f"binlog_ignore_db = {never}" if schema in (never or "").split(",") else None
