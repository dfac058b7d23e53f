"""A slot's stream of messages, cut into batches between transactions."""

import struct
import threading
import time
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import psycopg

from ismstream.databases.log.positions import NO_END, Limits
from ismstream.databases.postgresql.log.connection import ReplicationConnection, show_lsn
from ismstream.databases.postgresql.log.pgoutput import PADDING, Batch, SentTable, Transaction
from ismstream.databases.session import Server
from ismstream.model.errors import Unavailable

EPOCH = 946_684_800  # 2000-01-01, from which the protocol counts
_HEAD = 25  # bytes before each message: two positions and the time of sending
_CHANGES = frozenset(b"IUDT")
_KEEPALIVE, _BEGIN, _COMMIT, _RELATION = b"kBCR"
_STATUS_SECONDS = 0.5
_SILENCE_SECONDS = 90  # A sender that is passing over a large transaction answers every 30 s.
# How long further transactions are gathered while they are fresh, and behind a backlog. Blocks that came faster
# than a sink commits them would only queue up. A lull ends a batch at once.
_FRESH_SECONDS, _GATHER_SECONDS, _GATHER_BEHIND_SECONDS, _LULL_SECONDS = 0.25, 0.05, 1.0, 0.015
_NAP_SECONDS = 0.005  # in which messages pile up, so that one system call reads many


class Place(NamedTuple):
    """All transactions that committed before `lsn`, and the next one's changes up to `change_lsn`."""

    lsn: int
    change_lsn: int = 0


class Stream:
    """Reads on from a place. Its own thread answers the server while the reader is busy elsewhere."""

    def __init__(self, server: Server, slot: str, publication: str, start: Place) -> None:
        self.place = start  # after the last batch
        self.confirmed = 0  # up to here the server may forget
        self.is_behind = False  # whether the last transaction had waited at the server
        self._data, self._starts = bytearray(), array("q")
        self._transactions: list[Transaction] = []
        self._ends: list[int] = []  # of those that are complete
        self._tables: dict[int, SentTable] = {}
        self._latest: dict[int, SentTable] = {}
        self._redefined: list[tuple[int, SentTable]] = []
        self._reached, self._skip_upto = start
        self._silence = self._status_at = 0.0
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._connection = ReplicationConnection(server)
        names = '"' + publication.replace('"', '""').replace("'", "''") + '"'
        try:
            self._connection.run(
                f'START_REPLICATION SLOT "{slot}" LOGICAL {show_lsn(start.lsn)} '
                f"(proto_version '1', publication_names '{names}')"
            )
        except BaseException:
            self._connection.close()
            raise
        threading.Thread(target=self._keep_alive, name=f"{slot} status", daemon=True).start()

    def _keep_alive(self) -> None:
        with suppress(psycopg.Error):  # The reader meets the same error.
            while not self._closed.wait(_STATUS_SECONDS):
                with self._lock:
                    if not self._closed.is_set():
                        self._send_status(ask=False)

    def _send_status(self, *, ask: bool) -> None:
        """With `ask`, the server says how far it has read."""
        now = int((time.time() - EPOCH) * 1e6)
        status = struct.pack(">cQQQq?", b"r", self._reached, self.confirmed, self.confirmed, now, ask)
        self._connection.libpq.put_copy_data(status)
        self._connection.libpq.flush()
        self._status_at = time.monotonic()

    def close(self) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._closed.set()
                with suppress(psycopg.Error):
                    self._send_status(ask=False)
                self._connection.close()

    @property
    def _is_open(self) -> bool:
        return len(self._transactions) > len(self._ends)

    def read(self, limits: Limits, patience: float, upto: int = NO_END) -> Batch:
        """Whole transactions that committed before `upto`, or a part of one that is too large. It may be empty."""
        deadline, is_gathering = time.monotonic() + patience, False
        with self._lock, self._connection.errors():
            self._send_status(ask=upto != NO_END)
            while True:
                is_whole = not self._ends and not self.place.change_lsn
                is_enough = self._drain(limits.changes, limits.size, limits.transaction_size if is_whole else 0, upto)
                now = time.monotonic()
                if self._ends and not is_gathering:
                    deadline, is_gathering = now + (_GATHER_BEHIND_SECONDS if self.is_behind else _GATHER_SECONDS), True
                elif is_gathering and not self.is_behind:
                    deadline = min(deadline, now + _GATHER_SECONDS)
                if is_enough or now >= deadline:
                    break
                is_heard = self._wait(min(_LULL_SECONDS, deadline - now) if is_gathering else deadline - now)
                if not is_heard and is_gathering and not self._is_open:
                    break
            count = sum(one.lsn < upto for one in self._transactions[: self._before_redefinition()])
            is_too_large = len(self._data) > (limits.size if self.place.change_lsn else limits.transaction_size)
            if is_too_large and not self._ends and self._transactions[0].lsn < upto:
                return self._take(0, bisect_left(range(len(self._starts)), self._lsn_of(-1), key=self._lsn_of), upto)
            return self._take(count, 0, upto)

    def _lsn_of(self, change: int) -> int:
        start = self._starts[change] - _HEAD
        return int.from_bytes(self._data[start + 1 : start + 9])

    def _can_be_cut(self) -> bool:
        """A transaction is split between two records of the log, since the rows of one share their LSN."""
        return bool(self._ends) or self._lsn_of(0) != self._lsn_of(-1)

    def pass_over(self, end: Place, tables: Collection[int]) -> list[list[int]]:
        """From a stream's start. Returns the LSN, time and id of the first transactions on these tables before it."""
        seen: dict[int, list[int]] = {}
        while self.place < Place(end.lsn) and len(seen) < 2:
            batch = self.read(Limits(10**5, 2**22, 2**22), 0.1, end.lsn)
            seen |= {one.lsn: list(one[1:]) for one in batch.transactions_on(tables)}
        self.place, self._skip_upto = end, end.change_lsn
        return list(seen.values())

    def read_to(self, end: Place) -> Batch:
        """Exactly the changes up to a place that an earlier `read` has reached."""
        with self._lock, self._connection.errors():
            while True:
                count = sum(one.lsn < end.lsn for one in self._transactions[: len(self._ends)])
                following, later = next(iter(self._transactions[count:]), None), self._transactions[count + 1 :]
                is_there = following.lsn >= end.lsn if following else self._reached >= end.lsn
                if is_there and not end.change_lsn:
                    return self._take(count, 0, end.lsn)
                if is_there and following:
                    stop = later[0].first if later else len(self._starts)
                    part = bisect_right(range(following.first, stop), end.change_lsn, key=self._lsn_of)
                    if following.first + part < stop or len(self._ends) > count:
                        return self._take(count, part, end.lsn)
                if not self._drain(len(self._starts) + 1000, len(self._data) + 2**20, 0, NO_END):
                    self._send_status(ask=True)
                    self._wait(0.05)

    def _wait(self, seconds: float) -> bool:
        started = time.monotonic()
        if started > self._status_at + _STATUS_SECONDS:
            self._send_status(ask=False)
        if self._connection.receive(0):
            self._silence = 0.0
            return True
        time.sleep(min(seconds, _NAP_SECONDS))
        if self._connection.receive(max(0.0, seconds - _NAP_SECONDS)):
            self._silence = 0.0
            return True
        earlier, self._silence = self._silence, self._silence + time.monotonic() - started
        if int(self._silence) > int(earlier):
            self._send_status(ask=True)
        if self._silence > (limit := max(_SILENCE_SECONDS, self._connection.server.timeout)):
            raise self._connection.silence(limit)
        return False

    def _drain(self, changes: int, size: int, first_size: int, upto: int) -> bool:
        """Take the messages that libpq holds. True if a limit or `upto` is reached.

        While no transaction is complete, the bytes may grow to `first_size`.
        """
        data, starts, ends, transactions = self._data, self._starts, self._ends, self._transactions
        next_message, ceiling = self._connection.libpq.get_copy_data, max(size, first_size)
        if self._reached >= upto or (transactions and transactions[-1].lsn >= upto):
            return True
        if len(data) > ceiling and self._can_be_cut():
            return True
        while True:
            length, message = next_message(1)
            if length <= 0:
                if length:
                    self._ended()
                return False
            if message[0] == _KEEPALIVE:
                if not self._is_open:
                    self._reached = max(self._reached, int.from_bytes(message[1:9]))
                if message[17]:
                    self._send_status(ask=False)
                if self._reached >= upto:
                    return True
            elif (kind := message[_HEAD]) in _CHANGES:
                if self._skip_upto and int.from_bytes(message[1:9]) <= self._skip_upto:
                    continue
                starts.append(len(data) + _HEAD)
                data += message
                if len(data) > ceiling and self._can_be_cut():
                    return True
            elif kind == _BEGIN:
                transactions.append(Transaction(len(starts), *struct.unpack_from(">QqI", message, _HEAD + 1)))
                if transactions[-1].lsn >= upto:
                    return True
            elif kind == _COMMIT:
                sent_at, end, committed_at = struct.unpack_from(">q10xQq", message, 17)
                self._reached, self.is_behind, ceiling = end, sent_at - committed_at > _FRESH_SECONDS * 1e6, size
                self._skip_upto = 0
                ends.append(end)
                if len(starts) >= changes or len(data) > size or end >= upto:
                    return True
            elif kind == _RELATION:
                table = SentTable.read(bytes(message[_HEAD:]))
                if self._latest.get(table.oid) != table:
                    self._redefined.append((len(starts), table))
                    self._latest[table.oid] = table

    def _ended(self) -> None:
        self._connection.answer(1)  # It raises the server's error, if there is one.
        raise Unavailable(f"{self._connection.server.name} has ended the replication")

    def _before_redefinition(self) -> int:
        """How many complete transactions to take: one that alters a table begins a batch."""
        seen, whole = set(self._tables), self._transactions[: len(self._ends)]
        for place, table in self._redefined:
            if table.oid in seen and (count := sum(one.first <= place for one in self._transactions) - 1) > 0:
                return min(count, len(whole))
            seen.add(table.oid)
        return len(whole)

    def _take(self, count: int, part: int, upto: int) -> Batch:
        """So many complete transactions, and `part` changes of the next."""
        rest = self._transactions[count:]
        cut = rest[0].first + part if rest else len(self._starts)
        if part:
            self.place = Place(self._ends[count - 1] if count else self.place.lsn, self._lsn_of(cut - 1))
        elif count or not self.place.change_lsn:
            # Nothing commits between the last transaction that is taken and the next one's commit.
            reached = min(upto, rest[0].lsn if rest else self._reached)
            self.place = Place(max(reached, self._ends[count - 1] if count else self.place.lsn))
        taken = self._transactions[: count + bool(part)]
        if not cut and not count:
            return Batch(bytearray(PADDING), np.empty(0, np.int64), [], {}, [])
        starts = np.array(self._starts, np.int64)
        size = int(starts[cut]) - _HEAD if cut < len(starts) else len(self._data)
        data, self._data = self._data, self._data[size:]
        data[size:] = PADDING
        batch = Batch(data, starts[:cut], taken, dict(self._tables), [one for one in self._redefined if one[0] < cut])
        self._starts = array("q", (starts[cut:] - size).tobytes())
        self._transactions = [one._replace(first=max(0, one.first - cut)) for one in rest]
        self._ends = self._ends[count:]
        self._tables |= {table.oid: table for _, table in batch.redefined}
        self._redefined = [(place - cut, table) for place, table in self._redefined if place >= cut]
        return batch
