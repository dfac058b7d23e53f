"""A connection on which the server sends its log, as to a replica."""

import secrets
import struct
import time
from collections.abc import Iterator

from pymysql.constants import COMMAND
from pymysql.err import raise_mysql_exception

from ismstream.databases.log.positions import Timeline
from ismstream.databases.mysql.log.gtids import GtidSet
from ismstream.databases.mysql.log.server import FILE_SHIFT, FIRST_EVENT, BinaryLog, Place
from ismstream.model.errors import IsmError, Misconfigured, Unavailable

_LONGEST = 0xFFFFFF  # A packet of this length goes on in the next.
_ERROR, _CANNOT_READ, _DENIED = 0xFF, 1236, (1045, 1227)
_HEARTBEAT_SECONDS, _SILENCE_SECONDS = 0.2, 90


class NotInLog(IsmError):
    """The server no longer has what was asked for, or never had it."""


class Dump:
    """Begins at a place's GTIDs if it has any, and else at its LSN."""

    def __init__(self, log: BinaryLog, timeline: Timeline | None, start: Place) -> None:
        self.patience = 0.1  # for which `events` waits before it gives None
        self.reads = 0  # from the socket, so far
        self.log = BinaryLog(log.session.another())
        self._session = self.log.session
        try:
            if timeline:
                self.log.confirm(timeline)
            self.clock_offset = float(self._session.value("select unix_timestamp(now(6))")) - time.time()
            self._socket = self._session.command(*self._request(start))
        except BaseException:
            self.close()
            raise

    def _request(self, start: Place) -> tuple[int, bytes]:
        session, period = self._session, int(_HEARTBEAT_SECONDS * 1e9)
        settings = [
            f"@{side}_heartbeat_period = {period}, @{side}_binlog_checksum = 'NONE'" for side in ("master", "source")
        ]
        session.execute(f"set {', '.join(settings)}, @mariadb_slave_capability = 4, net_write_timeout = 3600")
        replica = 2**31 + secrets.randbits(31)  # The server ends another dump that has the same id.
        if start.gtids is not None and self.log.has_gtids:
            if isinstance(gtids := self.log.gtids(start.gtids), GtidSet):
                request = struct.pack("<HIIQI", 4, replica, 0, FIRST_EVENT, len(encoded := gtids.encoded()))
                return COMMAND.COM_BINLOG_DUMP_GTID, request + encoded
            session.execute(f"set @slave_connect_state = '{gtids}'")
            return COMMAND.COM_BINLOG_DUMP, struct.pack("<IHI", FIRST_EVENT, 0, replica)
        number, offset = divmod(start.lsn, 1 << FILE_SHIFT)
        if offset >= 2**32:  # Only a file's last transaction ends there.
            number, offset = number + 1, FIRST_EVENT
        if (name := self.log.file_at(number << FILE_SHIFT)) is None:
            raise NotInLog(f"the file {number} of its log is gone")
        return COMMAND.COM_BINLOG_DUMP, struct.pack("<IHI", offset, 0, replica) + name.encode()

    def events(self) -> Iterator[bytes | None]:
        data, parts, needed = b"", list[bytes](), 4
        while True:
            pieces, size, heard_at = [data], len(data), time.monotonic()
            while size < needed:
                if (piece := self._receive()) is not None:
                    pieces.append(piece)
                    size, heard_at = size + len(piece), time.monotonic()
                    continue
                if time.monotonic() > heard_at + max(_SILENCE_SECONDS, self._session.server.timeout):
                    raise Unavailable(f"{self._session.server.name} has stopped sending its log")
                yield None
            data, at = b"".join(pieces), 0
            while at + 4 <= size and (end := at + 4 + (data[at] | data[at + 1] << 8 | data[at + 2] << 16)) <= size:
                if parts or end - at > _LONGEST:
                    parts.append(data[at + 4 : end])
                    if len(parts[-1]) < _LONGEST:
                        parts[0] = parts[0][1:]
                        event, parts = b"".join(parts), []
                        yield event
                elif data[at + 4]:
                    self._ended(data[at + 4 : end])
                else:
                    yield data[at + 5 : end]
                at = end
            data = data[at:]
            needed = 4 + (int.from_bytes(data[:3], "little") if len(data) >= 4 else 0)

    def _receive(self) -> bytes | None:
        try:
            self._socket.settimeout(max(0.001, self.patience))
            if piece := self._socket.recv(2**18):
                self.reads += 1
                return piece
        except TimeoutError:
            return None
        except OSError:
            pass
        raise Unavailable(f"{self._session.server.name}: the connection to its log was lost")

    def _ended(self, packet: bytes) -> None:
        code = int.from_bytes(packet[1:3], "little") if packet[0] == _ERROR else None
        if code == _CANNOT_READ:
            raise NotInLog(f"it answers: {packet[9:].decode(errors='replace')}")
        if code in _DENIED:
            raise Misconfigured(
                f"the user may not read the log of {self._session.server.name}", "Grant it REPLICATION SLAVE."
            )
        if code:
            with self._session.errors():
                raise_mysql_exception(packet)
        raise Unavailable(f"{self._session.server.name} has stopped sending its log")

    def close(self) -> None:
        self._session.discard()
