"""Sets of transactions by their GTIDs, which stay the same on every replica."""

import re
import struct
from abc import ABC, abstractmethod
from typing import Self
from uuid import UUID

Gtid = tuple[tuple[bytes, str] | tuple[int, int], int]  # where a transaction comes from, and its number there


class Gtids(ABC):
    """`str` gives the server's own spelling."""

    @abstractmethod
    def add(self, gtid: Gtid) -> None: ...

    @abstractmethod
    def includes(self, other: Self) -> bool: ...


class GtidSet(Gtids):
    """MySQL's: ranges of numbers for each server and tag."""

    def __init__(self, text: str) -> None:
        self._ranges: dict[object, list[list[int]]] = {}
        for entry in filter(None, re.sub(r"\s", "", text).split(",")):
            (server, *parts), tag = entry.split(":"), ""
            for part in parts:
                if not part[0].isdigit():
                    tag = part
                    continue
                first, _, last = part.partition("-")
                self._ranges.setdefault((UUID(server).bytes, tag), []).append([int(first), int(last or first)])

    def _sorted(self) -> list[tuple[tuple[bytes, str], list[list[int]]]]:
        return sorted(self._ranges.items())  # type: ignore[arg-type]

    def __str__(self) -> str:
        return ",".join(
            ":".join([str(UUID(bytes=server)), *[tag] * bool(tag), *(f"{first}-{last}" for first, last in ranges)])
            for (server, tag), ranges in self._sorted()
        )

    def add(self, gtid: Gtid) -> None:
        origin, number = gtid
        if (ranges := self._ranges.get(origin)) and ranges[-1][1] == number - 1:
            ranges[-1][1] = number
            return
        self._ranges[origin] = merged = list[list[int]]()
        for first, last in sorted([*(ranges or ()), [number, number]]):
            if merged and first <= merged[-1][1] + 1:
                merged[-1][1] = max(last, merged[-1][1])
            else:
                merged.append([first, last])

    def includes(self, other: Self) -> bool:
        return all(
            any(low <= first and last <= high for low, high in self._ranges.get(origin, ()))
            for origin, ranges in other._ranges.items()
            for first, last in ranges
        )

    def encoded(self) -> bytes:
        """For COM_BINLOG_DUMP_GTID. The form with tags came with 8.3."""
        entries = self._sorted()
        has_tags = any(tag for (_, tag), _ in entries)
        pieces = [struct.pack("<Q", 1 << 56 | len(entries) << 8 | 1 if has_tags else len(entries))]
        for (server, tag), ranges in entries:
            pieces += [server, (bytes([2 * len(tag)]) + tag.encode()) * has_tags, struct.pack("<Q", len(ranges))]
            pieces += [struct.pack("<QQ", first, last + 1) for first, last in ranges]
        return b"".join(pieces)


class GtidState(Gtids):
    """MariaDB's: the last transaction of each domain."""

    def __init__(self, text: str) -> None:
        entries = sorted(
            (list(map(int, one.split("-"))) for one in text.split(",") if one.strip()), key=lambda one: one[2]
        )
        self._last = {domain: (server, number) for domain, server, number in entries}

    def __str__(self) -> str:
        return ",".join(f"{domain}-{server}-{number}" for domain, (server, number) in sorted(self._last.items()))

    def add(self, gtid: Gtid) -> None:
        (domain, server), number = gtid
        self._last[int(domain)] = (int(server), number)

    def includes(self, other: Self) -> bool:
        return all(self._last.get(domain, (0, 0))[1] >= number for domain, (_, number) in other._last.items())
