"""Turns a dump's events into the parts of transactions, whichever way the server has compressed them."""

import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
from pymysql.charset import charset_by_id

from ismstream.databases.log.damage import unless_damaged
from ismstream.databases.mysql.log.dump import Dump, NotInLog
from ismstream.databases.mysql.log.gtids import Gtid
from ismstream.databases.mysql.log.server import FILE_SHIFT
from ismstream.databases.mysql.log.table_map import Cursor, SentTable
from ismstream.model.cascades import Name
from ismstream.model.errors import Unavailable
from ismstream.model.table_changes import DELETE, INSERT, UPDATE

_HEAD = 19
_QUERY, _ROTATE, _FORMAT, _XID, _LOAD, _TABLE_MAP, _INCIDENT, _HEARTBEAT = 2, 4, 15, 16, 18, 19, 26, 27
_GTID, _ANONYMOUS, _XA_PREPARE, _PARTIAL_UPDATE, _PAYLOAD, _TAGGED_GTID = 33, 34, 38, 39, 40, 42
_MARIADB_GTID, _GTID_LIST, _COMPRESSED_QUERY = 162, 163, 165
# By a row event's code: its operation, whether it has a field for extra data, and whether it is compressed.
_ROWS = {
    first + at: (operation, has_extra, first > 100)
    for first, has_extra in ((23, False), (30, True), (166, False), (169, True))
    for at, operation in enumerate((INSERT, UPDATE, DELETE))
} | {_PARTIAL_UPDATE: (UPDATE, True, False)}
_WHOLE = 0x2144DF1C  # the CRC of any bytes with their own CRC
_STATUS_BYTES = {0: 4, 1: 8, 3: 4, 4: 6}
_NO_BACKSLASH_ESCAPES = 1 << 20
_XA_END = re.compile(r"XA (COMMIT|ROLLBACK) X'(\w*)',X'(\w*)',(-?\d+)")
Xid = tuple[bytes, bytes, int]


class Begin(NamedTuple):
    lsn: int
    checksum: int
    gtid: Gtid | None
    committed_at: int  # in microseconds


class Rows(NamedTuple):
    table: SentTable
    operation: int
    has_cascaded: bool  # foreign_key_checks was on
    images: bytes | None  # None if they lack columns, or parts of values
    upto: int  # the bytes of all the transaction's rows so far


class Text(NamedTuple):
    """A statement."""

    sql: str
    schema: str
    has_backslash_escapes: bool


class Xa(NamedTuple):
    verb: str  # START, PREPARE, COMMIT or ROLLBACK
    xid: Xid | None = None


class End(NamedTuple):
    """Of a transaction, or of anything between two."""

    lsn: int


Part = Begin | Rows | Text | Xa | End


def _inflated(data: bytes) -> bytes:
    return zlib.decompress(data[1 + (data[0] & 7) :])


def _is_made_up(event: bytes) -> bool:
    """By the server, for its reader. Such an event may lack a checksum."""
    if event[4] == _FORMAT:
        return event[_HEAD : _HEAD + 2] == b"\4\0"
    return event[4] in (_ROTATE, _HEARTBEAT, _GTID_LIST) and not any(event[:4])


def _file_number(event: bytes) -> int:
    """Whether an event that the server has made up has a checksum depends on its version."""
    name = event[:-4] if zlib.crc32(event[:-4]) == int.from_bytes(event[-4:], "little") else event
    return int(name.rpartition(b".")[2])


def _unpacked(body: bytes) -> Iterator[bytes]:
    """The events of a transaction that MySQL has compressed."""
    cursor, fields = Cursor(body), {}
    while kind := cursor.number():
        fields[kind] = Cursor(cursor.text()).number()
    stream = pa.input_stream(pa.py_buffer(body)[cursor.at :], None if fields[2] else "zstd", 2**16)
    while head := stream.read(_HEAD):
        yield head + stream.read(int.from_bytes(head[9:13], "little") - _HEAD)


def _tagged(body: bytes) -> tuple[Gtid, int]:
    """Its fields are numbered, and each number says in its lowest bits how long it is."""
    cursor = Cursor(body)

    def number() -> int:
        count = (~body[cursor.at] & body[cursor.at] + 1).bit_length()
        return int.from_bytes(cursor.take(count), "little") >> min(count, 8)

    for _ in range(3):
        number()
    server, tag, fields = b"", "", {}
    while cursor and (field := number()) <= 7:
        if field == 1:
            server = bytes(number() for _ in range(16))
        elif field == 3:
            tag = cursor.take(number()).decode()
        else:
            fields[field] = number()
    return ((server, tag), fields[2] >> 1), fields.get(7, fields[6])


def _text(body: bytes, code: int) -> Text:
    schema_size, status_size = struct.unpack_from("<B2xH", body, 8)
    cursor, facts = Cursor(body, 26 if code == _LOAD else 13), {}
    status, schema = Cursor(cursor.take(status_size)), cursor.take(schema_size + 1)[:-1]
    while status and ((kind := status.take(1)[0]) in _STATUS_BYTES or kind == 6):
        facts[kind] = status.take(_STATUS_BYTES.get(kind) or status.take(1)[0])
    sql = _inflated(body[cursor.at :]) if code == _COMPRESSED_QUERY else body[cursor.at :]
    try:
        text = sql.decode(charset_by_id(int.from_bytes(facts[4][:2], "little")).encoding, "replace")
    except LookupError:  # The driver knows only the older collations. The newer ones are of UTF-8.
        text = sql.decode(errors="replace")
    return Text(text, schema.decode(), not int.from_bytes(facts.get(1, b""), "little") & _NO_BACKSLASH_ESCAPES)


class Parser:
    """Passes over the rows of tables that are not wanted."""

    def __init__(self, dump: Dump, is_wanted: Callable[[Name], bool]) -> None:
        self._dump = dump
        self._is_wanted = is_wanted
        self._by_body: dict[bytes, SentTable | None] = {}
        self._by_id: dict[bytes, SentTable | None] = {}
        self._file = self._began = self._row_bytes = self._bytes = 0
        self._has_checksums = self._is_open = self._has_many = False

    def __iter__(self) -> Iterator[Part | None]:
        """None says that nothing has come for a while."""
        with unless_damaged("an event"):
            yield from self._parts(self._dump.events(), None)

    def _parts(self, events: Iterable[bytes | None], payload: bytes | None) -> Iterator[Part | None]:
        by_id, stop = self._by_id, -4 if self._has_checksums and not payload else None
        for event in events:
            if event is None:
                yield None
            elif stop and zlib.crc32(event) != _WHOLE and not _is_made_up(event):
                raise Unavailable(f"{self._dump.log.session.server.name} has sent a damaged event")
            elif (code := event[4]) == _TABLE_MAP:
                body = event[_HEAD:stop]
                by_id[body[:6]] = self._by_body[body] if body in self._by_body else self._table(body)
            elif code in _ROWS:
                self._bytes += 0 if payload else len(event)
                if rows := self._rows(event, stop):
                    yield rows
            elif code == _XID:
                yield self._end(payload or event)
            elif code in (_GTID, _ANONYMOUS, _TAGGED_GTID, _MARIADB_GTID):
                yield from self._begin(event, event[_HEAD:stop])
            elif code == _QUERY and event[:stop].endswith(b"\0BEGIN"):
                self._has_many = True
            elif code in (_QUERY, _LOAD, _COMPRESSED_QUERY):
                yield from self._statement(_text(event[_HEAD:stop], code), payload or event)
            elif code == _PAYLOAD:
                yield from self._parts(_unpacked(event[_HEAD:stop]), event)
            elif code == _XA_PREPARE:
                is_one_phase, form, first, second = struct.unpack_from("<?iII", event, _HEAD)
                cursor = Cursor(event, _HEAD + 13)
                xid = (cursor.take(first), cursor.take(second), form)
                yield Xa("PREPARE", xid)
                if is_one_phase:
                    yield Xa("COMMIT", xid)
                yield self._end(payload or event)
            elif code == _INCIDENT:
                raise NotInLog("its log says that changes were lost")
            else:
                if code == _FORMAT:
                    self._has_checksums, self._is_open = event[-5] == 1, False
                    stop = -4 if self._has_checksums else None
                yield from self._between(event)

    def _table(self, body: bytes) -> SentTable | None:
        if len(self._by_body) > 10_000:
            self._by_body.clear()
        table = SentTable.read(body, is_mariadb=self._dump.log.is_mariadb)
        self._by_body[body] = table if self._is_wanted(table.name) else None
        return self._by_body[body]

    def _rows(self, event: bytes, stop: int | None) -> Rows | None:
        operation, has_extra, is_compressed = _ROWS[event[4]]
        at = 27 + (event[27] | event[28] << 8) if has_extra else 27
        count, at = (event[at], at + 1) if event[at] < 251 else (event[at + 1] | event[at + 2] << 8, at + 3)
        size, every = (count + 7) >> 3, (1 << count) - 1
        start = at + (2 * size if operation == UPDATE else size)
        images = _inflated(event[start:stop]) if is_compressed else event[start:stop]
        self._row_bytes += len(images)
        if (table := self._by_id.get(event[_HEAD:25])) is None or not images:
            return None
        sent = int.from_bytes(event[at : at + size], "little") & int.from_bytes(event[start - size : start], "little")
        is_whole = sent & every == every and event[4] != _PARTIAL_UPDATE
        return Rows(table, operation, not event[25] & 2, images if is_whole else None, self._row_bytes)

    def _begin(self, event: bytes, body: bytes) -> Iterator[Part]:
        seconds, code, server, size, end = struct.unpack_from("<IBIII", event)
        gtid: Gtid | None
        flags = 1
        if code == _MARIADB_GTID:
            number, domain, flags = struct.unpack_from("<QIB", body)
            gtid, time = ((domain, server), number), seconds * 10**6
        elif code == _TAGGED_GTID:
            gtid, time = _tagged(body)
        else:
            gtid = ((body[1:17], ""), int.from_bytes(body[17:25], "little")) if code == _GTID else None
            time = int.from_bytes(body[49:56] if body[48] & 0x80 else body[42:49], "little")  # on the first server
        self._is_open, self._has_many, self._row_bytes, self._bytes = True, not flags & 1, 0, 0
        self._began = end - size
        if len(self._by_id) > 10_000:
            self._by_id.clear()
        yield Begin(self._file | self._began, zlib.crc32(event[:5] + body), gtid, time)
        if flags & 64:
            yield Xa("START")

    def _statement(self, text: Text, event: bytes) -> Iterator[Part]:
        if text.sql.startswith("XA START"):
            self._has_many = True
            yield Xa("START")
        elif found := _XA_END.match(text.sql):
            yield Xa(found[1], (bytes.fromhex(found[2]), bytes.fromhex(found[3]), int(found[4])))
        elif text.sql != "COMMIT":
            self._has_many |= text.sql.endswith("START TRANSACTION")
            yield text
        if not self._has_many or text.sql in ("COMMIT", "ROLLBACK"):
            yield self._end(event)

    def _end(self, event: bytes) -> End:
        offset, self._is_open = int.from_bytes(event[13:17], "little"), False
        while offset < self._began + self._bytes:  # An event's offset begins again at 4 GB.
            offset += 2**32
        return End(self._file | offset)

    def _between(self, event: bytes) -> Iterator[Part | None]:
        offset = int.from_bytes(event[13:17], "little")
        if event[4] in (_ROTATE, _HEARTBEAT):
            self._file = _file_number(event) << FILE_SHIFT
        if event[4] == _ROTATE:
            offset = int.from_bytes(event[_HEAD : _HEAD + 8], "little")
        if offset and not self._is_open:
            yield End(self._file | offset)
