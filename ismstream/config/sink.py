"""One entry of the `sinks` section of a topic config."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, TypeAdapter, model_validator

from ismstream.config.format import Format
from ismstream.config.kinds import TARGETS
from ismstream.config.pgp import Pgp
from ismstream.config.stores import Permissions, StoreSystem, TransferMode
from ismstream.config.topic_names import check_topic_pattern, columns_in
from ismstream.config.values import (
    AnyCase,
    FilePattern,
    HandlerName,
    Listed,
    Section,
    Suffix,
    TablePattern,
    Text,
    TimePattern,
)
from ismstream.model.columns import OPERATION, Operation, match_name
from ismstream.model.errors import Misconfigured
from ismstream.model.parameters import OF_BLOCK, check_known, used_in
from ismstream.model.record_parts import OUT_HEADER, OUT_KEY, OUT_PARTITION, OUT_TIME, OUT_TOPIC, OUT_VALUE
from ismstream.model.suffixes import without_pgp

# YAML reads a bare `null` as nothing; in SQL it is a value.
Expression = Annotated[Text, BeforeValidator(lambda value: "NULL" if value is None else value)]
_LETTERS: dict[str, Operation] = {"I": "insert", "U": "update", "D": "delete"}
TABLE_ONLY = (
    "table", "table_handler", "create", "new_columns", "functions", "statement", "statement_handler", "errors",
)  # fmt: skip
TOPIC_ONLY = ("max_topics", "value", "headers", "partition", "time")
FILE_ONLY = ("file", "file_handler", "if_exists", "permissions", "transfer_mode", "marker", "pgp")


class Operations(Section):
    """One operation for all rows, or a column that gives each row its own."""

    name: Annotated[Operation, AnyCase] | None = None
    """The operation for all rows."""
    column: Text | None = None
    """The column that gives each row its operation."""
    values: dict[Text, Annotated[Operation, AnyCase]] | None = Field(default=None, min_length=1)
    """The operation for each value of `column`. Without it, I, U and D are insert, update and delete."""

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
    """The table to write. It may hold a date pattern."""
    create: bool = False
    """Creates the table if it is missing."""
    columns: dict[Text, Expression] | None = Field(default=None, min_length=1)
    """The columns to write, each with an expression over the source's columns and the `error_` ones."""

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
    """Which rows and columns go to one table, file or topic, and by which operation."""

    system: Text | None = None
    """The entry of `systems` to write to. Sinks in one database share a transaction."""
    table: TablePattern | None = None
    """The table to write. It may hold `#TABLE_NAME#` or a date pattern."""
    table_handler: HandlerName | None = None
    """A Python function that returns the table's name for a period."""
    topic: Annotated[Text, AfterValidator(check_topic_pattern)] | None = None
    """The Kafka topic to write, in place of a system. `#name#` in it is a parameter, or else a column's value."""
    max_topics: int = Field(default=100, ge=1, le=10_000)
    """How many topics the values of columns may name."""
    value: Text | None = None
    """With `format: raw`, an expression for the record's value."""
    headers: dict[Text, Expression] = Field(default_factory=dict)
    """The record's headers, each with an expression."""
    partition: Text | None = None
    """An expression for the record's partition, if its key is not to choose it."""
    time: Text | None = None
    """An expression for the record's time: a timestamp, or milliseconds since 1970."""
    file: FilePattern | None = None
    """The name of the file to write, with parameters and date patterns."""
    file_handler: HandlerName | None = None
    """A Python function that gets the parameters and returns the file's name."""
    if_exists: Annotated[Literal["fail", "overwrite", "append"], AnyCase] = "fail"
    """What happens when the file is already there."""
    permissions: Permissions | None = None
    """The mode of new files, in place of the system's."""
    transfer_mode: TransferMode | None = None
    """FTP's transfer mode, in place of the system's."""
    marker: Suffix | None = None
    """Once a file is whole, an empty one is written under its name with this ending, such as `.done`."""
    pgp: Pgp | None = None
    """Encrypts each file, signs it, or both."""
    format: Format = Format(type="avro")
    """The layout of the file or of the topic's records. A word is short for `type`."""
    operation: Operations = Operations(name="insert")
    """What is done with each row, or the column that says it. By default rows are inserted, and changes mirrored."""
    key: Annotated[tuple[Text, ...], Listed] = ()
    """The columns by which a row is matched, or that make a topic record's key."""
    create: bool = False
    """Creates a missing table, with the source's types and `key` as its primary key."""
    new_columns: Annotated[Literal["stop", "ignore", "add"], AnyCase] = "stop"
    """What happens when the table lacks a column of the rows."""
    handler: HandlerName | None = None
    """A Python function that gets each block as a `pyarrow.Table` and returns one."""
    where: Text | None = None
    """A SQL condition that a row must meet to go to this sink."""
    conditions: Annotated[dict[Text, Text], BeforeValidator(_conditions)] = Field(default={}, alias="validate")
    """A SQL condition for each column. A row that fails one is a bad row."""
    columns: dict[Text, Expression] | None = Field(default=None, min_length=1)
    """The columns to write, each with a SQL expression. Without it, all are copied by name."""
    other_columns: bool = False
    """Beside `columns`, copies each of the source's columns whose name is not listed there."""
    omit: Annotated[tuple[Text, ...], Listed] = ()
    """Columns of the source that this sink does not copy."""
    date_formats: dict[Text, TimePattern] = Field(default={})
    """A Java pattern for each column that is converted between a date and text."""
    functions: dict[Text, Text] = Field(default={})
    """SQL that the target database applies to a column, with `#VALUE#` for the mapped value."""
    statement: Text | None = None
    """Your own SQL, run for each row with `#column#` parameters."""
    statement_handler: HandlerName | None = None
    """A Python function that returns the statement for a period."""
    errors: ErrorMapping | None = None
    """A table in the same database that gets a row for each dead letter."""
    target: Annotated[Text, AfterValidator(TARGETS.check_installed)] | None = None
    """The name of a target in the entry points `ismstream.targets`."""
    options: dict[Text, SecretStr] = Field(default_factory=dict)
    """That target's own settings."""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if len({name.casefold() for name in self.key}) < len(self.key):
            raise ValueError("key names a column twice")
        if self.options and not self.target:
            raise ValueError("options are for a target from another package. Add target, or remove them")
        self.check_records()
        if self.target:
            self._refuse(("topic", "format", *TABLE_ONLY, *FILE_ONLY), f"target: {self.target}")
        elif self.topic:
            self._refuse(("system", *TABLE_ONLY, *FILE_ONLY), "a topic sink")
            if self.format.type not in ("avro", "json", "raw") or self.format.compression:
                raise ValueError("a topic's format is avro, json or raw")
        elif self.system is None:
            raise ValueError("say where to write: give a system and a table or a file, or a topic")
        elif self.writes_file:
            self._refuse((*TABLE_ONLY, "operation", "key"), "a file")
            if self.file and self.file_handler:
                raise ValueError("give file or file_handler, not both")
            self.check_file()
            self.check_append()
        elif self.has_statement:
            self._refuse(
                (*FILE_ONLY, "format", "operation", "key", "create", "new_columns", "functions"), "a statement"
            )
            if self.statement and self.statement_handler:
                raise ValueError("give statement or statement_handler, not both")
        elif bool(self.table) == bool(self.table_handler):
            raise ValueError("say where to write: give one of table, table_handler, file and file_handler")
        else:
            self._refuse((*FILE_ONLY, "format"), "a table")
        return self

    def check_records(self) -> None:
        if not self.topic:
            self._refuse(TOPIC_ONLY, "anything but a topic")
        elif self.is_raw != bool(self.value):
            raise ValueError("format: raw and value go together, as in value: payload. Give both or neither")
        elif self.is_raw and len(self.key) > 1:
            raise ValueError("a raw key is one value. Join the columns in one expression, as in key: \"a || ':' || b\"")
        elif self.given("max_topics") and not columns_in(self.topic):
            raise ValueError("max_topics has no effect unless a column names the topic. Remove it")

    def check_file(self) -> None:
        layout = self.file_format
        check_known(used_in(self.file or "") | layout.parameters, OF_BLOCK)
        if self.if_exists == "append":
            layout.check_append()

    def check_append(self) -> None:
        if self.if_exists == "append" and (idle := self.given("marker", "pgp")):
            raise ValueError(f"{idle[0]} is for a file that is written once. Give each a name of its own, or remove it")

    @model_validator(mode="after")
    def _can_match(self) -> Self:
        keyed = [name for name in get_args(Operation) if name in self.operation.possible and "insert" not in name]
        if keyed and not self.key:
            raise ValueError(f"{keyed[0]} needs to know which row is meant. Add key, such as key: [id]")
        return self._check_columns()

    def _check_columns(self) -> Self:
        if both := {name.casefold() for name in self.key} & {name.casefold() for name in self.functions}:
            raise ValueError(f"{min(both)} is in key, so it takes no function. Compute it in columns")
        if self.omit and not self.copies_others:
            raise ValueError("only the listed columns are written. Remove omit, or add other_columns: true")
        if self.new_columns == "ignore" and self.columns and not self.other_columns:
            raise ValueError("with columns, a new source column is ignored anyway. Remove new_columns")
        return self

    def _refuse(self, settings: tuple[str, ...], beside: str) -> None:
        if idle := self.given(*settings):
            raise ValueError(f"{idle[0]} has no effect with {beside}. Remove it")

    def key_among(self, names: list[str]) -> list[str]:
        """The key as the sink's columns spell it. A raw record's key is none of them."""
        key = [match_name(name, names) or "" for name in self.key if not self.is_raw]
        if "" in key:
            raise Misconfigured(
                f"the key column {self.key[key.index('')]} is not among the sink's columns",
                f"They are {', '.join(names)}.",
                of_columns=True,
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
    def has_file_per_block(self) -> bool:
        by_block = used_in(self.file or "") - {"SERVICE_ID", "PROC_DT", "SRC_TABLE_NAME", "TABLE_NAME", "SCHEMA_NAME"}
        return self.writes_file and bool(self.if_exists != "append" or self.file_handler or by_block)

    @property
    def writes_table(self) -> bool:
        return self.kind == "table"

    @property
    def kind(self) -> str:
        """Its name in the table of targets."""
        return self.target or ("topic" if self.topic else "file" if self.writes_file else "table")

    @property
    def destination(self) -> str:
        if self.target:
            return f"{self.system or self.target}: {self.target}"  # Its options may be secret.
        places = (self.topic, self.table, self.table_handler, self.file, self.file_handler, self.statement_handler)
        return f"{self.system or 'kafka'}: {next(filter(None, places), 'a statement')}"

    @property
    def file_format(self) -> Format:
        return Format.for_file(self.inner_name(self.file or ""), self.format if self.given("format") else None)

    def inner_name(self, name: str) -> str:
        """Of the file before it is encrypted."""
        return without_pgp(name) if self.pgp else name

    @property
    def has_statement(self) -> bool:
        return bool(self.statement or self.statement_handler)

    @property
    def record_kind(self) -> str | None:
        """The one kind of a file's records that it takes."""
        return None

    @property
    def expressions(self) -> dict[str, list[str]]:
        """Those over the source's columns, by their key."""
        columns = [*(self.columns or {}).values(), *self.record_parts.values()]
        return {"where": [self.where] if self.where else [], "columns": columns}

    @property
    def is_raw(self) -> bool:
        return self.format.type == "raw"

    @property
    def copies_others(self) -> bool:
        """Whether it takes the source's columns that `columns` does not list."""
        is_unused = self.is_raw and not (self.conditions or self.date_formats)
        return (self.other_columns or not self.columns) and not is_unused

    @property
    def has_fixed_columns(self) -> bool:
        """Whether each block has all columns of the source."""
        return True

    @property
    def tells_operations(self) -> bool:
        """Whether it knows what to do with a change that is no insert."""
        return bool(self.given("operation")) or self.has_statement

    def refusal_of(self, operation: str) -> tuple[str, str]:
        remedy = f'Give it a key and operation: {{column: "{OPERATION}"}}, or list that column in its `columns`.'
        return f"would take a change that is {operation} for a new row", remedy

    @property
    def record_parts(self) -> dict[str, str]:
        """The expressions for a topic's record beside its fields, by the columns in which their values travel."""
        own = self.columns or {}
        named = {OUT_TOPIC + name: name for name in columns_in(self.topic or "")}
        named |= {OUT_KEY: self.key[0]} if self.is_raw and self.key else {}
        parts = {OUT_VALUE: self.value, OUT_PARTITION: self.partition, OUT_TIME: self.time}
        parts |= {part: own.get(name, name) for part, name in named.items()}
        parts |= {OUT_HEADER + name: text for name, text in self.headers.items()}
        return {part: text for part, text in parts.items() if text}

    def written(self, names: Iterable[str]) -> dict[str, str]:
        """Each column that it writes with its expression, in the order of these columns of the source."""
        own, left_out = self.columns or {}, {name.casefold() for name in self.omit}
        listed = {name.casefold(): name for name in own}
        others = {
            listed.get(name.casefold(), name): name
            for name in names
            if self.copies_others and name.casefold() not in left_out
        }
        return others | own | self.record_parts

    def with_only(self, columns: dict[str, str]) -> Self:
        """The same sink, writing these columns and nothing else."""
        unset: dict[str, Any] = {**dict.fromkeys(("topic", "value", "partition", "time")), "headers": {}, "key": ()}
        return self.model_copy(update={**unset, "columns": columns, "other_columns": False, "omit": ()})

    @property
    def mapping(self) -> list[object]:
        """All that the processor does for this sink."""
        operations = self.operation.column and [self.operation.column, self.operation.meanings]
        later = [self.other_columns, self.omit, self.record_parts]  # Left out if unset, as earlier versions hash it.
        steps = [self.handler, self.where, self.conditions, self.columns, self.date_formats, operations]
        return [*steps, *later * any(later)]
