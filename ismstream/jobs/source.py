"""A job's files or query as a source for the producer loop. A record's number in its file is its serial."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field
from datetime import date

import pyarrow as pa

from ismstream.jobs.block_splitter import BlockSplitter
from ismstream.model.admission import Admission
from ismstream.model.block import digest
from ismstream.model.columns import RECORD, row_label, tighten
from ismstream.model.errors import BadRow, Diverged, Superseded
from ismstream.model.row_parameters import without_constants
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import Fetch, NewBlock, Source, SourceContext, SourceTable
from ismstream.state.records import Entry, Position


@dataclass(frozen=True)
class Part:
    """One file, or the query."""

    name: str | None
    tables: Callable[[], Generator[pa.Table]]  # reads it from its start


@dataclass(frozen=True)
class JobInput:
    job: int
    date: date
    parts: Sequence[Part] = ()
    committed: Mapping[str | None, Sequence[tuple[int, str]]] = field(
        default_factory=dict
    )  # each block's rows and digest
    reading: Callable[[str, bool], AbstractContextManager[None]] = lambda *_: nullcontext()  # what, and if to compare
    first_block: Callable[[str | None, str], None] = lambda *_: None  # is told its part and digest


class _JobRows(RowSet):
    def digest(self) -> str:
        return _digest(self.rows)


def _digest(rows: pa.Table) -> str:
    """Without the job's parameters, of which a corrected mapping may use others."""
    return digest(tighten(without_constants(rows)))


class JobSource(Source):
    """Reads each part once. To go on at a position it reads from the start, and compares what was committed.

    Its offset is the index of the part. Until it is given an `input`, it serves only resends and replays.
    """

    def __init__(self, context: SourceContext, admit: Admission = nullcontext) -> None:
        super().__init__(context)
        self._admit = admit
        self._service = context.project.batch(context.name)
        self.input = JobInput(0, date.fromtimestamp(context.clock()))
        self._blocks: Generator[Fetch] | None = None
        self._answered: Position | None = None

    def tables(self) -> list[SourceTable]:
        found = []
        for part in self.input.parts:
            with closing(part.tables()) as tables:
                found += [SourceTable(part.name, rows[:0]) for rows in [next(tables, None)] if rows is not None]
        return found

    def start(self) -> Position:
        return Position(self.input.job, self.input.date, 0, 0)

    def fetch(self, position: Position) -> Fetch:
        if self._blocks is None or position != self._answered:
            self.close()
            self._blocks = self._read(position)
        fetch = next(self._blocks, Fetch(position))
        self._answered = fetch.position
        return fetch

    def _read(self, position: Position) -> Generator[Fetch]:
        for at in range(position.offset, len(self.input.parts)):
            part = self.input.parts[at]
            with closing(part.tables()) as tables:
                for rows in self._blocks_of(part, tables, position.serial if at == position.offset else 0):
                    after, upto = (rows.serials[0] - 1, rows.serials[-1]) if rows else (0, 0)
                    self._check(part, rows)
                    block = NewBlock(rows, position.period, position.date, part.name, after, upto)
                    yield Fetch(Position(position.period, position.date, upto, at), block, again=True)

    def _blocks_of(self, part: Part, tables: Iterator[pa.Table], after: int) -> Iterator[RowSet]:
        splitter, what, sent = BlockSplitter(lambda: next(tables, None), self._service), part.name or "the query", 0

        def take(count: int, budget: float = float("inf"), *, compares: bool = False) -> pa.Table | None:
            with self.input.reading(what, compares):
                return splitter.take(count, budget)

        for count, hashed in (committed := self.input.committed.get(part.name, ())):
            if count and ((rows := take(count, compares=True)) is None or _digest(rows) != hashed):
                raise Diverged(
                    f"{what} has changed: records {sent + 1} to {sent + count} are not those that were delivered",
                    "Put them back in their order (a query needs ORDER BY), or clear the targets for a new job.",
                )
            sent += count
        while sent < after and (rows := take(after - sent, self.context.budget)) is not None:
            sent += rows.num_rows
        # A part's first block always has the same size, since a repeated job is known by its digest.
        first = self.context.service.source.fetch_count
        while (rows := take(self.limit if sent else first, self.context.budget)) is not None:
            yield _JobRows(rows, RECORD, range(sent + 1, sent + 1 + rows.num_rows))
            sent += rows.num_rows
        if not (sent or committed) and splitter.empty is not None:  # The sinks still learn its columns.
            yield RowSet(splitter.empty, RECORD, [])

    def _check(self, part: Part, rows: RowSet) -> None:
        limit = self._service.source.max_row_size
        if large := rows.first_larger_than(limit):
            raise BadRow(
                f"{row_label(RECORD, large[0], part.name)} has {large[1]:,} bytes, and the limit is {limit:,}",
                "Raise source.max_row_size (48MB at most).",
            )
        if rows and rows.serials[0] == 1:
            self.input.first_block(part.name, rows.digest())

    def reread(self, entry: Entry) -> RowSet | None:
        """A lost block that no sink has is voided, and the job reads on from its last committed one."""
        holder = self.context.holder
        with self._admit():  # Else it could void the blocks of a later attempt.
            if holder and entry.number > holder.state.job_blocks.rewind(holder.task.id, entry.period):
                raise Superseded("it is lost from Kafka, so its job reads it again", block=entry.number)
        remedy = f"Give it up with `ismstream task skip {self.context.name} {entry.number}`, and run a new job."
        raise Diverged("a sink lacks it, and Kafka no longer has it", remedy, block=entry.number)

    def close(self) -> None:
        if self._blocks is not None:
            self._blocks.close()
        self._blocks = None
