"""A Table_map event: a table as it was when the rows after it were changed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ismstream.databases.log.damage import unless_damaged
from ismstream.model.cascades import Name
from ismstream.model.errors import Misconfigured

BINARY = 63  # the collation of bytes
INTEGERS = {"tinyint": 1, "smallint": 2, "mediumint": 3, "int": 4, "bigint": 8}
# By its code, a type's name and how many bytes describe a column of it. MariaDB compresses 140 and 141.
_TYPES = {
    1: ("tinyint", 0), 2: ("smallint", 0), 3: ("int", 0), 4: ("float", 1), 5: ("double", 1), 8: ("bigint", 0),
    9: ("mediumint", 0), 10: ("date", 0), 13: ("year", 0), 15: ("varchar", 2), 16: ("bit", 2), 17: ("timestamp", 1),
    18: ("datetime", 1), 19: ("time", 1), 140: ("text", 1), 141: ("varchar", 2), 245: ("json", 1),
    246: ("decimal", 2), 252: ("text", 1), 254: ("char", 2), 255: ("geometry", 1),
}  # fmt: skip
_WIDTHS = INTEGERS | {"float": 4, "double": 8, "date": 3, "year": 1, "timestamp": 4, "datetime": 5, "time": 3}
_SIGNED = (*INTEGERS, "float", "double", "decimal", "year")
_SIGNS, _USUAL_COLLATION, _COLLATIONS, _NAMES, _SET_LABELS, _ENUM_LABELS = range(1, 7)
_USUAL_LABEL_COLLATION, _LABEL_COLLATIONS = 10, 11


class SentColumn(NamedTuple):
    type: str
    width: int = 0  # of each value, or else
    prefix: int = 0  # of the length before each
    size: int = 0  # digits, bits, or bytes at most
    scale: int = 0
    is_compressed: bool = False
    name: str = ""
    unsigned: bool = False
    collation: int = BINARY
    labels: tuple[bytes, ...] = ()


def decimal_groups(size: int, scale: int) -> list[tuple[int, int]]:
    """The digits and the bytes of each group in which a decimal is stored."""
    whole = size - scale
    return [
        (n, (0, 1, 1, 2, 2, 3, 3, 4, 4, 4)[n]) for n in (whole % 9, *[9] * (whole // 9 + scale // 9), scale % 9) if n
    ]


class Cursor:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data = data
        self.at = at

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, count: int) -> bytes:
        self.at += count
        return self.data[self.at - count : self.at]

    def number(self) -> int:
        """The protocol's length-encoded integer."""
        [first] = self.take(1)
        return first if first < 251 else int.from_bytes(self.take({252: 2, 253: 3, 254: 8}[first]), "little")

    def text(self) -> bytes:
        return self.take(self.number())


def _column(code: int, cursor: Cursor) -> SentColumn:
    name, count = _TYPES[code]
    first, second = cursor.take(count).ljust(2, b"\0")
    if name == "char" and first in (247, 248):
        return SentColumn("enum" if first == 247 else "set", second)
    if name in ("char", "varchar"):
        size = first | second << 8 if name == "varchar" else second | (~first & 0x30) << 4
        return SentColumn(name, 0, 1 + (size > 255), size - (code == 141), is_compressed=code == 141)
    if name in ("text", "json", "geometry"):
        return SentColumn(name, 0, (1, 2, 3, 4)[first - 1], is_compressed=code == 140)
    if name == "decimal":
        return SentColumn(name, sum(width for _, width in decimal_groups(first, second)), 0, first, second)
    if name == "bit":
        return SentColumn(name, second + bool(first), size=8 * second + first)
    scale = first if "time" in name else 0
    return SentColumn(name, _WIDTHS[name] + (scale + 1) // 2, scale=scale)


def _collations(count: int, usual: Cursor, each: Cursor) -> list[int]:
    if not usual:
        return [each.number() for _ in range(count)]
    found = [usual.number()] * count
    while usual:
        place = usual.number()
        found[place] = usual.number()
    return found


@dataclass(frozen=True)
class SentTable:
    name: Name
    layout: bytes
    is_mariadb: bool

    @classmethod
    def read(cls, body: bytes, *, is_mariadb: bool) -> "SentTable":
        cursor = Cursor(body, 8)
        schema, _, name = cursor.text(), cursor.take(1), cursor.text()
        return cls((schema.decode(), name.decode()), body[cursor.at + 1 :], is_mariadb)

    @cached_property
    @unless_damaged("a table's description")
    def columns(self) -> Sequence[SentColumn]:
        cursor = Cursor(self.layout)
        codes, described = cursor.text(), Cursor(cursor.text())
        if unknown := set(codes) - _TYPES.keys():
            raise Misconfigured(f"the log has a column of the unknown type {min(unknown)}")
        columns, facts = [_column(code, described) for code in codes], [Cursor(b"") for _ in range(256)]
        cursor.take((len(codes) + 7) // 8)
        while cursor:
            [kind] = cursor.take(1)
            facts[kind] = Cursor(cursor.text())
        if not facts[_NAMES]:
            raise Misconfigured("its changes were logged without names, while binlog_row_metadata was not FULL")

        def among(*types: str) -> list[int]:
            return [at for at, column in enumerate(columns) if column.type in types]

        def labels(listed: Cursor) -> Iterator[bytes]:
            return (listed.text() for _ in range(min(listed.number(), len(listed.data))))

        for bit, at in enumerate(among(*_SIGNED)):
            columns[at] = columns[at]._replace(unsigned=bool(facts[_SIGNS].data[bit // 8] << bit % 8 & 0x80))
        for places, usual, each in (
            (among("char", "varchar", "text", *["geometry"] * self.is_mariadb), _USUAL_COLLATION, _COLLATIONS),
            (among("enum", "set"), _USUAL_LABEL_COLLATION, _LABEL_COLLATIONS),
        ):
            for at, collation in zip(places, _collations(len(places), facts[usual], facts[each]), strict=True):
                columns[at] = columns[at]._replace(collation=collation)
        for at in among("enum", "set"):
            listed = facts[_ENUM_LABELS if columns[at].type == "enum" else _SET_LABELS]
            columns[at] = columns[at]._replace(labels=tuple(labels(listed)))
        return [column._replace(name=facts[_NAMES].text().decode()) for column in columns]
