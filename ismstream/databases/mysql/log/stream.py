"""The log's transactions, cut into batches."""

import time
from collections.abc import Callable, Generator
from dataclasses import dataclass, field

from ismstream.databases.log.positions import Limits, Timeline
from ismstream.databases.mysql.log.dump import Dump, NotInLog
from ismstream.databases.mysql.log.events import Begin, End, Parser, Part, Rows, Text, Xa
from ismstream.databases.mysql.log.prepared import Prepared
from ismstream.databases.mysql.log.server import BinaryLog, Place
from ismstream.databases.mysql.log.statements import Statement, read_statement
from ismstream.model.cascades import Name
from ismstream.model.errors import Unavailable

# How long further transactions are gathered while they are fresh, and behind a backlog. A lull ends a batch at once.
_FRESH_SECONDS, _GATHER_SECONDS, _GATHER_BEHIND_SECONDS, _LULL_SECONDS = 1.25, 0.05, 1.0, 0.015


@dataclass(slots=True)
class Transaction:
    begin: Begin
    rows: list[Rows] = field(default_factory=list)
    statements: list[Statement] = field(default_factory=list)
    size: int = 0


class Stream:
    """Reads on from a place. A transaction with a statement that matters is a batch of its own."""

    def __init__(
        self,
        log: Callable[[], BinaryLog],
        timeline: Timeline | None,
        start: Place,
        is_wanted: Callable[[Name], bool],
        matters: Callable[[Statement], bool],
    ) -> None:
        self.is_behind = False  # whether the last transaction had waited at the server
        self.row_bytes = 100.0  # that a change is expected to take
        self._dump = dump = Dump(log(), timeline, start)
        self._gtids = None if start.gtids is None or not dump.log.has_gtids else dump.log.gtids(start.gtids)
        self._lsn, _, self._part, self._event = start
        self._is_wanted, self._matters = is_wanted, matters
        self._parts = self._committed(Prepared(log, dump, is_wanted))
        self._whole: list[Transaction] = []
        self._open: Transaction | None = None
        self._ending: End | None = None  # of the open one, which has to wait for the next batch
        self._savepoints: dict[str, int] = {}
        self._upto = self._size = 0  # of the open one's rows, and of the whole ones'
        self._count = 0  # the whole ones' events, each of which has a change or more
        self._last: Begin | None = None

    @property
    def place(self) -> Place:
        """After the last batch."""
        if last := self._last:
            self._event = [last.lsn, last.checksum, last.gtid[1] if last.gtid else 0]
        return Place(self._lsn, None if self._gtids is None else str(self._gtids), self._part, self._event)

    @property
    def lsn(self) -> int:
        return self._lsn

    def close(self) -> None:
        self._parts.close()
        self._dump.close()

    def _committed(self, prepared: Prepared) -> Generator[Part | None]:
        parts = iter(Parser(self._dump, self._is_wanted))
        for part in parts:
            if type(part) is not Xa:
                yield part
            elif self._open is not None:
                begin = self._open.begin
                yield from prepared.hold(begin, parts) if part.verb == "START" else prepared.settle(part, begin.lsn)

    def read(self, limits: Limits, patience: float, upto: int) -> list[Transaction]:
        """Whole transactions that begin before `upto`, or a part of one that is too large. There may be none."""
        deadline, is_gathering, reads = time.monotonic() + patience, False, self._dump.reads
        usual, self._dump.patience = min(limits.size, limits.transaction_size), patience
        enough = min(usual, limits.changes * self.row_bytes)
        while self._lsn < upto:
            if (part := self._ending or next(self._parts)) is None:
                if (is_gathering and not self._open) or time.monotonic() >= deadline:
                    break
            elif type(part) is not End:
                self._add(part)
                size = self._size + self._open.size if self._open else 0
                if size > usual and self._whole:
                    break
                if size > (usual if self._part else limits.transaction_size):
                    return self._split(self._upto)
            elif not self._end(part) or self._size >= enough or self._count >= limits.changes:
                break
            elif self._dump.reads != reads or (self._whole and not is_gathering):  # What has come is taken at once.
                now, reads = time.monotonic(), self._dump.reads
                if self._whole:
                    longest = now + (_GATHER_BEHIND_SECONDS if self.is_behind else _GATHER_SECONDS)
                    deadline, is_gathering = min(deadline, longest) if is_gathering else longest, True
                if now >= deadline:
                    break
                self._dump.patience = _LULL_SECONDS if is_gathering else deadline - now
        return self._take()

    def read_to(self, end: Place) -> list[Transaction]:
        """Exactly the changes up to a place that an earlier `read` has reached, on this server or another."""
        gtids = None if end.gtids is None or self._gtids is None else self._dump.log.gtids(end.gtids)
        server, heard_at = self._dump.log.session.server, time.monotonic()
        while True:
            is_there = self._gtids.includes(gtids) if self._gtids and gtids else self._lsn >= end.lsn
            if is_there and not end.part:
                return self._take()
            if is_there and self._open and self._upto >= end.part:
                return self._take() + self._split(end.part)
            if isinstance(part := self._ending or next(self._parts), End):
                self._end(part, may_wait=False)
            elif part is not None:
                self._add(part)
                heard_at = time.monotonic()
            if time.monotonic() > heard_at + server.timeout:
                raise Unavailable(f"{server.name} does not send a block's changes again")

    def _take(self) -> list[Transaction]:
        taken, self._whole, self._size, self._count = self._whole, [], 0, 0
        return taken

    def _split(self, upto: int) -> list[Transaction]:
        assert self._open is not None
        taken, self._open = self._open, Transaction(self._open.begin)
        if taken.rows and (beyond := taken.rows[-1].upto - upto) > 0:  # Another server cuts its events elsewhere.
            last = taken.rows.pop()
            taken.rows.append(last._replace(images=last.images and last.images[:-beyond]))
            self._open.rows.append(last._replace(images=last.images and last.images[-beyond:]))
        self._part, self._last = upto, taken.begin
        return [taken]

    def _add(self, part: Part) -> None:
        if type(part) is Begin:
            if self._part and self._event and (part.gtid[1] if part.gtid else 0) != self._event[2]:
                raise NotInLog("it has another transaction in the place of one that is partly delivered")
            self._open, self._upto, self._savepoints = Transaction(part), 0, {}
            self._lsn = max(self._lsn, part.lsn)
        elif self._open is None:
            raise NotInLog("the position is in the middle of a transaction, as after a restore")
        elif type(part) is Rows:
            self._upto, new = part.upto, part.upto - self._part
            if new > 0:
                rows = part._replace(images=part.images[-new:]) if part.images and new < len(part.images) else part
                self._open.rows.append(rows)
                self._open.size += len(rows.images or b" ")
        elif type(part) is Text and (statement := read_statement(part)):
            self._add_statement(self._open, statement)

    def _add_statement(self, transaction: Transaction, statement: Statement) -> None:
        """Rows that were rolled back are logged if the transaction has also written what cannot be."""
        if statement.verb == "savepoint":
            self._savepoints[statement.savepoint] = self._upto
        elif statement.verb == "rollback":
            kept = self._savepoints.get(statement.savepoint, 0)
            transaction.rows = [rows for rows in transaction.rows if rows.upto <= kept]
            if kept < self._part <= self._upto:  # Some are delivered, and nothing says of which tables.
                transaction.statements.append(Statement("replace", (("", ""),)))
        elif self._upto >= self._part and self._matters(statement):
            transaction.statements.append(statement)

    def _end(self, end: End, *, may_wait: bool = True) -> bool:
        """Returns whether the batch may go on."""
        if (transaction := self._open) is None:
            self._lsn = max(self._lsn, end.lsn)
            return True
        if transaction.statements and self._whole and may_wait:
            self._ending = end
            return False
        self._lsn, self._part, self._open, self._ending = max(self._lsn, end.lsn), 0, None, None
        self._last = begin = transaction.begin
        self.is_behind = time.time() + self._dump.clock_offset - begin.committed_at / 1e6 > _FRESH_SECONDS
        if self._gtids is not None and begin.gtid:
            self._gtids.add(begin.gtid)
        if transaction.rows or transaction.statements:
            self._whole.append(transaction)
            self._size += transaction.size
            self._count += len(transaction.rows)
        return not transaction.statements
