"""The `source` section of a topic config."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, SecretStr, TypeAdapter, model_validator

from ismstream.config.mask import Mask
from ismstream.config.values import (
    AnyCase,
    DatePattern,
    Day,
    Duration,
    HandlerName,
    Listed,
    Section,
    Size,
    TablePattern,
    Text,
    Zone,
)
from ismstream.model.columns import plain_name
from ismstream.model.dates import has_date
from ismstream.model.errors import WrongCall

PRIVATE_KEYS = ("omit", "mask", "mask_key")


class Guard(Section):
    """How rows that commit late are waited for."""

    method: Annotated[Literal["auto", "timed", "off"], AnyCase] = "auto"
    """`auto` is exact where the database allows it, and `timed` always waits for `hold`."""
    table: TablePattern | None = None
    """The table behind the serial, if a query or a view hides it."""
    column: Text | None = None
    """The column behind the serial, if a query or a view hides it."""
    hold: Duration = 5.0
    """How long the timed method waits at a gap in the serials."""
    recheck: Duration = 3600.0
    """How long a gap that was passed is still searched for late rows."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        if str(value).lower() in ("auto", "timed"):
            return {"method": value}
        return {"method": "auto" if TypeAdapter(bool).validate_python(value) else "off"}

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.method == "off" and (idle := self.given("table", "column", "hold", "recheck")):
            raise ValueError(f"{idle[0]} has no effect while the guard is off. Remove one of the two")
        return self


_RESET_SETTINGS = {
    "none": (),
    "system_date": ("grace",),
    "business_date": ("query", "handler", "grace"),
    "max_serial": ("max_serial", "send_final", "query", "handler", "next_date", "grace"),
    "end_marker": ("field", "value", "send_final", "next_date", "grace"),
}


class Reset(Section):
    """When the serial starts again."""

    when: Annotated[Literal["none", "system_date", "business_date", "max_serial", "end_marker"], AnyCase]
    """What ends a period, after which the serial starts again."""
    query: Text | None = None
    """A SELECT that returns the current business date, or the period's final serial."""
    handler: HandlerName | None = None
    """A Python function that does the same as `query`."""
    max_serial: int = Field(default=1_000_000_000, gt=0)
    """The serial at which a period ends."""
    field: Text | None = None
    """The column in which an end marker is recognised."""
    value: str | None = None
    """The value of `field` that marks the end."""
    send_final: bool | None = None
    """Delivers the row that ends the period. By default only one that `query` or `handler` names is."""
    next_date: Annotated[Literal["next_day", "today"], AnyCase] | None = None
    """The date of the period that follows an end marker or `max_serial`."""
    grace: Duration | None = None
    """How long to wait for further rows before a period ends. It is 10 s for a reset by date."""

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"when": value}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if idle := sorted(self.model_fields_set - {"when", *_RESET_SETTINGS[self.when]}):
            raise ValueError(f"{idle[0]} has no effect with when: {self.when}. Remove it")
        if len(rivals := self.given("query", "handler", "max_serial")) > 1:
            raise ValueError(f"give {rivals[0]} or {rivals[1]}, not both")
        if self.when == "business_date" and not (self.query or self.handler):
            raise ValueError("business_date needs a query or a handler that returns the current date")
        if self.when == "end_marker" and (self.field is None or self.value is None):
            raise ValueError("end_marker needs a field and the value that marks the end")
        return self

    @property
    def by_date(self) -> bool:
        return self.when in ("system_date", "business_date")

    @property
    def withholds_marker(self) -> bool:
        # A final value from another table names the last real row, so that row is data by default.
        sends = bool(self.query or self.handler) if self.send_final is None else self.send_final
        return self.when in ("max_serial", "end_marker") and not sends


def _start(value: object) -> object:
    text = str(value).strip().lower()
    if text != "latest" and not text.removeprefix("-").isdecimal():
        raise ValueError(f"'{value}' is neither a whole number nor latest")
    return text


class Source(Section):
    """The settings of a source. The class that reads it is `producers.source.Source`."""

    follow: Annotated[Literal["serial"], AnyCase] = "serial"
    """How changes are found: by `serial`, `log`, `timestamp` or `topic`, or by a source from another package."""
    system: Text
    """The entry of `systems` to read from."""
    table: TablePattern | None = None
    """The table to read. Beside `query`, it is the value of `#TABLE_NAME#`."""
    table_handler: HandlerName | None = None
    """A Python function that returns the table's name for a period."""
    query: Text | None = None
    """One SELECT to read in place of a table."""
    serial: Text
    """The column of growing whole numbers that is followed."""
    # A factory, so that no page shows 0 as the default: a written 0 leaves out the serials up to it.
    start_after: Annotated[int | Literal["latest"], BeforeValidator(_start)] = Field(default_factory=int)
    """The serial after which a new task begins. Without it, all rows are delivered."""
    fetch_count: int = Field(default=1000, ge=1, le=1_000_000)
    """The most rows in one block. Without it, blocks size themselves wherever nothing depends on their bounds."""
    interval: Duration = Field(default=30.0, ge=0.001)
    """The pause after a fetch that found no more rows."""
    busy_interval: Duration = 0.0
    """The pause after a full block."""
    max_row_size: Size = Field(default=16 * 2**20, ge=2**10, le=48 * 2**20)
    """The largest row that may be read, up to `48MB`."""
    guard: Guard = Guard()
    """How rows that commit late are waited for. `false` turns that off."""
    reset: Reset = Reset(when="none")
    """When the serial starts again. A word is short for `when`."""
    timezone: Zone | None = None
    """The IANA zone of dates and expressions. Without it, dates follow the host and expressions use UTC."""
    start_date: Day | None = None
    """The business date of the first period, if not today."""
    date_column: Text | None = None
    """The column that holds each row's business date."""
    date_format: DatePattern = "yyyyMMdd"
    """The Java pattern of `date_column` and of `#DATE#`."""
    auto_serial: bool = False
    """Numbers the rows of a table whose writers leave the serial NULL."""
    omit: Annotated[tuple[Text, ...], Listed] = ()
    """Columns that never leave the producer, as `column`, or `table.column` where there are several tables."""
    mask: dict[Text, Mask] = Field(default_factory=dict)
    """For such a column, what the producer puts in place of its values."""
    mask_key: Annotated[SecretStr, Field(min_length=1)] | None = None
    """The secret with which `hash` is computed."""

    @model_validator(mode="before")
    @classmethod
    def _numbering_by_date_resets_daily(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("date_column") and "reset" not in value:
            return {**value, "reset": "system_date"}
        return value

    @model_validator(mode="after")
    def _complete(self) -> Self:
        self.check()
        hashes = any(mask.method == "hash" for mask in self.mask.values())
        if hashes != bool(self.mask_key):
            raise ValueError(
                'hash needs a secret. Add mask_key: "${MASK_KEY}"' if hashes else "mask_key has no effect without hash"
            )
        private = {plain_name(name.rpartition(".")[2]) for name in (*self.omit, *self.mask)}
        for name in filter(None, self.position_columns):
            if plain_name(name.rpartition(".")[2]) in private:
                raise ValueError(f"{name} gives the position, so it cannot be omitted or masked")
        return self

    @property
    def position_columns(self) -> Sequence[str | None]:
        return self.serial, self.date_column, self.reset.field

    def require_serial(self, command: str) -> None:
        if self.follow != "serial":
            other = f"a {self.follow}" if self.is_built_in else self.follow
            raise WrongCall(f"{command} works on a source that follows a serial, and this one follows {other}")

    def refuse_tables(self, tables: Sequence[str]) -> None:
        if tables and not self.has_changes:
            raise WrongCall("--table chooses among the tables of a log, and this source follows none", "Leave it out.")

    @property
    def is_topic(self) -> bool:
        return False

    @property
    def is_log(self) -> bool:
        return False

    @property
    def has_changes(self) -> bool:
        """Whether its blocks hold tables of changes, each with its key and operations."""
        return self.is_log

    @property
    def is_built_in(self) -> bool:
        return True

    @property
    def reads_database(self) -> bool:
        """Or files, in a job."""
        return self.is_built_in

    def check(self) -> None:
        if not (self.table or self.table_handler or self.query):
            raise ValueError("say what to read: add table or query")
        if self.table and self.table_handler:
            raise ValueError("give table or table_handler, not both")
        if self.auto_serial and self.query:
            raise ValueError("auto_serial numbers the rows of a table. Use table instead of query")
        if self.auto_serial and not (self.reset.when == "none" or (self.reset.by_date and self.date_column)):
            raise ValueError("auto_serial starts again only by date, and needs a date_column for that")
        if self.reset.when == "none" and (self.date_column or has_date(self.table or "")):
            raise ValueError("without a reset the date never changes. Add one, such as reset: system_date")
