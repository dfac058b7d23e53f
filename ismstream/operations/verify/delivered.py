"""The source rows that a sink's checkpoint covers, in the order in which they were applied."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ismstream.model.clock import wall_clock
from ismstream.model.errors import NoSuchTable
from ismstream.producers.replay import rows_of_letters
from ismstream.producers.row_set import RowSet
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.position import SerialPosition
from ismstream.producers.sources.serial.reader import SCAN_ROWS, PeriodView, SerialReader
from ismstream.sinks.checkpoint import Checkpoint
from ismstream.state.dead_letter_rows import locate
from ismstream.state.records import DeadLetter, Entry, Task
from ismstream.state.store import State


@dataclass(frozen=True)
class Span:
    view: PeriodView
    after: int
    upto: int
    given_up: bool = False
    entry: Entry | None = None  # of late rows or of a replay, which are not all the rows in their range


def without(spans: Iterable[Span], others: Sequence[Span]) -> list[Span]:
    """What remains of the spans outside the others."""
    found = []
    for span in spans:
        after = span.after
        for other in sorted((one for one in others if one.view == span.view), key=lambda one: one.after):
            if after < min(other.after, span.upto):
                found.append(replace(span, after=after, upto=min(other.after, span.upto)))
            after = max(after, other.upto)
        found += [replace(span, after=after)] * (after < span.upto)
    return found


def backfilled(state: State, task: Task, sink: str, block: int) -> list[Span]:
    """The ranges that backfills have given a sink up to a block, in their order and each once."""
    entries = state.ledger.entries(task.id, task.sinks[sink].joined_after + 1, block, behind=True)
    own = (one for one in entries if sink in (one.replay_for or ()))
    own = (one for one in own if one.backfill and one.backfill.get("covers") == task.sinks[sink].destination)
    spans: list[Span] = []
    for entry in sorted((one for one in own if not one.void), key=lambda one: (one.period, one.after)):
        span = Span(PeriodView(entry.period, entry.date, entry.table), entry.after, entry.upto)
        if spans and spans[-1].view == span.view and span.after <= spans[-1].upto:
            spans[-1] = replace(spans[-1], upto=max(spans[-1].upto, span.upto))
        else:
            spans.append(span)
    return spans


def has_history(task: Task, sink: str, filled: Sequence[Span]) -> bool:
    """Whether a backfill has given it all rows from before its first block."""
    return bool(filled) and not task.sinks[sink].lacks_history


class Delivered:
    def __init__(
        self,
        source: SerialReader,
        state: State,
        task: Task,
        sink: str,
        checkpoint: Checkpoint,
        joined: int | None = None,
    ) -> None:
        """With `joined`, as if the sink had begun after that block."""
        self._joined = task.sinks[sink].joined_after if joined is None else joined
        self._source = source
        self._periods = Periods(source, wall_clock)
        self._state = state
        self._task = task
        self._sink = sink
        self._checkpoint = checkpoint
        self._late: dict[int, set[int]] = defaultdict(set)  # by period
        self._replays: set[int] = set()
        self.unseen: list[str] = []  # Why the target may rightly hold rows that are not among these.
        self.left_out = 0
        self.spans = self._visible(self._read_ledger())
        self._letters = self._read_letters()

    def _read_ledger(self) -> list[Span]:
        task, spans, reached, joined = self._task, list[Span](), dict[int, int](), self._joined
        filled = backfilled(self._state, task, self._sink, self._checkpoint.block)
        for entry in self._state.ledger.entries(task.id, joined + 1, task.last_block):
            view, applied = PeriodView(entry.period, entry.date, entry.table), self._checkpoint.has(entry.number)
            if entry.backfill:
                continue
            if entry.late is not None:
                if entry.replay_for:
                    self._replays.add(entry.number)
                else:
                    self._late[entry.period].update(entry.late)
                if applied and self._sink in (entry.replay_for or [self._sink]):
                    spans.append(Span(view, entry.after, entry.upto, entry.void, entry))
                continue
            if not reached and (joined or entry.after > 0) and not has_history(task, self._sink, filled):
                self.unseen.append(f"the sink began after serial {entry.after}, so earlier rows are not compared")
            # What lies between two entries was in blocks that are pruned, and those were applied.
            before = Span(view, min(reached.get(entry.period, entry.after), entry.after), entry.after)
            reached[entry.period] = entry.upto
            for span in [before, Span(view, entry.after, entry.upto, entry.void)] if applied else ():
                if spans and spans[-1] == replace(span, after=spans[-1].after, upto=span.after):
                    spans[-1] = replace(spans[-1], upto=span.upto)
                elif span.after < span.upto:
                    spans.append(span)
        spans = self._up_to_checkpoint(spans)
        return [*without(filled, [span for span in spans if span.entry is None]), *spans]

    def _up_to_checkpoint(self, spans: list[Span]) -> list[Span]:
        """After a restore of the state database, the target has blocks that the ledger lacks."""
        checkpoint, position = self._checkpoint, self._task.position
        entry = self._state.ledger.get(self._task.id, checkpoint.block)
        is_known = entry.is_marked_by(checkpoint.bounds) if entry else checkpoint.block <= self._task.last_block
        if is_known or checkpoint.serial is None or position is None:
            return spans
        view = self._source.view(position.period, position.date)
        after = min((span.after for span in spans if span.view == view), default=position.serial)
        return [*(span for span in spans if span.view != view), Span(view, after, checkpoint.serial)]

    def _visible(self, spans: list[Span]) -> list[Span]:
        position = self._task.position
        if not (self._periods.in_place and position and position.period > 1):
            return spans
        self.unseen.append("the source is emptied at each reset, so only its present rows are compared")
        current = [
            span for span in spans if span.view.period >= position.period - SerialPosition.of(position).rewinding
        ]
        restarts = [at for at, span in enumerate(current) if span.after <= 0 and span.entry is None]
        return current[restarts[-1] :] if restarts else []

    def _read_letters(self) -> dict[tuple[int, int | None], list[DeadLetter]]:
        """By period and replay."""
        letters: dict[tuple[int, int | None], list[DeadLetter]] = defaultdict(list)
        for letter in self._state.letters.of_blocks(self._task.id, 1, self._task.last_block, self._checkpoint.letters):
            if self._sink in letter.sinks and self._checkpoint.has(letter.block):
                letters[letter.period, letter.block if letter.block in self._replays else None].append(letter)
                self.left_out += letter.replay is None or not self._checkpoint.has(letter.replay)
        for some in letters.values():
            some.sort(key=_serial)
        return letters

    def batches(self, spans: Iterable[Span], limit: int = SCAN_ROWS) -> Iterator[tuple[Span, RowSet]]:
        """The rows of these spans, without those that became dead letters."""
        for span in spans:
            own = self._letters[span.view.period, span.entry.number if span.entry and span.entry.replay_for else None]
            try:
                for row_set in filter(None, self._read(span, limit)):
                    near = own[
                        bisect_left(own, row_set.serials[0], key=_serial) : bisect_right(
                            own, row_set.serials[-1], key=_serial
                        )
                    ]
                    dead = locate(near, row_set.rows, row_set.serials)
                    yield span, row_set.keep([at not in dead for at in range(len(row_set))]) if dead else row_set
            except NoSuchTable as error:
                if not self._source.is_still_to_come(span.view, error):
                    raise
                self.unseen.append(f"the source table {span.view.table} is gone, so its rows are not compared")

    def _read(self, span: Span, limit: int) -> Iterator[RowSet]:
        if span.entry and span.entry.replay_for:
            yield rows_of_letters(list(self._state.letters.replayed_by(self._task.id, span.entry.number)))
            return
        if span.entry:
            batches = iter([self._source.between(span.view, span.after, span.upto, span.entry.late or ())])
        else:
            batches = self._source.scan(span.view, span.after, span.upto, limit)
        late = set() if span.entry else self._late[span.view.period]
        without_markers = self._periods.marker_filter(span.view)
        for row_set in batches:
            if late:
                row_set = row_set.keep([serial not in late for serial in row_set.serials])
            yield without_markers(row_set)


def _serial(letter: DeadLetter) -> int:
    return letter.serial
