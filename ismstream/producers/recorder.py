"""Turns what a source has fetched into numbered blocks in the ledger."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from ismstream.model.admission import Admission
from ismstream.model.errors import Diverged, IsmError
from ismstream.model.faults import Point, reach
from ismstream.producers.replay import not_replayed, one_block, rows_of_letters
from ismstream.producers.row_set import RowSet
from ismstream.producers.source import Fetch, LeaseHolder, NewBlock, Source
from ismstream.state.ledger import BlockNotes
from ismstream.state.records import DeadLetter, Entry, Position, Task


@dataclass(frozen=True)
class Poll:
    """What one step has recorded, if anything. The last four fields are those of the source's `Fetch`."""

    entry: Entry | None = None
    row_set: RowSet | None = None
    again: bool = False
    waiting: str | None = None
    held: bool = False
    refusal: IsmError | None = None


Record = Callable[[int, BlockNotes], Poll]  # with the generation


class Recorder:
    """Owns a task's position and the number of its last block, for the one thread that produces.

    Each write is refused if another producer has taken the task, or if its last block or position is not the one
    known here. So no number is given twice, and no row is passed over.
    """

    def __init__(self, source: Source, holder: LeaseHolder, admit: Admission = nullcontext) -> None:
        """`admit` is held while a block is recorded, and raises if that may no longer happen."""
        self.source = source
        self._holder = holder
        self._ledger = holder.state.ledger
        self._admit = admit
        # Gets a block that cannot be read again to Kafka. If it is not recorded after that, no sink takes it.
        self.send_first: Callable[[Entry, RowSet | None, BlockNotes], BlockNotes] = lambda _entry, _rows, notes: notes
        self.last_block, task = holder.task.last_block, holder.task
        self._stored = task.position and task.position.as_stored()
        if task.position is None or (task.last_block == 0 and task.origin != source.start_settings):
            self.restart()
        else:
            self.position = task.position

    def restart(self) -> None:
        self._move(self.source.start())

    def _move(self, position: Position) -> None:
        task, owner = self._holder.task.id, self._holder.owner
        self._ledger.move(task, owner, self.last_block, self._stored, position, self.source.start_settings)
        self._is_at(position)

    def _is_at(self, position: Position) -> None:
        self.position, self._stored = position, position.as_stored()

    def is_stored_in(self, task: Task) -> bool:
        return (task.last_block, task.position) == (self.last_block, self._stored)

    def poll(self, generation: int = 0, notes: BlockNotes | None = None) -> Poll:
        return self.record(self.source.fetch(self.position), generation, notes or BlockNotes())

    def record(self, fetch: Fetch, generation: int, notes: BlockNotes) -> Poll:
        if (block := fetch.block) is None:
            if fetch.restarts:
                self._move(fetch.position)
            elif fetch.position != self.position:
                self._ledger.amend(
                    self._holder.task.id, self._holder.owner, self.last_block, self._stored, fetch.position
                )
                self._is_at(fetch.position)
            if notes.advance:
                self._holder.state.backfills.advance(notes.advance)
            return Poll(again=fetch.again, waiting=fetch.waiting, held=fetch.held, refusal=fetch.refusal)
        if block.rows:
            block = replace(block, rows=self.source.hidden(block.rows, block.table))
        notes = replace(
            notes,
            found_in=block.found_in,
            late_rows=len(block.rows or ()) * bool(block.found_in),
            end_markers=block.withheld,
            ends_watch=fetch.restarts,
        )
        if block.end_reached:
            reach(Point.BEFORE_RESET)
        entry = replace(
            self._entry(block, generation), replay_for=notes.replayed[0].sinks if notes.replayed else block.sinks
        )
        if not block.can_reread:
            notes = self.send_first(entry, block.rows, notes)
        entry = self._append(entry, fetch.position, notes)
        if block.end_reached:
            reach(Point.AFTER_RESET)
        return Poll(entry, block.rows, fetch.again, fetch.waiting, fetch.held, fetch.refusal)

    def replay(self, generation: int = 0, notes: BlockNotes | None = None) -> Poll:
        """Make the next block of the dead letters that an operator wants delivered."""
        letters, context = self._holder.state.letters, self.source.context
        wanted = letters.wanted(self._holder.task.id)
        chosen: Sequence[DeadLetter] = one_block(wanted, context.service.source.fetch_count, context.budget)
        if not chosen:
            letters.end_replay(self._holder.task.id)
            return Poll(again=True)
        if fetch := self.source.replay(self.position, chosen):
            if kept := [one for one in chosen if one.id in fetch.kept]:
                reasons = {one.id: {"reason": not_replayed(one, fetch.kept[one.id])} for one in kept}
                letters.decide(self._holder.task.id, "kept", reasons)
            outcome = self.record(
                fetch, generation, replace(notes or BlockNotes(), replayed=chosen if fetch.is_replay else ())
            )
            return replace(outcome, again=outcome.again or not outcome.held)
        first, rows = chosen[0], rows_of_letters(chosen)
        block = NewBlock(rows, first.period, first.date, first.table, first.serial - 1, chosen[-1].serial)
        entry = replace(self._entry(block, generation), late=sorted(set(rows.serials)), replay_for=first.sinks)
        self._append(entry, self.position, replace(notes or BlockNotes(), replayed=chosen))
        reach(Point.REPLAY_RECORDED)
        return Poll(entry, rows, again=True)

    def _entry(self, block: NewBlock, generation: int) -> Entry:
        now, serials = self.source.context.clock(), block.rows.serials if block.rows else []
        return Entry(
            number=self.last_block + 1,
            generation=generation,
            period=block.period,
            date=block.date,
            table=block.table,
            after=block.after,
            upto=block.upto,
            first_serial=serials[0] if serials else None,
            last_serial=serials[-1] if serials else None,
            row_count=len(serials),
            digest=block.rows.digest() if block.rows else "",
            fetched_at=now,
            end_reached=block.end_reached,
            late=block.late,
            gaps=list(block.gaps),
            recheck_at=now if block.is_watched else None,
            offsets=block.offsets,
            backfill=block.backfill,
        )

    def _append(self, entry: Entry, position: Position, notes: BlockNotes) -> Entry:
        if notes.backlog and notes.backlog.rows is not None:
            notes = replace(notes, backlog=replace(notes.backlog, rows=max(0, notes.backlog.rows - entry.row_count)))
        with self._admit():
            reach(Point.BEFORE_LEDGER)
            self._ledger.append(self._holder.task.id, self._holder.owner, entry, self._stored, position, notes)
            reach(Point.AFTER_LEDGER)
        self.last_block = entry.number
        self._is_at(position)
        return entry

    def reread(self, entry: Entry, *, accept: bool = False) -> tuple[Entry, RowSet | None]:
        """A recorded block's rows, which must not have changed. With `accept` they may, and the entry is then new."""
        if entry.replay_for and not (entry.offsets or entry.backfill):
            letters = self._holder.state.letters.replayed_by(self._holder.task.id, entry.number)
            return entry, rows_of_letters(list(letters))
        rows, name = self.source.reread(entry), self.source.context.name
        rows = rows and self.source.hidden(rows, entry.table)
        if rows is None or (digest := rows.digest()) == entry.digest:
            return entry, rows
        if not accept:
            counts = (
                f"{len(rows)} rows instead of {entry.row_count}" if len(rows) != entry.row_count else "other values"
            )
            raise Diverged(
                f"it must be read from the source again, which now has {counts} at {entry.serials}",
                f"Take the rows as they are now with `ismstream task resend {name} --accept-changes`, "
                f"or give them up with `ismstream task skip {name} {entry.number}`.",
                block=entry.number,
            )
        first, last = (rows.serials[0], rows.serials[-1]) if rows else (None, None)
        return replace(entry, first_serial=first, last_serial=last, row_count=len(rows), digest=digest), rows
