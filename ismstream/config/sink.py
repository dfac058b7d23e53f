"""One entry of the `sinks` section of a topic config."""

import re
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, model_validator

from ismstream.columns import Operation, match_name
from ismstream.config.values import AnyCase, HandlerName, Section, TablePattern, Text
from ismstream.dates import Pattern
from ismstream.errors import Misconfigured

# YAML reads a bare `null` as nothing; in SQL it is a value.
Expression = Annotated[Text, BeforeValidator(lambda value: "NULL" if value is None else value)]
_LETTERS: dict[str, Operation] = {"I": "insert", "U": "update", "D": "delete"}
_TABLE_ONLY = (
    "system", "table", "table_handler", "create", "new_columns", "functions", "statement", "statement_handler",
    "errors",
)  # fmt: skip


class Operations(Section):
    """One operation for all rows, or a column that gives each row its own."""

    name: Annotated[Operation, AnyCase] | None = None
    column: Text | None = None
    values: dict[Text, Annotated[Operation, AnyCase]] | None = Field(default=None, min_length=1)

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"name": value}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if bool(self.name) == bool(self.column) or (self.name and self.values):
            raise ValueError("name an operation, or write {column: op} for a column that holds I, U and D")
        return self

    @property
    def meanings(self) -> dict[str, Operation]:
        """The operation for each value of the column, in upper case."""
        default = _LETTERS | {name.upper(): name for name in _LETTERS.values()}
        return {value.strip().upper(): name for value, name in (self.values or default).items()}

    @property
    def possible(self) -> set[Operation]:
        return {self.name} if self.name else set(self.meanings.values())


class Format(Section):
    type: Annotated[Literal["avro", "json"], AnyCase]

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"type": value}


class ErrorMapping(Section):
    """A table in the sink's database that gets a row for each dead letter."""

    table: TablePattern
    create: bool = False
    columns: dict[Text, Expression] | None = Field(default=None, min_length=1)

    @classmethod
    def from_short_form(cls, value: Any) -> Any:
        return {"table": value}


def _conditions(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    if not TypeAdapter(bool).validate_python(value):
        raise ValueError("type and length are always checked. Remove validate")
    return {}


def _topic(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{1,249}", name) or not name.strip("."):
        raise ValueError(f"'{name}' is not a topic's name, which holds A-Z, a-z, 0-9, _, - and dots, 249 at most")
    return name


class Sink(Section):
    system: Text | None = None
    table: TablePattern | None = None
    table_handler: HandlerName | None = None
    topic: Annotated[str, AfterValidator(_topic)] | None = None
    format: Format = Format(type="avro")
    operation: Operations = Operations(name="insert")
    key: Annotated[tuple[Text, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = ()
    create: bool = False
    new_columns: Annotated[Literal["stop", "ignore", "add"], AnyCase] = "stop"
    handler: HandlerName | None = None
    where: Text | None = None
    conditions: Annotated[dict[Text, Text], BeforeValidator(_conditions)] = Field(default={}, alias="validate")
    columns: dict[Text, Expression] | None = Field(default=None, min_length=1)
    date_formats: dict[Text, Annotated[Text, AfterValidator(lambda text: Pattern(text).text)]] = Field(default={})
    functions: dict[Text, Text] = Field(default={})
    statement: Text | None = None
    statement_handler: HandlerName | None = None
    errors: ErrorMapping | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if len({name.casefold() for name in self.key}) < len(self.key):
            raise ValueError("key names a column twice")
        if self.topic:
            self._refuse(_TABLE_ONLY, "a topic sink")
        elif self.system is None:
            raise ValueError("say where to write: give a system and a table, or a topic")
        elif self.has_statement:
            self._refuse(("format", "operation", "key", "create", "new_columns", "functions"), "a statement")
            if self.statement and self.statement_handler:
                raise ValueError("give statement or statement_handler, not both")
        elif bool(self.table) == bool(self.table_handler):
            raise ValueError("say where to write: give either table or table_handler")
        else:
            self._refuse(("format",), "a table")
        return self

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        keyed = [name for name in get_args(Operation) if name in self.operation.possible and "insert" not in name]
        if keyed and not self.key:
            raise ValueError(f"{keyed[0]} needs to know which row is meant. Add key, such as key: [id]")
        if both := {name.casefold() for name in self.key} & {name.casefold() for name in self.functions}:
            raise ValueError(f"{min(both)} is in key, so it takes no function. Compute it in columns")
        if self.new_columns == "ignore" and self.columns:
            raise ValueError("with columns, a new source column is ignored anyway. Remove new_columns")
        return self

    def _refuse(self, settings: tuple[str, ...], beside: str) -> None:
        if idle := self.given(*settings):
            raise ValueError(f"{idle[0]} has no effect with {beside}. Remove it")

    def key_among(self, names: list[str]) -> list[str]:
        """The key as the sink's columns spell it."""
        key = [match_name(name, names) or "" for name in self.key]
        if "" in key:
            raise Misconfigured(
                f"the key column {self.key[key.index('')]} is not among the sink's columns",
                f"They are {', '.join(names)}.",
            )
        return key

    @property
    def has_statement(self) -> bool:
        return bool(self.statement or self.statement_handler)

    @property
    def mapping(self) -> list[object]:
        """All that the processor does for this sink."""
        operations = self.operation.column and [self.operation.column, self.operation.meanings]
        return [self.handler, self.where, self.conditions, self.columns, self.date_formats, operations]
