"""Damaged bytes for the parsers that are written here, under a cap on memory and time.

Each must end in an error with a cause, or in a result that its own check accepts.
"""

import random
import resource
import signal
import struct
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa

from ismstream.databases.mysql.log.events import Parser, Rows
from ismstream.databases.mysql.log.images import Images
from ismstream.databases.mysql.log.values import values_of
from ismstream.databases.postgresql.log.pgoutput import PADDING, Batch, SentTable
from ismstream.model.block import Block, NotABlock
from ismstream.model.columns import ColumnType
from ismstream.model.errors import IsmError
from tests.files import test_mainframe as mainframe
from tests.files.test_readers import read
from tests.model.test_block import BLOCK

SECONDS, MEMORY = 5, 2**30
HEAD = bytes(25)


def damaged(chance, data):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 1, 2, 5])):
        at, width = chance.randrange(max(1, len(data))), chance.choice([1, 1, 2, 4])
        new = chance.choice([chance.randbytes(width), b"\xff" * width, bytes(width), b"", data[at : at + width] * 2])
        data[at : at + width if chance.random() < 0.9 else len(data)] = new
    return bytes(data)


def pg_tuple(values):
    parts = (b"n" if one is None else b"t" + len(one).to_bytes(4) + one for one in values)
    return len(values).to_bytes(2) + b"".join(parts)


def postgresql(damage):
    """A message has no checksum, so a result is right if it spells the bytes that were given."""
    relation = b"R\0\0\0\7public\0t\0f\0\2" + b"".join(b"\1" + name + bytes(9) for name in (b"id", b"v"))
    with suppress(IsmError):
        SentTable.read(damage(relation))
    insert, truncate = damage(b"I\0\0\0\7N" + pg_tuple([b"12", b"text"])), damage(b"T\0\0\0\1\0\0\0\0\7")
    update = damage(b"U\0\0\0\7O" + pg_tuple([b"1", None]) + b"N" + pg_tuple([b"2", b"new"]))
    for message in (one for one in (insert, update, truncate) if len(one) > 5 and one[0] in b"IUDT"):
        batch = Batch(bytearray(HEAD + message + PADDING), np.array([25]), [], {7: SentTable.read(relation)}, [])
        with suppress(IsmError):
            list(batch.truncations())
            for piece in batch.rows({7: None}):
                values = [array.view(pa.binary())[0].as_py() for array in piece.values.values()]
                assert piece.unchanged or b"u" in message[6:] or message.endswith(pg_tuple(values))


def event(code, body):
    head = struct.pack("<IBIIIH", 1_700_000_000, code, 1, 23 + len(body), 500, 0) + body
    return head + zlib.crc32(head).to_bytes(4, "little")


# An int, a decimal(10, 2), a datetime(3), a blob and JSON; and a row with {"a": [1]} last.
TYPES = [ColumnType("integer", 32), ColumnType("decimal", 10, 2), ColumnType("timestamp"), ColumnType("binary")]
TABLE_MAP = b"\1" + bytes(7) + b"\1s\0\1t\0\5\x03\xf6\x12\xfc\xf5\5\x0a\2\3\2\4\x1f\1\1\0\3\1\x3f\4\x0a\1a\1b\1c\1d\1e"
JSON = bytes.fromhex("00 0100 1300 0b00 0100 02 0c00 61 0100 0700 05 0100")
ROW = b"\0\7\0\0\0\x80\0\0\1\x05\x99\xb2\x42\0\0\0\x0a\2\0hi" + len(JSON).to_bytes(4, "little") + JSON
BODIES = [(19, TABLE_MAP), (30, b"\1" + bytes(7) + b"\2\0\5\x1f" + ROW), (16, bytes(8))]


def as_text(array, _):
    return array.cast(pa.string())


def mysql_rows(events):
    log = SimpleNamespace(is_mariadb=False, session=SimpleNamespace(server=SimpleNamespace(name="the source")))
    dump = SimpleNamespace(log=log, events=lambda: [event(15, b"\1"), *events])
    charsets = SimpleNamespace(decode=as_text, spelled_by_server=as_text)
    found = []
    for rows in (part for part in Parser(dump, lambda _: True) if isinstance(part, Rows) and part.images):
        columns = zip(Images(rows.table.columns, [rows.images]), [*TYPES, ColumnType("json")], strict=False)
        for array in (values_of(cells, type_, charsets) for cells, type_ in columns):
            array.validate()
            found.append(array)
    return found


def mysql(damage):
    """With its checksum, damage is an error. Under a new checksum it can be another row, and must not be a crash."""
    whole = [event(*one) for one in BODIES]
    right = mysql_rows(whole)
    assert right[-1].to_pylist() == ['{"a": [1]}']
    for at in range(len(BODIES)):
        with suppress(IsmError):
            assert mysql_rows([*whole[:at], damage(whole[at]), *whole[at + 1 :]]) == right
        with suppress(IsmError):
            mysql_rows([*whole[:at], event(BODIES[at][0], damage(BODIES[at][1])), *whole[at + 1 :]])


def coded_numbers(damage):
    for type_, data in (("packed", bytes.fromhex("1234567d")), ("zoned", bytes.fromhex("f1f2f3d4"))):
        with suppress(IsmError):
            rows = read(given := damage(data * 3), **mainframe.layout(mainframe.field(type_, 4)))
            for row, text in zip(rows, (given[at : at + 4].hex() for at in range(0, len(given), 4)), strict=False):
                digits, sign = (text[:-1], text[-1]) if type_ == "packed" else (text[1::2], text[-2])
                if isinstance(row, dict) and row["n"] is not None:
                    assert sign in "abcdef" and row["n"] == int(digits) * (-1 if sign in "bd" else 1)


def record_layouts(damage):
    for kind in ("csv", "fixed"):
        with suppress(IsmError):
            read(damage(mainframe.written(mainframe.JOINED, **mainframe.kinds(kind))), **mainframe.kinds(kind))


def messages(damage):
    """Kafka's checksum guards the body, so this is about another program's message on the topic."""
    for block in (BLOCK, replace(BLOCK, tables=("t",))):
        with suppress(NotABlock, IsmError):
            assert Block.decode((decoded := Block.decode(damage(block.encode()))).encode()).number == decoded.number


def fuzz(count, seed):
    """Returns how many inputs have failed. It limits this process's memory."""

    def too_slow(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, too_slow)
    failed = Counter()
    for parse in (parsers := (postgresql, mysql, coded_numbers, record_layouts, messages)):
        parse(bytes)  # Its libraries load, and their threads start.
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY, resource.RLIM_INFINITY))
    for parse in parsers:
        for number in range(count):
            signal.alarm(SECONDS)
            try:
                parse(partial(damaged, random.Random(f"{seed} {number}")))
            except Exception as error:
                failed[parse] += 1
                if failed[parse] <= 3:
                    print(f"{parse.__name__}, input {number}: {error!r:.200}")
        signal.alarm(0)
        print(f"{parse.__name__}: {count:,} inputs, {failed[parse]} failed", flush=True)
    return failed.total()
