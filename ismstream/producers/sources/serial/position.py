"""The position of a serial source, with all that it keeps in a position's `offset`."""

from dataclasses import dataclass
from datetime import date
from typing import Any

from ismstream.state.records import Position

LastRows = tuple[tuple[int, str], ...]  # each one's serial and digest


@dataclass(frozen=True)
class SerialPosition:
    period: int
    date: date
    serial: int
    ended: bool = False  # The period's end marker was read.
    # Where a reset keeps the table: the serial goes back to 0 once the last rows that were read are gone from it.
    rewinding: bool = False
    last_rows: LastRows = ()
    at_start: bool = False  # Nobody has chosen the serial, so rows at or below it are still to be delivered.
    seen: dict[str, Any] | None = None  # the rows behind it, as `continuity.py` last found them
    closed: dict[str, Any] | None = None  # the same for the period before, until this one has rows

    def stored(self) -> Position:
        own = {name: value for name, value in vars(self).items() if name not in ("period", "date", "serial")}
        own |= {"last_rows": list(map(list, self.last_rows)), "at": [self.period, self.date.isoformat(), self.serial]}
        return Position(self.period, self.date, self.serial, own)

    @classmethod
    def of(cls, position: Position) -> "SerialPosition":
        own = dict(position.offset or {})
        last_rows = tuple((serial, digest) for serial, digest in own.pop("last_rows", ()))
        if own.pop("at", None) != [position.period, position.date.isoformat(), position.serial]:
            own = {"rewinding": own.get("rewinding", False)}  # An operator has moved it.
        return cls(position.period, position.date, position.serial, last_rows=last_rows, **own)
