"""What `verify` has found for one sink."""

from dataclasses import dataclass, field

from ismstream.model.counted import counted
from ismstream.operations.verify.comparison import Difference
from ismstream.operations.verify.coverage import Uncovered
from ismstream.state.verifications import Verified


@dataclass(frozen=True)
class TableVerdict:
    table: str
    rows: int
    missing: int
    extra: int
    changed: int


@dataclass
class Verdict:
    sink: str
    compared: bool = False
    serial: int | None = None
    rows: int = 0
    missing: int = 0
    extra: int = 0
    changed: int = 0
    dead_letters: int = 0
    differences: list[Difference] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    uncovered: list[Uncovered] = field(default_factory=list)
    columns_left_out: list[str] = field(default_factory=list)
    error: str | None = None  # on which the service has stopped
    tables: list[TableVerdict] = field(default_factory=list)  # of a log
    unfollowed: list[str] = field(default_factory=list)  # tables that match, and cannot be followed
    histories: list[str] = field(default_factory=list)  # tables of which it keeps every change
    is_level: bool = True  # Else a difference may be a change under way.

    @property
    def absent(self) -> int:
        return sum(some.rows for some in self.uncovered if some.absent)

    @property
    def has_failed(self) -> bool:
        return self.differs or bool(self.absent or self.error or self.unfollowed)

    @property
    def differs(self) -> bool:
        return bool(self.missing or self.extra or self.changed)

    @property
    def headline(self) -> str:
        """It says "equal" only if nothing is amiss, and only of what was compared."""
        if not self.compared:
            return f"not compared, because {self.unseen[0]}"
        extent = counted(self.rows, "row") + f" up to serial {self.serial}" * (self.serial is not None)
        if self.differs:
            return f"{self.missing:,} missing, {self.extra:,} extra, {self.changed:,} changed; {extent}"
        if self.unfollowed:
            return f"{', '.join(self.unfollowed)} cannot be followed; no difference in the others' {extent}"
        if self.has_failed:
            return f"{f'{self.absent:,} rows are absent' if self.absent else 'stopped'}; no difference in {extent}"
        if self.serial is None and not self.rows:
            return "no row has been delivered, so none was compared"
        left_out = ", ".join(self.columns_left_out)
        return f"the same apart from {left_out}, which was not compared; {extent}" if left_out else f"equal; {extent}"

    def kept(self, at: float) -> Verified:
        """What `status` shows of it."""
        if (self.differs and self.is_level) or (self.absent and self.compared):
            return Verified(
                self.sink, at, "differs", self.headline, self.missing + self.extra + self.changed + self.absent
            )
        is_whole = self.compared and not (self.has_failed or self.dead_letters or self.columns_left_out or self.unseen)
        note = f". Note: {self.unseen[0]}" if self.compared and self.unseen else ""
        return Verified(self.sink, at, "equal" if is_whole else "incomplete", self.headline + note)
