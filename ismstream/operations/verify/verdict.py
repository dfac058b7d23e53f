"""What `verify` has found for one sink."""

from dataclasses import dataclass, field

from ismstream.operations.verify.comparison import Difference
from ismstream.operations.verify.coverage import Uncovered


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

    @property
    def absent(self) -> int:
        return sum(some.rows for some in self.uncovered if some.absent)

    @property
    def has_failed(self) -> bool:
        return self.differs or bool(self.absent or self.error or self.unfollowed)

    @property
    def differs(self) -> bool:
        return bool(self.missing or self.extra or self.changed)
