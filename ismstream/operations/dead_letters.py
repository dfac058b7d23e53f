"""`ismstream dead-letters`: lists them, and marks them to be replayed or discarded."""

import time
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from ismstream.config.project import Project
from ismstream.config.timestamp import TimestampSource
from ismstream.databases.pool import Databases
from ismstream.model.clock import iso_time, wall_clock
from ismstream.model.columns import as_dicts
from ismstream.model.errors import Diverged, WrongCall
from ismstream.model.table_changes import info_of
from ismstream.producers.privacy import Privacy
from ismstream.producers.source import SourceContext
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
from ismstream.producers.sources.timestamp.source import TimestampReader
from ismstream.state.audit import AuditEvent
from ismstream.state.dead_letter_rows import pack_row, row_of
from ismstream.state.records import DeadLetter, DeadLetterState, Task
from ismstream.state.store import State


@dataclass(frozen=True)
class ShownLetter:
    id: int
    serial: int
    date: str
    block: int
    sink: str
    sinks: list[str]
    reason: str
    failed_at: str
    replaying: bool
    row: dict[str, Any]
    source: str | None  # its table or file
    failed_again: bool = False  # in a replay


@dataclass(frozen=True)
class Narrowing:
    """What a page has shown."""

    search: str | None = None  # in the serial, the sink, the table, the reason or a value
    upto: int | None = None  # the highest id
    count: int | None = None  # more than which are refused


class DeadLetters:
    def __init__(
        self,
        project: Project,
        state: State,
        task: Task,
        serials: Collection[int],
        ids: Collection[int],
        narrowing: Narrowing | None = None,
    ) -> None:
        """Those with one of these serials or ids, or all if neither is given."""
        self._project = project
        self._state = state
        self._task = task
        self._decided: set[int] = set()
        self._serials = set(serials)
        self._ids = set(ids)
        self._narrowing = narrowing or Narrowing()

    def _chosen(self) -> Iterator[DeadLetter]:
        search, upto = (self._narrowing.search or "").strip().casefold(), self._narrowing.upto
        for letter in self._state.letters.pending(self._task):
            is_named = not (self._serials or self._ids) or letter.serial in self._serials or letter.id in self._ids
            if is_named and letter.id <= (upto or letter.id) and (not search or _mentions(letter, search)):
                yield letter

    def ids(self) -> dict[int, bool]:
        """With whether each still waits for a decision."""
        return {letter.id: letter.fate == "kept" for letter in self._chosen()}

    def shown(self, after: int = 0) -> Iterator[ShownLetter]:
        replays = self._state.letters.replaying_blocks(self._task.id)
        for letter in (letter for letter in self._chosen() if letter.id > after):
            yield ShownLetter(
                id=letter.id,
                serial=letter.serial,
                date=f"{letter.date:%Y%m%d}",
                block=letter.block,
                sink=letter.sink,
                sinks=letter.sinks,
                reason=letter.reason,
                failed_at=iso_time(letter.failed_at),
                replaying=letter.fate != "kept",
                row=as_dicts(row_of(letter))[0],
                source=letter.table,
                failed_again=letter.block in replays,
            )

    def waiting(self) -> dict[int, int]:
        """The serial of each that can still be replayed or discarded, by id. Refuses a choice that names no such."""
        fates = ("kept", "wanted") if self._narrowing.count is None else ("kept",)  # as the page has counted them
        found = {letter.id: letter.serial for letter in self._chosen() if letter.fate in fates}
        for what, unknown in (("serial", self._serials - set(found.values())), ("id", self._ids - set(found))):
            if unknown:
                raise WrongCall(
                    f"no dead letter with {what} {min(unknown)} is waiting",
                    f"See `ismstream dead-letters list {self._task.service}`.",
                )
        if self._narrowing.count is not None and len(found) > self._narrowing.count:
            raise WrongCall(f"there are {len(found):,} by now, and not {self._narrowing.count:,}", "Look again.")
        return found

    def _decide(self, caller: str, action: str, fate: DeadLetterState, changes: dict[int, dict[str, bytes]]) -> int:
        serials = [str(letter.serial) for letter in islice((one for one in self._chosen() if one.id in changes), 20)]
        if count := self._state.letters.decide(self._task.id, fate, changes):
            detail = f"{count}, with serial{'s' * (count > 1)} {', '.join(serials)}{', ...' * (len(changes) > 20)}"
            self._state.audit.record(AuditEvent(caller, self._task.service, f"dead-letters {action}", detail))
        self._decided = set(changes)
        return count

    def outcome_of_replay(self, patience: float) -> str | None:
        """None if it is not known in that time."""
        letters, deadline = self._state.letters, time.monotonic() + patience
        while self._decided and time.monotonic() < deadline:
            task = self._state.tasks.get(self._task.service)
            left = [letter for letter in letters.pending(task) if letter.id in self._decided]
            if all(letter.fate == "kept" for letter in left):
                blocks = letters.replays_of(task.id, self._decided)
                again = [one for block in sorted(blocks) for one in letters.of_blocks(task.id, block, block)]
                failed = f"; failed again: {len(again):,}, since {again[0].reason}" if again else ""
                kept = f"; kept: {len(left):,}, since {left[0].reason}" if left else ""
                return f"Dead letters delivered: {max(0, len(self._decided) - len(again) - len(left)):,}{failed}{kept}"
            time.sleep(0.1)
        return None

    def discard(self, caller: str, ids: Collection[int]) -> int:
        return self._decide(caller, "discard", "discarded", {one: {} for one in ids})

    def replay(self, caller: str, *, from_source: bool) -> int:
        service = self._project.services[self._task.service]
        if service.kind == "batch" and (from_source or any(sink.writes_file for sink in service.sinks.values())):
            why = "a job's source is not read again" if from_source else "a job's file takes no more rows"
            raise WrongCall(
                f"they cannot be replayed: {why}", "Deliver the rows with a new job, and discard them here."
            )
        changes: dict[int, dict[str, bytes]] = {one: {} for one in self.waiting()}
        if service.source.has_changes and service.source.reads_database and (privacy := Privacy(service.source)):
            for row in (row_of(letter) for letter in self._chosen() if letter.id in changes):
                info = info_of(row)
                if any(privacy.hides(info, name) for name in info.key) or not info.key:
                    raise WrongCall(
                        f"with its private columns hidden, a row of {info.label} cannot be found at the source",
                        f"Discard the letters, and run `ismstream verify {self._task.service} --repair`.",
                    )
        if isinstance(service.source, TimestampSource):
            with closing(Databases()) as databases:
                polled = TimestampReader(SourceContext(self._project, self._task.service, databases, None))
                polled.check_replay(letter for letter in self._chosen() if letter.id in changes)
        if from_source:
            service.source.require_serial("--from-source")
            with closing(Databases()) as databases:
                source = SerialReader(self._task.service, self._project, databases)
                changes = {one.id: {"row": self._reread(source, one)} for one in self._chosen() if one.id in changes}
        return self._decide(caller, "replay", "wanted", changes)

    def _reread(self, source: SerialReader, letter: DeadLetter) -> bytes:
        remedy, position = "Replay it without --from-source, or discard it.", self._task.position
        if Periods(source, wall_clock).in_place and position and letter.period < position.period:
            raise Diverged(f"the source has been reset since it had the row with serial {letter.serial}", remedy)
        batch = source.between(PeriodView(letter.period, letter.date, letter.table), letter.serial - 1, letter.serial)
        if len(batch) != 1:
            raise Diverged(f"the source has {len(batch)} rows with serial {letter.serial}, and not one", remedy)
        return pack_row(source.within_limit(batch).rows, 0)


def _mentions(letter: DeadLetter, text: str) -> bool:
    about = (letter.serial, letter.sink, letter.table, letter.reason)
    return any(text in str(one).casefold() for one in about if one is not None) or any(
        text in str(value).casefold() for value in as_dicts(row_of(letter))[0].values() if value is not None
    )
