"""Decides which times a poll must read. A **scan** reads one range of them, in as many blocks as that takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ismstream.databases.session import OpenTransaction

SECOND = 10**6
TIMED_SECONDS = 120  # the window where open transactions are not known
_HOUR = 3600 * SECOND
_ZONES = 26 * _HOUR  # by which any two clocks can differ


@dataclass(frozen=True)
class Offset:
    """It is stored with every block. Times are microseconds on the column's own clock."""

    of: str = ""  # hashes of the table, the timestamp and the key
    start: int | None = None  # No earlier row is delivered.
    skips: bool = False  # The first scan only notes the rows that are there.
    # When the last scan began: the server's time in seconds, its zone's offset, and a time that the column's
    # clock had reached by then.
    began: float = 0.0
    zone: int = 0
    reached: int | None = None
    # For each transaction that was open then: the earliest time that it can write, and whether it is a continuation.
    open: dict[str, list[int]] = field(default_factory=dict)
    # The range of the scan that is under way, and the time and key of its last row.
    since: int | None = None
    before: int | None = None
    after: str | None = None
    finished: float = 0.0  # when the last whole scan began
    remembered_from: int | None = None  # The rows delivered with later times are known by their hashes.
    seen: list[int] = field(default_factory=lambda: [1, 1])  # the range of the versions that hold those
    columns: list[str] = field(default_factory=list)  # that are hashed
    # Those that were hashed before columns were added, each with the time up to which rows were read then.
    former_columns: list[list[Any]] = field(default_factory=list)

    @classmethod
    def of_position(cls, stored: dict[str, Any] | None) -> "Offset":
        return cls(**stored or {})

    def with_columns(self, names: list[str]) -> "Offset":
        former = (
            [*self.former_columns, [self.columns, self.before or 0]] if names != self.columns else self.former_columns
        )
        # After a long time without a poll, this scan begins before the times that later ones can read.
        earliest = min(self.since or 0, self.remembered_from or 0)
        kept = [one for one in former if one[0] and {*one[0]} < {*names} and one[1] > earliest]
        return replace(self, columns=names, former_columns=kept)


@dataclass(frozen=True)
class Look:
    """What the server says at the start of a scan, in this order."""

    now: float
    zone: int
    transactions: Sequence[OpenTransaction] | None  # None if it cannot tell just now
    latest: int | None  # of any row
    latest_past: int | None  # of those that are not in the future

    @property
    def wall(self) -> int:
        return int(self.now * SECOND) + self.zone


def next_scan(last: Offset, look: Look, window: int) -> Offset:
    """The server's clock only caps the column's, since the column may be written in another zone."""
    back = min(0, look.zone - last.zone) if last.reached is not None else 0  # The clocks have gone back.
    earlier = None if last.reached is None else last.reached + back
    estimates = (look.latest_past, earlier and earlier + int((look.now - last.began) * SECOND), look.wall - _ZONES)
    reached = min(look.wall, max(one for one in estimates if one is not None))
    was_open = {name: [time + back, continues] for name, (time, continues) in last.open.items()}
    is_open = _still_open(was_open, look.transactions, reached, earlier)
    margin, since = window + SECOND, None  # A stored time may have been rounded down.
    remembered = last.remembered_from
    if earlier is not None:
        since = (
            min(
                [
                    earlier,
                    *(time for name, (time, _) in was_open.items() if name not in is_open or look.transactions is None),
                ]
            )
            - margin
        )
        # Before that, rows would come twice. That is still better than to miss some after a clock was set back.
        remembered = min(since, remembered or since) if back else remembered
        since = max(since, remembered or since)
        since = min(since, reached - margin) if reached < earlier else since
    keep = min([reached, *(time for time, _ in is_open.values())]) - margin - 2 * SECOND - _HOUR * bool(look.zone)
    since = keep if last.skips else since
    return replace(
        last,
        began=look.now,
        zone=look.zone,
        reached=reached,
        open=is_open,
        since=max((one for one in (since, last.start) if one is not None), default=None),
        before=max(reached, look.latest or reached) + SECOND,
        remembered_from=keep if earlier and reached < earlier else max(keep, remembered or keep),
    )


def _still_open(
    was_open: dict[str, list[int]], transactions: Sequence[OpenTransaction] | None, reached: int, earlier: int | None
) -> dict[str, list[int]]:
    if transactions is None:  # Any may have begun, and none has surely ended.
        return {"": [reached - TIMED_SECONDS * SECOND if earlier is None else earlier, False]} | was_open
    names = {one.name for one in transactions}
    ended = [time for name, (time, continues) in was_open.items() if name not in names and not continues]
    found = {}
    for name, age, continues in transactions:
        times = [reached - int(age * SECOND), *([*ended, earlier or reached] if continues else ())]
        found[name] = was_open.get(name) or [min(times), continues]
    return found
