"""One entry of the `sinks` section of a topic config."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from ismstream.config.format import Format
from ismstream.config.stores import Permissions, StoreSystem, TransferMode
from ismstream.config.values import (
    AnyCase,
    FilePattern,
    HandlerName,
    Listed,
    Section,
    TablePattern,
    Text,
    TimePattern,
    TopicName,
)
from ismstream.model.columns import Operation, match_name
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import OF_BLOCK, check_known, used_in

# YAML reads a bare `null` as nothing; in SQL it is a value.
Expression = Annotated[Text, BeforeValidator(lambda value: "NULL" if value is None else value)]
_LETTERS: dict[str, Operation] = {"I": "insert", "U": "update", "D": "delete"}
_TABLE_ONLY = (
    "table", "table_handler", "create", "new_columns", "functions", "statement", "statement_handler", "errors",
)  # fmt: skip
_FILE_ONLY = ("file", "file_handler", "if_exists", "permissions", "transfer_mode")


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


class Sink(Section):
    system: Text | None = None
    table: TablePattern | None = None
    table_handler: HandlerName | None = None
    topic: TopicName | None = None
    file: FilePattern | None = None
    file_handler: HandlerName | None = None
    if_exists: Annotated[Literal["fail", "overwrite", "append"], AnyCase] = "fail"
    permissions: Permissions | None = None
    transfer_mode: TransferMode | None = None
    format: Format = Format(type="avro")
    operation: Operations = Operations(name="insert")
    key: Annotated[tuple[Text, ...], Listed] = ()
    create: bool = False
    new_columns: Annotated[Literal["stop", "ignore", "add"], AnyCase] = "stop"
    handler: HandlerName | None = None
    where: Text | None = None
    conditions: Annotated[dict[Text, Text], BeforeValidator(_conditions)] = Field(default={}, alias="validate")
    columns: dict[Text, Expression] | None = Field(default=None, min_length=1)
    date_formats: dict[Text, TimePattern] = Field(default={})
    functions: dict[Text, Text] = Field(default={})
    statement: Text | None = None
    statement_handler: HandlerName | None = None
    errors: ErrorMapping | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if len({name.casefold() for name in self.key}) < len(self.key):
            raise ValueError("key names a column twice")
        if self.topic:
            self._refuse(("system", *_TABLE_ONLY, *_FILE_ONLY), "a topic sink")
            if self.format.type not in ("avro", "json") or self.format.compression:
                raise ValueError("a topic's format is avro or json")
        elif self.system is None:
            raise ValueError("say where to write: give a system and a table or a file, or a topic")
        elif self.writes_file:
            self._refuse((*_TABLE_ONLY, "operation", "key"), "a file")
            if self.file and self.file_handler:
                raise ValueError("give file or file_handler, not both")
            self.check_file()
        elif self.has_statement:
            self._refuse(
                (*_FILE_ONLY, "format", "operation", "key", "create", "new_columns", "functions"), "a statement"
            )
            if self.statement and self.statement_handler:
                raise ValueError("give statement or statement_handler, not both")
        elif bool(self.table) == bool(self.table_handler):
            raise ValueError("say where to write: give one of table, table_handler, file and file_handler")
        else:
            self._refuse((*_FILE_ONLY, "format"), "a table")
        return self

    def check_file(self) -> None:
        layout = self.file_format
        check_known(used_in(self.file or "") | layout.parameters, OF_BLOCK)
        if self.if_exists == "append":
            layout.check_append()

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

    def overriding(self, system: StoreSystem) -> StoreSystem:
        """The system with those of its settings that this sink replaces."""
        own = {key: getattr(self, key) for key in ("permissions", "transfer_mode")}
        return system.model_copy(update={key: value for key, value in own.items() if value is not None})

    @property
    def writes_file(self) -> bool:
        return bool(self.file or self.file_handler)

    @property
    def writes_table(self) -> bool:
        return not (self.topic or self.writes_file)

    @property
    def destination(self) -> str:
        places = (self.topic, self.table, self.table_handler, self.file, self.file_handler, self.statement_handler)
        return f"{self.system or 'kafka'}: {next(filter(None, places), 'a statement')}"

    @property
    def file_format(self) -> Format:
        return Format.for_file(self.file or "", self.format if self.given("format") else None)

    @property
    def has_statement(self) -> bool:
        return bool(self.statement or self.statement_handler)

    @property
    def mapping(self) -> list[object]:
        """All that the processor does for this sink."""
        operations = self.operation.column and [self.operation.column, self.operation.meanings]
        return [self.handler, self.where, self.conditions, self.columns, self.date_formats, operations]
