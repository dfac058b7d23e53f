"""`ismstream dead-letters`: lists them, and marks them to be replayed or discarded."""

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ismstream.config.project import Project
from ismstream.databases.pool import Databases
from ismstream.model.clock import iso_time, wall_clock
from ismstream.model.columns import as_dicts
from ismstream.model.errors import Diverged, WrongCall
from ismstream.model.table_changes import info_of
from ismstream.producers.privacy import Privacy
from ismstream.producers.sources.serial.periods import Periods
from ismstream.producers.sources.serial.reader import PeriodView, SerialReader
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


class DeadLetters:
    def __init__(
        self, project: Project, state: State, task: Task, serials: Collection[int], ids: Collection[int]
    ) -> None:
        """Those with one of these serials or ids, or all if neither is given."""
        self._project = project
        self._state = state
        self._task = task
        self._serials = set(serials)
        self._ids = set(ids)

    def _chosen(self) -> Iterator[DeadLetter]:
        for letter in self._state.letters.pending(self._task):
            if not (self._serials or self._ids) or letter.serial in self._serials or letter.id in self._ids:
                yield letter

    def shown(self) -> Iterator[ShownLetter]:
        for letter in self._chosen():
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
            )

    def waiting(self) -> dict[int, int]:
        """The serial of each that can still be replayed or discarded, by id. Refuses a choice that names no such."""
        found = {letter.id: letter.serial for letter in self._chosen() if letter.replay is None}
        for what, unknown in (("serial", self._serials - set(found.values())), ("id", self._ids - set(found))):
            if unknown:
                raise WrongCall(
                    f"no dead letter with {what} {min(unknown)} is waiting",
                    f"See `ismstream dead-letters list {self._task.service}`.",
                )
        return found

    def _decide(self, caller: str, action: str, fate: DeadLetterState, rows: dict[int, bytes | None]) -> int:
        count = self._state.letters.decide(self._task.id, fate, rows)
        ids = ", ".join(map(str, list(rows)[:20])) + ", ..." * (len(rows) > 20)
        self._state.audit.record(
            AuditEvent(caller, self._task.service, f"dead-letters {action}", f"{count}, with ids {ids or 'none'}")
        )
        return count

    def discard(self, caller: str, ids: Collection[int]) -> int:
        return self._decide(caller, "discard", "discarded", dict.fromkeys(ids))

    def replay(self, caller: str, *, from_source: bool) -> int:
        service = self._project.services[self._task.service]
        if service.kind == "batch" and (from_source or any(sink.writes_file for sink in service.sinks.values())):
            why = "a job's source is not read again" if from_source else "a job's file takes no more rows"
            raise WrongCall(
                f"they cannot be replayed: {why}", "Deliver the rows with a new job, and discard them here."
            )
        rows: dict[int, bytes | None] = dict.fromkeys(self.waiting())
        if service.source.has_changes and service.source.reads_database and (privacy := Privacy(service.source)):
            for change in (row_of(letter) for letter in self._chosen() if letter.id in rows):
                info = info_of(change)
                if any(privacy.hides(info, name) for name in info.key) or not info.key:
                    raise WrongCall(
                        f"with its private columns hidden, a row of {info.label} cannot be found at the source",
                        f"Discard the letters, and run `ismstream verify {self._task.service} --repair`.",
                    )
        if from_source:
            service.source.require_serial("--from-source")
            with closing(Databases()) as databases:
                source = SerialReader(self._task.service, self._project, databases)
                rows = {letter.id: self._reread(source, letter) for letter in self._chosen() if letter.id in rows}
        return self._decide(caller, "replay", "wanted", rows)

    def _reread(self, source: SerialReader, letter: DeadLetter) -> bytes:
        remedy, position = "Replay it without --from-source, or discard it.", self._task.position
        if Periods(source, wall_clock).in_place and position and letter.period < position.period:
            raise Diverged(f"the source has been reset since it had the row with serial {letter.serial}", remedy)
        batch = source.between(PeriodView(letter.period, letter.date, letter.table), letter.serial - 1, letter.serial)
        if len(batch) != 1:
            raise Diverged(f"the source has {len(batch)} rows with serial {letter.serial}, and not one", remedy)
        return pack_row(source.within_limit(batch).rows, 0)
